"""A trial's held-out examples. Where prompts are swept, each wording has its own file of the same records."""

from pathlib import Path

from engine.data.wording import Wording
from orchestrator.results.stored import StoredSweep
from orchestrator.store.records import Trial


def held_out_digest(stored: StoredSweep, trial: Trial) -> str | None:
    return stored.source.identity.reworded_digests.get(Wording.of(trial.config.data).key, stored.held_out_digest)


def held_out_file(stored: StoredSweep, trial: Trial) -> Path | None:
    """Return the store's copy, if there is one here."""
    first = stored.source.held_out()
    digest = held_out_digest(stored, trial)
    if not first or not digest or digest == stored.held_out_digest:
        return first
    path = reworded_file(first.parent, digest)
    return path if path.exists() else None


def reworded_file(sweep_folder: Path, digest: str) -> Path:
    return sweep_folder / f"held_out-{digest[:16]}.jsonl"
