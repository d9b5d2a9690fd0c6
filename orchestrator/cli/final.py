"""`finesweep final`."""

from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.run import run_and_show


def command(
    sweep: options.Sweep,
    overrides: options.Overrides = None,
    number: options.TrialNumber = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set an earlier final run aside.")] = False,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Train the winning settings on all of the training data, as the sweep NAME-final."""
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.use.final import final_spec

    stored = StoredSweep(sweep, Store(store), tracking)
    with Progress(make_console()) as progress:
        spec = final_spec(stored, number, overrides or (), device, progress)
    run_and_show(spec, store, [device], restart=restart)
