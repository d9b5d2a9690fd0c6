"""The interface between whatever schedules trials and whatever trains them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from engine.config import TrialConfig
from engine.protocol import ContinueDecision
from orchestrator.report.progress import SweepProgress
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.workers.interface import Worker


class Supervisor:
    """Decides whether a trial goes on. This default never stops one, as in a replay. `TrialScheduler` may."""

    def __init__(self, progress: SweepProgress, trials: Sequence[Trial], planned: int) -> None:
        self.progress = progress
        self.trials = trials
        self.planned = planned

    def save(self, trial: Trial) -> None:
        """Store the record as it is now, so that it survives a crash."""

    def rungs_ahead(self, trial: Trial) -> list[float]:
        """Return the shares of its length at which the trial has to be evaluated, and may be paused."""
        return []

    def scored_rungs(self) -> list[float]:
        """Return the rungs at which the objective has to be measured, although not every evaluation does that."""
        return []

    def is_to_be_pruned(self, trial: Trial) -> bool:
        """Return whether a user has asked for the trial to end now."""
        return False

    def decide(self, trial: Trial) -> ContinueDecision:
        """Say whether the trial goes on. It is asked at each evaluation but the last."""
        return ContinueDecision(go_on=True)


class TrialRunner(Protocol):
    """One way of training trials. `EngineRunner` trains them with our own engine."""

    def configure(self, params: Mapping[str, Any]) -> TrialConfig:
        """Return all of the settings of a point in the space."""

    def current_config(self, trial: Trial) -> TrialConfig | None:
        """Return a stored trial's settings with today's paths and limits, or None if it can no longer run."""

    def usual_learning_rate(self, params: dict[str, Any]) -> float | None:
        """Return the learning rate that usually suits this point, if any is known."""

    def new_trial(self, number: int, params: dict[str, Any], config: TrialConfig) -> Trial:
        """Return the record of a trial that has yet to run."""

    def run(self, trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor) -> None:
        """Take the trial to its end or its next rung, and leave its state and results in its record."""
