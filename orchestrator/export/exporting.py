"""Exporting a stored sweep's trial, for the command and the function alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.export import folder, winner
from orchestrator.report.progress import Progress
from orchestrator.sweep.stored import StoredSweep


@dataclass(frozen=True)
class Request:
    out: Path
    trial: int | None = None
    merged: bool = False
    register: str | None = None
    force: bool = False
    overrides: Sequence[str] = ()
    device: str = "auto"


def export(stored: StoredSweep, request: Request, progress: Progress) -> dict[str, Any]:
    target = request.out.expanduser().resolve()
    folder.refuse_overwriting(target, request.force)
    trial = stored.winner(request.trial)
    config = winner.config_here(stored, trial, request.overrides)
    if request.register is not None:
        folder.refuse_registering(request.register, trial)

    target.parent.mkdir(parents=True, exist_ok=True)
    near = target if target.exists() else target.parent
    with winner.opened(stored, trial, config, request.device, near) as chosen:
        progress.status(f"Checking trial {trial.number}")
        notes = folder.write_export(stored, chosen, target, request.merged)
    progress.status(None)
    for note in notes:
        progress.note(str(note), "yellow" if note.warning else "")
    progress.note(f"Exported trial {trial.number} to {request.out}. Its README.md shows how to load it.", "green")
    version = None
    if request.register is not None:
        version = folder.register(stored.tracking, request.register, trial, target)
        progress.note(f"Registered as version {version} of {request.register}.")
    return {"trial": trial.number, "folder": str(target), "version": version}
