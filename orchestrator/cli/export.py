"""`finesweep export`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    number: options.TrialNumber = None,
    merged: Annotated[bool, typer.Option("--merged", help="Write a full model, with the adapter merged in.")] = False,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Also add it to MLflow's registry.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export in that folder.")] = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Write the best adapter, once it has been reloaded and its loss checked."""
    from orchestrator.export import folder, winner
    from orchestrator.report.progress import Progress
    from orchestrator.report.ranking import show_ranking
    from orchestrator.report.text import make_console, say
    from orchestrator.store.records import pareto_front
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    console, target = make_console(), out.expanduser().resolve()
    folder.refuse_overwriting(target, force)
    stored = StoredSweep(sweep, Store(store), tracking)
    trial = stored.winner(number)
    config = winner.config_here(stored, trial, overrides or ())
    if register is not None:
        folder.refuse_registering(register, trial)
    if number is None and len(stored.objectives) > 1:
        say(console, f"Taking the best on {stored.objectives[0].name}. --trial picks another from the Pareto front:")
        show_ranking(console, pareto_front(stored.trials, stored.objectives), stored.objectives)

    target.parent.mkdir(parents=True, exist_ok=True)
    near = target if target.exists() else target.parent
    with Progress(console) as progress, winner.opened(stored, trial, config, device, near) as chosen:
        progress.status(f"Checking trial {trial.number}")
        findings = folder.write_export(stored, chosen, target, merged)
    for finding in findings:
        say(console, finding, "yellow" if finding.startswith("Warning") else "")
    say(console, f"Exported trial {trial.number} to {out}. Its README.md shows how to load it.", "green")
    if register is not None:
        version = folder.register(stored.tracking, register, trial, target)
        say(console, f"Registered as version {version} of {register}.")
