"""A finished trial's adapter and settings, made ready for a worker on this machine."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engine import protocol
from engine.config import TrialConfig
from engine.errors import FinesweepError, InputError
from engine.facts import ModelFacts
from engine.serving import SystemPrompt
from orchestrator.export.training_data import find_system_prompt
from orchestrator.report.progress import Progress
from orchestrator.spec.loading import parse_overrides
from orchestrator.spec.overrides import Overrides
from orchestrator.store.identity import config_digest, content_of
from orchestrator.store.leftovers import removed_if_killed
from orchestrator.store.records import Trial
from orchestrator.sweep.stored import StoredSweep
from orchestrator.workers.interface import OutOfMemoryError, Worker, WorkerLostError
from orchestrator.workers.temporary import temporary_pool

_MAY_BE_SET = ("model.name", "model.trust_remote_code", "generation.max_new_tokens", "generation.examples")
_FP32_TOLERANCE = 1e-3
# In half precision or int8, another kernel or GPU rounds differently.
_ROUNDED_TOLERANCE = 0.02
_UNKNOWN_SYSTEM_PROMPT = (
    "The training data is not here as it was, so a system prompt that all of it may have had is not known. "
    "If it had one, send that with each chat."
)


@dataclass(frozen=True)
class Choice:
    """The trial whose adapter a command uses, with its settings on this machine."""

    stored: StoredSweep
    trial: Trial
    config: TrialConfig
    system_prompt: SystemPrompt
    notices: Sequence[str]

    def agrees(self, loss: float, expected: float, facts: ModelFacts) -> bool:
        """Return whether two losses of this adapter differ by no more than rounding."""
        exact = self.config.model.precision == "fp32" and facts.quantization(self.config) != "int8"
        if self.stored.adapting == 1 and facts.stored_compute:
            exact = False  # such a sweep let a quantized checkpoint compute in its stored type
        return abs(loss - expected) <= (_FP32_TOLERANCE if exact else _ROUNDED_TOLERANCE) * max(1, expected)


@dataclass(frozen=True)
class Winner(Choice):
    adapter: Path
    worker: Worker
    scratch: Path


def choose(
    stored: StoredSweep, number: int | None, overrides: Overrides, progress: Progress, also: Sequence[str] = ()
) -> Choice:
    """Take the best trial, or the one with this number. `also` are further keys that the command lets a user set."""
    original = stored.chosen(number)
    trial = stored.with_adapter(original)
    if not trial:
        raise _no_adapter(stored, original)
    notices = list(stored.notices)
    if trial.replay is not None:
        notices.append(
            f"Trial {trial.number} has no adapter of its own, so its replay under seed {trial.config.seed} is used."
        )

    changes, allowed = parse_overrides(overrides), (*_MAY_BE_SET, *also)
    if fixed := [key for key in changes if key not in allowed]:
        raise InputError(f"--set: {fixed[0]} cannot change after training; only {', '.join(allowed)} can")
    stored.refuse_unasked_code(trial, changes)
    config = trial.config.with_values(changes)
    if config.model.name != trial.config.model.name:
        config = config.with_values({"model.revision": None})  # it was a commit of the other model
    if (folder := Path(config.model.name)).is_absolute() and not folder.is_dir():
        raise InputError(f"the base model is not at {folder}; say where it is with --set model.name=FOLDER")

    system_prompt = find_system_prompt(stored, trial, progress)
    if system_prompt is None:
        notices.append(_UNKNOWN_SYSTEM_PROMPT)
    for notice in notices:
        progress.note_once(notice)
    return Choice(stored, trial, config, system_prompt or SystemPrompt(), notices)


def _no_adapter(stored: StoredSweep, trial: Trial) -> FinesweepError:
    if not stored.info or trial.state != "complete":
        stored.runs  # noqa: B018  (if MLflow is out of reach, that is the cause to give)
    remedy = f"`finesweep replay` with --trial {trial.number} trains one, which this command then uses"
    if trial.state == "complete":
        return FinesweepError(f"the adapter of trial {trial.number} has been cleaned away or not uploaded. {remedy}")
    if trial.state == "pruned":
        return InputError(f"trial {trial.number} is pruned, so it has no adapter. {remedy}")
    return InputError(f"trial {trial.number} is {trial.state}, so it has no adapter")


@contextmanager
def opened(choice: Choice, device: str, near: Path | None, check_base: bool = True) -> Iterator[Winner]:
    """Works in a folder inside `near`, since a merged model may not fit the system's temporary folder.

    Refuses another base model than the trial's, unless the caller checks that by itself.
    """
    is_sure = not check_base or _is_the_same_base(choice)
    with temporary_pool([device], near=near) as (pool, scratch), removed_if_killed(scratch):
        adapter = choice.stored.adapter(choice.trial, scratch)
        winner = Winner(**vars(choice), adapter=adapter, worker=pool.first(), scratch=scratch)
        if not is_sure:
            _refuse_other_loss(winner)
        yield winner


def _another_base(choice: Choice, evidence: str) -> InputError:
    return InputError(
        f"{choice.config.model.name} is not the base model that trial {choice.trial.number} was trained on: "
        f"{evidence}. Put it back as it was, or name the right one with --set model.name=FOLDER"
    )


def _is_the_same_base(choice: Choice) -> bool:
    """Go by the Hub id or the folder's content. Return False if those cannot tell, as for a copy of a Hub model."""
    trial, info, name = choice.trial, choice.stored.info, choice.config.model.name
    if config_digest(trial.config.with_values({"model.name": name}), trial.data_digest) == trial.config_digest:
        return True
    if not (os.path.isabs(name) and os.path.isabs(trial.config.model.name)):
        return False
    if trial.config.adapter.init_from:  # the digest covers that folder too, which is no longer needed
        if not info or "model.name" in info.swept:
            return False
        if content_of(name) == info.settings["model.name"]:
            return True
    raise _another_base(
        choice,
        "a file in it has been changed, added or removed, which `export` alone overlooks if the loss is the same",
    )


def _refuse_other_loss(winner: Winner) -> None:
    try:
        found = winner.worker.ask(protocol.Check(config=winner.config, adapter=str(winner.adapter)), protocol.Checked)
    except (InputError, OutOfMemoryError, WorkerLostError):
        raise
    except FinesweepError as error:
        raise _another_base(winner, f"the adapter does not load on it ({str(error).splitlines()[0]})") from None
    if not winner.agrees(found.loss, found.expected_loss, found.facts):
        raise _another_base(
            winner, f"the adapter scores {found.loss:.4f} on it, and training recorded {found.expected_loss:.4f}"
        )
