"""The interface between whatever schedules trials and whatever trains them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from engine.config import TrialConfig
from engine.data.split import SplitRules
from engine.protocol import ContinueDecision, DataFile
from orchestrator.base.reporter import Reporter
from orchestrator.metrics.table import Metric
from orchestrator.report.progress import SweepProgress
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.schema import Spec
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Pool, Worker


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
    """Trains the trials of one open sweep, or one replay."""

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


@dataclass(frozen=True)
class Opening:
    """A sweep that is about to start or resume."""

    spec: Spec
    resumed: SweepInfo | None
    store: Store
    pool: Pool
    tracking: Tracking
    reporter: Reporter
    commits: dict[str, str]
    """See `SweepInfo.data_commits`."""
    metrics: Sequence[Metric]
    """The metrics that are scored on generated answers."""
    hardware: str | None
    samples: bool
    """The winner answers a few held-out prompts even if no objective needs answers."""


@dataclass(frozen=True)
class OpenSweep:
    info: SweepInfo
    runner: TrialRunner
    notices: Sequence[str]
    held_out: DataFile | None = None
    reworded: Sequence[DataFile] = ()
    """The held-out examples in the sweep's other prompts."""
    split: SplitRules | None = None
    score_winner: Callable[[SweepInfo, Sequence[Trial], Store, Pool, Writer], None] | None = None


@dataclass(frozen=True)
class Replaying:
    """Trials that are to run again with these changes: once, or under each of `seeds`."""

    stored: StoredSweep
    originals: Sequence[Trial]
    changes: Mapping[str, Any]
    seeds: Sequence[int]
    worker: Worker
    reporter: Reporter
    hardware: str | None


@dataclass(frozen=True)
class Finalizing:
    """A trial that `final` is to train once more, as the sweep of this name."""

    stored: StoredSweep
    trial: Trial
    name: str
    given: dict[str, Any]
    """What `--set` changes."""
    tracking: dict[str, Any]
    """The settings that put it beside its sweep in MLflow."""
    device: str
    reporter: Reporter


class TrialKind(Protocol):
    """All that differs between our own engine and the user's own program. `kinds.py` chooses one."""

    has_portable_spec: bool
    """A trial's settings name every file that it reads, so an export can hold a spec that trains it again."""

    def plan(self, spec: Spec, store: Store, *, memory: str | None, device: str, show: bool) -> dict[str, Any]:
        """Check a spec, and return what `plan --json` prints."""

    def open(self, opening: Opening) -> OpenSweep:
        """Refuse a spec that cannot run, or whose trials could not be compared with the old ones. Store nothing."""

    def replays(self, replaying: Replaying) -> list[tuple[Trial, TrialRunner]]:
        """Return each replay with what runs it."""

    def final(self, finalizing: Finalizing) -> Spec:
        """Return the spec of that one training, and say what it is."""

    def refuse_doctor(self) -> None:
        """Say what to do instead, if `doctor` cannot try such trials."""

    def training_examples(
        self, stored: StoredSweep, trial: Trial, changes: Mapping[str, Any], reporter: Reporter
    ) -> int:
        """Return how many examples of `data.train` the trial had, for a replay that is to have fewer."""

    def why_not_loadable(self, stored: StoredSweep, trial: Trial) -> str | None:
        """Return why our engine cannot evaluate or check what a complete trial made, if it cannot."""
