"""`finesweep run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.spec.schema import Spec


def command(
    spec_file: options.SpecFile,
    overrides: options.Overrides = None,
    devices: Annotated[str, typer.Option(metavar="LIST", help="Such as cuda:0,cuda:1. The default is every GPU.")] = "",
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    hardware: options.Hardware = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set an existing sweep aside, and start anew.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also try each failed trial's settings once more.")
    ] = False,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Run a sweep, or resume it."""
    from orchestrator.spec.loading import load_spec

    spec = load_spec(spec_file, overrides or ())
    run_and_show(spec, store, options.device_names(devices), cluster, hardware, restart, retry_failed)


def run_and_show(
    spec: "Spec",
    store: Path,
    devices: Sequence[str],
    cluster: str | None = None,
    hardware: str | None = None,
    restart: bool = False,
    retry_failed: bool = False,
) -> None:
    from engine.errors import FinesweepError
    from orchestrator.export.report import conclude
    from orchestrator.report.judgements import show_closing
    from orchestrator.report.progress import Progress
    from orchestrator.report.ranking import show_failures, show_ranking
    from orchestrator.report.text import make_console, say
    from orchestrator.report.verdict import show_verdict
    from orchestrator.store.records import ranked
    from orchestrator.store.store import Store
    from orchestrator.sweep.runner import run_sweep
    from orchestrator.sweep.stored import StoredSweep

    console, opened = make_console(), Store(store)
    try:
        with Progress(console) as progress:
            run_sweep(spec, opened, progress, devices, cluster, hardware, restart, retry_failed)
    except KeyboardInterrupt:
        say(console, f"Stopped. To resume, run it again{' without --restart' * restart}.")
        raise
    stored = StoredSweep(spec, opened)
    trials = stored.trials
    say(console)
    show_ranking(console, trials, spec.search.objectives)
    show_failures(console, trials)
    if not ranked(trials, spec.search.objectives):
        raise FinesweepError("no trial completed")
    show_closing(console, stored.judgements(stored.winner()))
    if verdict := conclude(stored, lambda text: say(console, text)):
        show_verdict(console, verdict)
    say(console)
    if stored.with_adapter(stored.winner()):
        say(
            console, f"Export the best adapter:  {options.command_line('export', spec.name, store, '--out', 'adapter')}"
        )
    say(
        console, f"See the curves:           {options.command_line('report', spec.name, store, '--out', 'report.html')}"
    )
