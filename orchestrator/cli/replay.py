"""`finesweep replay`."""

from typing import Annotated

import typer

from engine.errors import FinesweepError, InputError
from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="The K best trials. The default is 1, or 2 with --seeds.")
    ] = None,
    numbers: Annotated[list[int] | None, typer.Option("--trial", metavar="N", help="This trial. Repeatable.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Every trial that failed.")] = False,
    seed_count: Annotated[
        int | None, typer.Option("--seeds", min=2, metavar="N", help="Run each under N new seeds, and test the lead.")
    ] = None,
    overrides: options.Overrides = None,
    hardware: options.Hardware = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Run trials of a sweep again on this machine, unpruned and outside the search."""
    from orchestrator.export.report import conclude
    from orchestrator.replay.reproduction import read_changes
    from orchestrator.replay.runner import run_replays, select
    from orchestrator.report import comparison, seeds
    from orchestrator.report.progress import Progress
    from orchestrator.report.ranking import show_failures
    from orchestrator.report.text import make_console, say, show_table
    from orchestrator.report.verdict import show_verdict
    from orchestrator.store.identity import may_change
    from orchestrator.store.store import Store
    from orchestrator.sweep.confirming import fresh_seeds
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.verdict.reaching import among_replays

    changes = read_changes(overrides or ())
    if seed_count and "seed" in changes:
        raise InputError("--seeds chooses the seeds, so it cannot go with --set seed")
    stored, console = StoredSweep(sweep, Store(store), tracking), make_console()
    originals = select(stored, top, numbers or (), failed, default_top=2 if seed_count else 1)
    with Progress(console) as progress:
        new_seeds = fresh_seeds(stored.trials, seed_count or 0)
        replays = run_replays(stored, originals, changes, progress, new_seeds, device, hardware)
    verdict = conclude(StoredSweep(sweep, stored.store, tracking), lambda text: say(console, text))
    say(console)
    if seed_count:
        show_table(console, *seeds.table(replays, stored.objectives))
        learned = any(not may_change(key) for replay in replays for key in (replay.replay or {}).keys() - {"seed"})
        if verdict and not learned and verdict.winner.params in (trial.params for trial in originals):
            show_verdict(console, verdict)
            remarks = []
        else:
            remarks = among_replays(replays, stored.objectives[0])
    else:
        compared = comparison.configurations((stored.id, trial) for trial in (*originals, *replays))
        show_table(console, *comparison.table(compared, stored.objectives))
        remarks = comparison.remarks(compared)
    if remarks:
        say(console, "\n" + "\n".join(remarks))
    show_failures(console, replays)
    if not any(replay.state == "complete" for replay in replays):
        raise FinesweepError("no replay completed")
    server = ("--tracking", stored.tracking.address) if tracking and stored.tracking.address else ()
    say(console, f"\nSee every machine's results:  {options.command_line('compare', stored.name, store, *server)}")
