"""`finesweep clean`."""

import sys
from typing import Annotated

import typer

from engine.errors import InputError
from engine.units import format_bytes
from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    keep: Annotated[int | None, typer.Option(min=0, metavar="K", help="Keep the best K adapters, tied or not.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove the whole sweep, results included.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even on a terminal.")] = False,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Free disk space, after saying what will go. The results stay, and the winner's and tied adapters."""
    from orchestrator.report.text import make_console, say
    from orchestrator.store import cleaning
    from orchestrator.store.ledger import delete_study
    from orchestrator.store.store import Store, size_of
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.tracking.connection import Tracking
    from orchestrator.verdict.reaching import worth_keeping

    if everything and keep is not None:
        raise InputError("--all keeps nothing, so it cannot go with --keep")
    console, opened = make_console(), Store(store)
    stored = StoredSweep(sweep, opened)
    info = opened.info(stored.name)
    with opened.own(info.name), opened.own(info.name, "replay"):
        logged = [trial for _, trial in stored.runs] if opened.mlflow_db.exists() and not info.tracking_uri else []
        kept = None if everything else worth_keeping(stored, keep)
        found = cleaning.removals(opened, info, stored.trials, logged, kept)
        say(console, "This will go:" if found else "There is nothing to clean.")
        sizes = {what: size_of(*paths) for what, paths in found.items()}
        for what, size in sizes.items():
            say(console, f"  {format_bytes(size):>10}  {what}")
        if not found or dry_run or (sys.stdin.isatty() and not yes and not typer.confirm("Remove it?")):
            return
        cleaning.remove(found)
        if everything:
            delete_study(opened, info.name)
            if opened.mlflow_db.exists():  # a team's server keeps its copy
                Tracking(opened).retire(info.name, info.aside)
        say(console, f"Freed {format_bytes(sum(sizes.values()))}.")
