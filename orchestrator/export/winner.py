"""A finished trial's adapter and settings, made ready for a worker on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engine.config import TrialConfig
from engine.errors import InputError
from orchestrator.spec.loading import parse_overrides
from orchestrator.spec.overrides import Overrides
from orchestrator.store.leftovers import removed_if_killed
from orchestrator.store.records import Trial
from orchestrator.sweep.stored import StoredSweep
from orchestrator.workers.interface import Worker
from orchestrator.workers.temporary import temporary_pool

_MAY_BE_SET = ("model.name", "model.trust_remote_code", "generation.max_new_tokens", "generation.examples")


@dataclass(frozen=True)
class Winner:
    trial: Trial
    config: TrialConfig
    adapter: Path
    worker: Worker
    scratch: Path


def config_here(stored: StoredSweep, trial: Trial, overrides: Overrides, also: Sequence[str] = ()) -> TrialConfig:
    """`also` are further keys that the command lets a user set."""
    changes, allowed = parse_overrides(overrides), (*_MAY_BE_SET, *also)
    if fixed := [key for key in changes if key not in allowed]:
        raise InputError(f"--set: {fixed[0]} cannot change after training; only {', '.join(allowed)} can")
    stored.refuse_unasked_code(trial, changes)
    config = trial.config.with_values(changes)
    if (folder := Path(config.model.name)).is_absolute() and not folder.is_dir():
        raise InputError(f"the base model is not at {folder}; say where it is with --set model.name=FOLDER")
    return config


@contextmanager
def opened(stored: StoredSweep, trial: Trial, config: TrialConfig, device: str, near: Path | None) -> Iterator[Winner]:
    """Works in a folder inside `near`, since a merged model may not fit the system's temporary folder."""
    with temporary_pool([device], near=near) as (pool, scratch), removed_if_killed(scratch):
        yield Winner(trial, config, stored.adapter(trial, scratch), pool.first(), scratch)
