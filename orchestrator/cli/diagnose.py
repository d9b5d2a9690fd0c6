"""`finesweep diagnose`."""

import sys
from typing import Annotated

import typer

from engine.errors import InputError


def command(
    log: Annotated[str | None, typer.Argument(metavar="LOG", help="A log file, or - for standard input.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print {mode, evidence, remedy, runs}.")] = False,
) -> None:
    """Name the failure in any training log, with evidence and a remedy."""
    import json
    from dataclasses import asdict

    from engine.diagnose.logs import diagnose

    if log is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("no log to read; name a file, or pipe one in: python train.py 2>&1 | finesweep diagnose")
    source = 0 if log is None or log == "-" else log
    try:
        # A killed process leaves half a character behind, and that must not hide the rest.
        # Only \n ends a line, so that progress bars do not shift the line numbers in the evidence.
        with open(source, encoding="utf-8-sig", errors="replace", newline="\n", closefd=source != 0) as stream:
            found = diagnose(stream)
    except OSError as error:
        raise InputError(f"cannot read {source or 'standard input'}: {error.strerror}; name a log file") from error
    if as_json:
        print(json.dumps(asdict(found)))
        return
    print(f"mode:     {found.mode}\nevidence: {found.evidence}\nremedy:   {found.remedy}")
    if len(found.runs) > 1:
        print(f"\nThe log holds {len(found.runs)} runs.")
        for number, run in enumerate(found.runs, 1):
            print(f"run {number}: {run.mode}. {run.evidence}")
            if run.mode != "none" and run.remedy != found.remedy:
                print(f"  {run.remedy}")
