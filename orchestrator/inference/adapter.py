"""A finished trial's adapter and settings, made ready for a worker on this machine."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine import protocol
from engine.config import DEFAULTS, TrialConfig
from engine.data.rows import Template
from engine.errors import FinesweepError, InputError
from engine.facts import ModelFacts
from engine.serving import SystemPrompt
from orchestrator.base.processes import removed_if_killed
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.assessment import TrialAdapter
from orchestrator.evaluation.prompt_format import FORMAT_KEYS, UNCHECKED, check_prompt_format
from orchestrator.evaluation.training_data import find_seen_data, find_training_data, has_known_examples
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.kinds import kind_of
from orchestrator.spec.loading import read_changes
from orchestrator.spec.overrides import Overrides
from orchestrator.store.identity import config_digest, content_of, losses_agree
from orchestrator.store.older_formats import computed_in_stored_type
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import SYSTEM_PROMPT
from orchestrator.workers.interface import OutOfMemoryError, Worker, WorkerLostError
from orchestrator.workers.local_pool import temporary_pool

_MAY_BE_SET = ("model.name", "model.trust_remote_code", "generation.max_new_tokens", "generation.examples")
_UNKNOWN_SYSTEM_PROMPT = (
    "The training data is not here as it was, so a system prompt that all of it may have had is not known. "
    "If it had one, send that with each chat."
)


@dataclass(frozen=True)
class AdapterChoice:
    """The trial whose adapter a command uses, with its settings on this machine."""

    stored: StoredSweep
    trial: Trial
    config: TrialConfig
    system_prompt: SystemPrompt
    notices: Sequence[str]

    @property
    def format_changes(self) -> dict[str, Any]:
        """The settings of the prompt's format that the user has changed, to match their own program's."""
        now = self.config.flat()
        return {key: now[key] for key in FORMAT_KEYS if now[key] != self.trial.config.flat()[key]}

    def agrees(self, loss: float, expected: float, facts: ModelFacts) -> bool:
        """Return whether two losses of this adapter differ by no more than rounding."""
        if facts.stored_compute and computed_in_stored_type(self.stored.made_in_format):
            return losses_agree(loss, expected, self.config)
        return losses_agree(loss, expected, self.config, facts)


@dataclass(frozen=True)
class OpenAdapter(AdapterChoice, TrialAdapter):
    """A choice whose adapter is here, with a worker and a temporary folder."""

    scratch: Path

    def check_prompt_format(self, reporter: Reporter) -> list[str]:
        """Refuse to ask in another format than the trial was trained in. Return a notice if that is not known."""
        if has_known_examples(self.trial):
            return []
        if not self.stored.source.is_local:  # a server has no training example
            return [UNCHECKED]
        data = find_seen_data(self.stored, self.trial, self.config, self.scratch, reporter)
        folder = self.stored.store.trial(self.stored.name, self.trial.number)
        return check_prompt_format(self, folder, self.system_prompt, data)


def choose_adapter(
    stored: StoredSweep,
    number: int | None,
    overrides: Overrides,
    reporter: Reporter,
    also: Sequence[str] = (),
    asks: bool = False,
) -> AdapterChoice:
    """Take the best trial, or the one with this number. `also` are further keys that the command lets a user set.

    A command that `asks` the adapter lets them set the prompt's format too, where their own program chose that.
    """
    trial = trial_with_adapter(stored, number)
    refusal = kind_of(trial.config).why_not_loadable(stored, trial)
    if refusal:
        raise InputError(refusal)
    notices = list(stored.notices)
    if trial.replay is not None:
        notices.append(
            f"Trial {trial.number} has no adapter of its own, so its replay under seed {trial.config.seed} is used."
        )

    allowed = [*_MAY_BE_SET, *also]
    if asks and not has_known_examples(trial):
        allowed += FORMAT_KEYS
    refusal = f"it cannot change after training; only {', '.join(allowed)} can"
    changes = read_changes(overrides, lambda key: None if key in allowed else refusal)
    stored.refuse_unasked_code(trial, changes)
    config = trial.config.with_values({key: value for key, value in changes.items() if key in DEFAULTS})
    if config.model.name != trial.config.model.name:
        config = config.with_values({"model.revision": None})  # it was a commit of the other model
    folder = Path(config.model.name)
    if folder.is_absolute() and not folder.is_dir():
        raise InputError(f"the base model is not at {folder}; say where it is with --set model.name=FOLDER")

    system_prompt = find_system_prompt(stored, trial, reporter)
    if "data.system" in changes:
        system_prompt = _as_set(config.data.system) or SystemPrompt()
    if system_prompt is None:
        notices.append(_UNKNOWN_SYSTEM_PROMPT)
    for notice in notices:
        reporter.notify(notice)
    return AdapterChoice(stored, trial, config, system_prompt or SystemPrompt(), notices)


def trial_with_adapter(stored: StoredSweep, number: int | None) -> Trial:
    original = stored.chosen(number)
    trial = stored.with_adapter(original)
    if not trial:
        raise _no_adapter(stored, original)
    return trial


def _no_adapter(stored: StoredSweep, trial: Trial) -> FinesweepError:
    if not stored.source.is_local or trial.state != "complete":
        stored.runs  # noqa: B018  (if MLflow is out of reach, that is the cause to give)
    remedy = f"`finesweep replay` with --trial {trial.number} trains one, which this command then uses"
    if trial.state == "complete":
        return FinesweepError(f"the adapter of trial {trial.number} has been cleaned away or not uploaded. {remedy}")
    if trial.state == "pruned":
        return InputError(f"trial {trial.number} is pruned, so it has no adapter. {remedy}")
    return InputError(f"trial {trial.number} is {trial.state}, so it has no adapter")


@contextmanager
def open_adapter(
    choice: AdapterChoice, device: str, reporter: Reporter, near: Path | None, check_base: bool = True
) -> Iterator[OpenAdapter]:
    """Yield the adapter with a worker. With `check_base`, refuse another base model than the trial's.

    The temporary folder is inside `near`, since a merged model may not fit the system's own.
    """
    is_sure = not check_base or _is_the_same_base(choice)
    with temporary_pool([device], near=near) as (pool, scratch), removed_if_killed(scratch):
        opened = adapter_on(pool.first(), choice, scratch, reporter)
        if not is_sure:
            _refuse_other_loss(opened)
        yield opened


def adapter_on(worker: Worker, choice: AdapterChoice, scratch: Path, reporter: Reporter) -> OpenAdapter:
    worker.on_download = reporter.downloading
    adapter = choice.stored.adapter(choice.trial, scratch)
    return OpenAdapter(**vars(choice), adapter=adapter, worker=worker, scratch=scratch)


def refuse_another_base(chosen: OpenAdapter) -> None:
    if not _is_the_same_base(chosen):
        _refuse_other_loss(chosen)


def _another_base(choice: AdapterChoice, evidence: str) -> InputError:
    return InputError(
        f"{choice.config.model.name} is not the base model that trial {choice.trial.number} was trained on: "
        f"{evidence}. Put it back as it was, or name the right one with --set model.name=FOLDER"
    )


def has_its_own_base(choice: AdapterChoice) -> bool:
    """Return whether the base model is the trial's by its Hub id and commit, or by its folder's content."""
    trial = choice.trial
    config = trial.config.with_values({"model.name": choice.config.model.name})
    return config_digest(config, trial.data_digest) == trial.config_digest


def _is_the_same_base(choice: AdapterChoice) -> bool:
    """Return whether the Hub id or the folder's content shows the base to be the trial's. Raise if it shows not.

    Return False if they cannot tell, as for a copy of a Hub model.
    """
    trial = choice.trial
    fixed = choice.stored.source.fixed_settings
    name = choice.config.model.name
    if has_its_own_base(choice):
        return True
    if trial.withheld_digest or not (os.path.isabs(name) and os.path.isabs(trial.config.model.name)):
        return False
    if trial.config.adapter.init_from:  # the digest covers that folder too, which is no longer needed
        if "model.name" not in fixed:
            return False
        if content_of(name) == fixed["model.name"]:
            return True
    raise _another_base(
        choice,
        "a file in it has been changed, added or removed, which `export` alone overlooks if the loss is the same",
    )


def _refuse_other_loss(chosen: OpenAdapter) -> None:
    try:
        found = chosen.worker.ask(protocol.Check(config=chosen.config, adapter=str(chosen.adapter)), protocol.Checked)
    except (InputError, OutOfMemoryError, WorkerLostError):
        raise
    except FinesweepError as error:
        raise _another_base(chosen, f"the adapter does not load on it ({str(error).splitlines()[0]})") from None
    if not chosen.agrees(found.loss, found.expected_loss, found.facts):
        raise _another_base(
            chosen, f"the adapter scores {found.loss:.4f} on it, and training recorded {found.expected_loss:.4f}"
        )


def find_system_prompt(stored: StoredSweep, trial: Trial, reporter: Reporter) -> SystemPrompt | None:
    """Return what the trial's chats opened with. Before format 3 only its data tells, so None if that is gone."""
    with TemporaryDirectory() as name:
        scratch = Path(name)
        path = stored.artifact(trial, SYSTEM_PROMPT, scratch)
        if path:
            return SystemPrompt.model_validate_json(path.read_bytes())
        data = find_training_data(stored, trial, [stored.locations(), {}], scratch, reporter)
        if data:
            return data.system_prompt
    return _as_set(trial.config.data.system)


def _as_set(system: str | None) -> SystemPrompt | None:
    if system is None:
        return None
    template = Template.parse(system, "data.system")
    if template.columns:
        return SystemPrompt(varies=True)
    return SystemPrompt(text=template.fill([]) or None)
