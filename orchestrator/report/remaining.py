"""Estimating what is left of a sweep. Work is counted in whole trainings."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median

from orchestrator.store.records import Trial

# A pace is believed once this much of a training, or this many seconds of one, have been timed.
_LEAST_TIMED = 0.05
_LEAST_SECONDS = 20
# A paused trial that may yet be promoted counts for this much of what it has left.
_CHANCE_OF_PROMOTION = 0.5
# Scoring the winner and the baselines takes about as long as this many of a trial's last evaluation.
_FINAL_EVALUATIONS = 2
_LEAST_FINAL_WORK = 0.02


@dataclass(frozen=True)
class Outlook:
    """What is expected beyond the trials that there are. The default is that all run whole, and nothing follows."""

    new_trials: int = 0
    new_work: float = 0.0
    """What those trials should take together."""
    first_rung: float = 1.0
    """The share of its length at which a short run pauses."""
    contenders: Collection[int] = ()
    """The paused trials that may yet be promoted."""
    deadline: float = math.inf
    """When `search.time` is used up, by `time.monotonic`."""
    reruns: int = 0
    """Whole trainings after the search, for `search.confirm`."""
    scores_winner: bool = False

    def goal(self, trial: Trial) -> float:
        """Return the share of its length that a trial is expected to reach."""
        if trial.runs_whole or trial.start_with or trial.promoted_at or trial.replay is not None:
            return 1
        return self.first_rung


def share_of(trial: Trial) -> float:
    """Return how much of a whole training this trial has done. A program's length may be unknown until it ends."""
    if trial.state == "complete":
        return 1
    return min(trial.share_done, 1) if trial.total_steps else 0


class Pace:
    """How long training takes here, apart from how long a trial takes to start."""

    def __init__(self) -> None:
        self._start_ups: list[float] = []
        self._endings: list[float] = []
        self._seconds = 0.0
        self._work = 0.0
        self._marks: dict[int, tuple[float, float | None]] = {}
        """When each trial was last timed, and its share then. By identity, since replays share a number."""

    def taken(self, trial: Trial) -> None:
        self._marks[id(trial)] = (time.monotonic(), None)

    def stepped(self, trial: Trial) -> None:
        if trial.total_steps and id(trial) in self._marks:
            since, before = self._marks[id(trial)]
            now = time.monotonic()
            if before is None:
                self._start_ups.append(now - since)
            else:
                self._add(now - since, share_of(trial) - before)
            self._marks[id(trial)] = (now, share_of(trial))

    def ended(self, trial: Trial) -> None:
        if id(trial) not in self._marks:
            return
        since, before = self._marks.pop(id(trial))
        seconds = time.monotonic() - since
        if trial.state == "complete":
            self._add(seconds, 1 - (before or 0))
            if before is not None:
                self._endings.append(seconds)

    def _add(self, seconds: float, work: float) -> None:
        if work >= 0:  # an attempt may have gone back to a checkpoint
            self._seconds += seconds
            self._work += work

    def is_loading(self, trial: Trial) -> bool:
        return self._marks.get(id(trial), (0, None))[1] is None

    @property
    def training_seconds(self) -> float | None:
        """The time of one whole training, once that is known."""
        if self._work and self._seconds and (self._work >= _LEAST_TIMED or self._seconds >= _LEAST_SECONDS):
            return self._seconds / self._work
        return None

    @property
    def start_up(self) -> float:
        """As a share of a whole training. The first one, which may download the model, counts only while alone."""
        return self._as_work(self._start_ups[1:] or self._start_ups)

    @property
    def final_scoring(self) -> float:
        return max(_FINAL_EVALUATIONS * self._as_work(self._endings), _LEAST_FINAL_WORK)

    def _as_work(self, seconds: Sequence[float]) -> float:
        whole = self.training_seconds
        return median(seconds) / whole if seconds and whole else 0


def estimate(trials: Sequence[Trial], outlook: Outlook, pace: Pace, workers: int) -> tuple[float, float | None]:
    """Return the share of the work that is done, and the seconds that the rest should take."""
    start_up = pace.start_up
    done = 0.0
    owed = []
    for trial in trials:
        share = share_of(trial)
        done += share + (start_up if share else 0)
        if trial.finished:
            continue
        if not trial.at_rung:
            owed.append(max(outlook.goal(trial) - share, 0) + (start_up if pace.is_loading(trial) else 0))
        elif trial.number in outlook.contenders:
            owed.append(_CHANCE_OF_PROMOTION * (1 - share + start_up))

    whole = pace.training_seconds
    new = outlook.new_work + outlook.new_trials * start_up
    if whole:
        room = workers * (outlook.deadline - time.monotonic()) / whole - sum(owed)
        new = max(0, min(new, room))
    trainings = sum(owed) + new + outlook.reruns * (1 + start_up)
    scoring = pace.final_scoring if outlook.scores_winner else 0
    total = done + trainings + scoring
    share = done / total if total else 0
    if not whole:
        return share, None
    # One trial cannot be shared between workers.
    return share, whole * (max([trainings / workers, *owed]) + scoring)
