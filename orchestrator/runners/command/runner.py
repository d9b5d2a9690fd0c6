"""Trials that the user's own program trains."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.command.rendering import config_values, flat_values, launch_of, placeholders_of
from engine.config import TrialConfig
from engine.errors import InputError, OutsideError
from orchestrator.base.reporter import Reporter
from orchestrator.metrics.table import Metric
from orchestrator.runners.command.effect import check_results
from orchestrator.runners.command.run import CommandRun
from orchestrator.runners.engine.preflight import Preflight
from orchestrator.runners.interface import Supervisor
from orchestrator.spec.hyperparameters import PROGRAM_NAMES, Hyperparameter, key_of
from orchestrator.spec.schema import Spec
from orchestrator.spec.secrets import as_first_recorded, as_recorded, secrets_of
from orchestrator.store.identity import config_digest
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.workers.interface import Worker


def config_file_digest(path: str | None) -> str | None:
    """Return a digest of the config's values. Comments and the order of keys do not count."""
    if not path:
        return None
    return hashlib.sha256(repr(sorted(config_values(path).items())).encode()).hexdigest()[:16]


def _hyperparameters_in(config: Mapping[str, Any]) -> dict[Hyperparameter, float]:
    values = {f"args.{name}": value for name, value in flat_values(config).items()}
    found: dict[Hyperparameter, float] = {}
    for name in PROGRAM_NAMES:
        with suppress(KeyError, TypeError, ValueError):
            found[name] = float(values[key_of(name, values) or ""])
    return found


@dataclass
class CommandRunner:
    """The `TrialRunner` of a spec with a `command`."""

    spec: Spec
    reporter: Reporter
    preflight: Preflight | None = None
    """There is one if the spec also names a model and data."""
    hardware: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    """What a replay sets."""
    metrics: Sequence[Metric] = ()
    """Those that are scored on generated answers."""
    samples: bool = False
    """Each trial answers a few held-out prompts, even if no objective needs answers."""
    default_answers: int = 0
    """See `Trial.default_answers`."""
    has_tried_metrics: bool = field(default=False, init=False)
    has_trained: bool = field(default=False, init=False)
    """Some trial has got as far as its first step in this run."""
    started_at: float = field(default_factory=time.time, init=False)

    def __post_init__(self) -> None:
        config = self._asked(self.spec.space.sample(lambda case: case.ends[0]))
        self.command = command = config.command
        if not Path(command.folder or "").is_dir():
            raise InputError(f"command.folder: there is no folder {command.folder}")
        self.config_digest = config_file_digest(command.config)
        self.secrets = secrets_of(config)
        self._present_values = self.spec.present_values()
        launch_of(config, Path(), port=0)  # refuses an argument that has no place in the config

    def _asked(self, params: Mapping[str, Any]) -> TrialConfig:
        return self.spec.trial(params).with_values(self.changes)

    def configure(self, params: Mapping[str, Any]) -> TrialConfig:
        """Return the settings as they are recorded, which is without their secrets."""
        config = self._asked(params).with_values({"command.config_digest": self.config_digest})
        return as_recorded(self.preflight.resolve(config) if self.preflight else config, swept=params)

    def live_config(self, trial: Trial) -> TrialConfig:
        """Return what the program gets. Its command always comes from the user's own spec, and never from a record."""
        config = self._asked(trial.params).with_values({"seed": trial.config.seed})
        is_seeded = config.seed or "seed" in trial.params
        if is_seeded and "seed" not in placeholders_of(config.command):
            return config.with_values({"args.seed": config.seed})
        return config

    def current_config(self, trial: Trial) -> TrialConfig | None:
        return as_first_recorded(self.configure(trial.params), trial.config, swept=trial.params)

    def usual_learning_rate(self, params: dict[str, Any]) -> float | None:
        """Return the learning rate that the user trains with today."""
        given = self._present_values.get(self.spec.learning_rate_key)
        try:
            return float(given) if given else None
        except (TypeError, ValueError):
            return None

    def new_trial(self, number: int, params: dict[str, Any], config: TrialConfig) -> Trial:
        data_digest = self.preflight.data.digest if self.preflight else ""
        digest = config_digest(config, data_digest)
        trial = Trial(number=number, params=params, config=config, config_digest=digest, data_digest=data_digest)
        trial.shares_answers = bool(self.spec.generation.examples)
        in_file = _hyperparameters_in(config_values(self.command.config))
        trial.hyperparameters = {name: value for name, value in in_file.items() if not trial.key_of(name)}
        return trial

    def refuse_changed_config(self) -> None:
        if config_file_digest(self.command.config) != self.config_digest:
            raise OutsideError(f"{self.command.config} has changed since the start", "Put it back as it was.")

    def run(self, trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor) -> None:
        CommandRun(self, trial, recorder, worker, supervisor).run()
        for notice in check_results(self.spec, trial, list(supervisor.trials), recorder.files.folder.parent):
            self.reporter.notify(notice)
