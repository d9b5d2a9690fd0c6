"""`finesweep trials`."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engine.errors import FinesweepError, InputError
from engine.units import format_bytes
from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.store.store import Store


def command(
    sweep: Annotated[str | None, typer.Argument(metavar="[SWEEP]", help="A sweep's name, or its spec file.")] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")] = False,
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Show a sweep's ranking, also while it runs. With no sweep, list the sweeps."""
    from orchestrator.report.judgements import show_closing
    from orchestrator.report.ranking import show_failures, show_ranking, write_csv
    from orchestrator.report.text import make_console, print_json, say, show_table
    from orchestrator.store.records import ranked
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    if as_csv and (as_json or not sweep):
        raise InputError("--csv needs a sweep, and cannot go with --json")
    console = make_console()
    if sweep:
        stored = StoredSweep(sweep, Store(store), tracking)
        for notice in stored.notices:
            say(make_console(stderr=True), f"Note: {notice}", "yellow")
        if as_json:
            print_json([trial.public() for trial in stored.trials])
        elif as_csv:
            write_csv(sys.stdout, stored.trials)
        else:
            show_ranking(console, stored.trials, stored.objectives)
            show_failures(console, stored.trials)
            for best in ranked(stored.trials, stored.objectives)[:1]:
                try:
                    show_closing(console, stored.judgements(best))
                except FinesweepError as error:  # a server's files may be out of reach when its runs are not
                    say(console, f"The winner's artifacts could not be read. {error}", "yellow")
        return
    sweeps = _sweeps(Store(store), tracking)
    if as_json:
        print_json(sweeps)
    elif sweeps:
        counts = ["trials", "complete", "pruned", "failed"]
        rows = [
            [s["name"], *(str(s[key]) for key in counts), format_bytes(s["bytes"]) if s["bytes"] else ""]
            for s in sweeps
        ]
        show_table(console, ["sweep", *counts, "on disk"], rows)
    else:
        say(console, "There are no sweeps yet. Start one with `finesweep run SPEC`.")


def _sweeps(store: "Store", uri: str | None) -> list[dict[str, Any]]:
    from orchestrator.store.store import size_of
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.tracking.connection import Tracking, default_uri
    from orchestrator.tracking.runs import sweep_names

    uri = uri if store.names() else default_uri(uri)
    sweeps = []
    for name in sweep_names(Tracking(store, uri)) if uri else store.names():
        states = Counter(trial.state for trial in StoredSweep(name, store, uri).trials)
        counts = {state: states[state] for state in ("complete", "pruned", "failed")}
        sweeps.append(
            {"name": name, "trials": states.total(), **counts, "bytes": None if uri else size_of(store.sweep(name))}
        )
    return sweeps
