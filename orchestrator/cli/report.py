"""`finesweep report`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")],
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Write a sweep's ranking, curves and failures as one HTML page."""
    from orchestrator.export.report import publish
    from orchestrator.report.text import make_console, say
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    console = make_console()
    publish(StoredSweep(sweep, Store(store), tracking), out, lambda text: say(console, text))
