"""The two places that a sweep is read from: the store that ran it, or a tracking server."""

import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.metrics.judge import JudgeConfig
from orchestrator.spec.schema import Origin, Spec
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.status import SweepStatus, read_status
from orchestrator.store.store import HELD_OUT, Store
from orchestrator.store.trial_files import TrialFiles
from orchestrator.tracking import runs
from orchestrator.tracking.connection import Tracking, default_uri
from orchestrator.tracking.experiments import status_of


class SweepSource(ABC):
    """Where a sweep is read from. What only the sweep's own store knows has a default here."""

    is_local: bool
    """Whether this machine wrote it. Anyone can write to a server, so what one names is never run or imported."""

    def __init__(self, name: str, tracking: Tracking, identity: SweepInfo | runs.SweepTag) -> None:
        self.name = name
        self.tracking = tracking
        self.identity = identity
        self.server: str | None = None
        """The `--tracking` that a command needs to find the sweep."""
        self.origin: Origin | None = None
        self.modules: Path | None = None
        self.judge = JudgeConfig()
        """The default, since a tracking server must not decide where data and a key are sent."""
        self.locations: dict[str, Any] = {}
        self.data_commits: dict[str, str] = {}
        self.fixed_settings: dict[str, Any] = {}
        """The settings that decide what is learned, and were never swept."""
        self.seconds = 0.0
        self.never_started = 0
        self.stop_reason = ""

    @cached_property
    def runs(self) -> list[tuple[str, Trial]]:
        """Every trial and replay in MLflow, each with its sweep's id."""
        return runs.read_runs(self.tracking, self.name)

    @abstractmethod
    def trials(self) -> list[Trial]:
        """Return the sweep's own trials, by number."""

    @abstractmethod
    def status(self) -> SweepStatus | None:
        """Return how far the sweep is, or None if an earlier release ran it."""

    @abstractmethod
    def experiment_name(self) -> str:
        """Return what the sweep is called in MLflow."""

    @abstractmethod
    def experiment_tags(self) -> dict[str, str]:
        """Return the tags that a writer has to keep on the experiment."""

    @abstractmethod
    def files(self, trial: Trial) -> TrialFiles | None:
        """Return the trial's folder, or None if only MLflow has its files."""

    @abstractmethod
    def held_out(self) -> Path | None:
        """Return the copy of the held-out examples, if there is one here."""

    @abstractmethod
    def cache(self) -> Path | None:
        """Return the folder for prepared data, if there is one that can be written to."""


class StoreSource(SweepSource):
    is_local = True

    def __init__(self, name: str, tracking: Tracking, info: SweepInfo) -> None:
        super().__init__(name, tracking, info)
        self._store = tracking.store
        self._info = info
        self.origin = info.origin
        self.modules = info.modules
        self.judge = info.judge
        self.locations = info.locations
        self.data_commits = info.data_commits
        self.fixed_settings = {key: value for key, value in info.settings.items() if key not in info.swept}
        self.seconds = info.seconds
        self.never_started = info.never_started
        self.stop_reason = info.stop_reason

    def trials(self) -> list[Trial]:
        return read_trials(self._store, self.name)

    def status(self) -> SweepStatus | None:
        return read_status(self._store, self.name)

    def experiment_name(self) -> str:
        return self._info.experiment or self.name

    def experiment_tags(self) -> dict[str, str]:
        return runs.experiment_tags(self._info)

    def files(self, trial: Trial) -> TrialFiles | None:
        if trial.replay is None:
            return TrialFiles(self._store.trial(self.name, trial.number))
        return None

    def held_out(self) -> Path | None:
        path = self._store.sweep(self.name) / HELD_OUT
        return path if path.exists() else None

    def cache(self) -> Path | None:
        return self._store.cache if os.access(self._store.root, os.W_OK) else None


class ServerSource(SweepSource):
    is_local = False

    def __init__(self, name: str, tracking: Tracking) -> None:
        super().__init__(name, tracking, runs.read_sweep_tag(tracking, name))
        self.server = tracking.address

    def trials(self) -> list[Trial]:
        own = (trial for sweep, trial in self.runs if sweep == self.identity.id and trial.replay is None)
        return sorted(own, key=lambda trial: trial.number)

    def status(self) -> SweepStatus | None:
        status = status_of(self.tracking, self.name, self.identity.id)
        return status and status.as_heard_now()

    def experiment_name(self) -> str:
        with self.tracking.errors():
            return str(self.tracking.find(self.name).name)

    def experiment_tags(self) -> dict[str, str]:
        return {}

    def files(self, trial: Trial) -> TrialFiles | None:
        return None

    def held_out(self) -> Path | None:
        return None

    def cache(self) -> Path | None:
        return None


def find_source(name: str, spec: Spec | None, store: Store, tracking_uri: str | None) -> SweepSource:
    """Return where to read the sweep: the store if it is there, unless there is an explicit `tracking_uri`."""
    uri = default_uri(tracking_uri, spec.tracking.uri if spec else None)
    info = None if tracking_uri else store.find(name)
    if info:
        tracking = Tracking(store, uri, info.experiment)
        if tracking.address != info.tracking_uri:  # otherwise `uri` is kept, since it may have the credentials
            tracking = Tracking(store, info.tracking_uri, info.experiment)
        return StoreSource(name, tracking, info)
    tracking = Tracking(store, uri, spec.tracking.experiment if spec else None)
    if tracking.address:
        return ServerSource(name, tracking)
    return StoreSource(name, tracking, store.info(name))
