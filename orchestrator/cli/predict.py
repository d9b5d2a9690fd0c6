"""`finesweep predict`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The rows to answer.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .jsonl or .csv file to write.")],
    number: options.TrialNumber = None,
    force: Annotated[bool, typer.Option("--force", help="Start anew, and replace what is in that file.")] = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Answer every row of a file with the best adapter, or go on with that."""
    from engine.data.readers.records import counted
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console, say
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.use.prediction import predict

    stored, errors = StoredSweep(sweep, Store(store), tracking), make_console(stderr=True)
    try:
        with Progress(errors) as progress:
            done = predict(stored, file, out, number, overrides or (), force, device, progress)
    except KeyboardInterrupt:
        say(errors, f"Stopped, so {out} is not whole. To go on, run it again{' without --force' * force}.")
        raise
    parts = [f"{out} has all {counted(done.rows, 'row')}, answered by trial {done.trial}."]
    parts += [f"An earlier run wrote {done.kept:,} of them."] * bool(done.kept)
    parts += [f"This run could not answer {done.failed:,}, named above."] * bool(done.failed)
    say(make_console(), " ".join(parts), "yellow" if done.failed else "green")
