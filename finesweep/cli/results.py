"""`trials`, `best`, `compare`, `report`, `ui` and `diagnose`."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import finesweep
from engine.errors import InputError
from finesweep.cli import options

_CANDIDATES = (
    "The new one first: a sweep, SWEEP:TRIAL, an adapter's or a model's folder or Hub id, or a file of answers."
)
_DATA = "The rows to score. The default is the sweeps' data.test, or else held-out rows that none of them trained on."
_METRIC = "Such as f1, json_f1 or module:function. The first ranks. The default is the first sweep's objective."
_MINIMIZE = "Score this module:function, for which lower is better."
_REQUIRE = "Exit with 3 unless the first candidate meets this, such as 'f1>=0.8' or 'lead_low>0'."


def trials(
    sweep: Annotated[str | None, typer.Argument(metavar="[SWEEP]", help="A sweep's name, or its spec file.")] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")] = False,
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Show a sweep's ranking, also while it runs. With no sweep, list the sweeps."""
    if not as_csv:
        options.print_result(partial(finesweep.trials, sweep, store, tracking=tracking), as_json)
        return
    if as_json or not sweep:
        raise InputError("--csv needs a sweep, and cannot go with --json")
    from orchestrator.report.terminal import write_csv

    write_csv(sys.stdout, finesweep.trials(sweep, store, tracking=tracking))


def best(
    sweep: options.Sweep,
    require: options.Require = None,
    as_json: options.Json = False,
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Say which trial won, how sure that is, and what to do next."""
    options.print_result(partial(finesweep.best, sweep, store, require=require or (), tracking=tracking), as_json)


def compare(
    candidates: Annotated[list[str], typer.Argument(metavar="CANDIDATE...", help=_CANDIDATES)],
    data: Annotated[str | None, typer.Option(metavar="FILE", help=_DATA)] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_METRIC)] = None,
    minimize: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_MINIMIZE)] = None,
    require: Annotated[list[str] | None, typer.Option(metavar="CONDITION", help=_REQUIRE)] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the comparison as an HTML page.")] = None,
    sheet: options.Sheet = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Compare sweeps, adapters, models and files of answers row by row, or one sweep's runs across hardware."""
    call = partial(
        finesweep.compare,
        candidates,
        store,
        data=data,
        metrics=list(dict.fromkeys([*(metric or ()), *(minimize or ())])),
        minimize=minimize or (),
        require=require or (),
        out=out,
        sheet=sheet,
        overrides=overrides or (),
        device=device,
        tracking=tracking,
    )
    options.print_result(call, as_json)


def report(
    sweep: options.Sweep,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")],
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Write a sweep's ranking, curves and failures as one HTML page."""
    finesweep.report(sweep, out, store, tracking=tracking)


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Serve MLflow's UI for the store, to this machine only."""
    finesweep.ui(store, port=port)


def diagnose(
    log: Annotated[str | None, typer.Argument(metavar="LOG", help="A log file, or - for standard input.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print {mode, evidence, remedy, runs}.")] = False,
) -> None:
    """Name the failure in any training log, with evidence and a remedy."""
    if log is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("no log to read; name a file, or pipe one in: python train.py 2>&1 | finesweep diagnose")
    found = finesweep.diagnose("-" if log is None else log, show=not as_json)
    if as_json:
        print(json.dumps(found))  # on one line, so that many logs make a JSON lines file
