"""Where `search.pruner: auto` judges a short run. A rung is a share of a trial's length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from engine.scores import MonitorMetric, rung_step
from orchestrator.spec.hyperparameters import hyperparameter_of
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial


@dataclass(frozen=True)
class Rung:
    share: float
    is_scored: bool = False
    """The objective judges the trials here, and is not the curve that each evaluation measures."""


# As in Optuna's `SuccessiveHalvingPruner`, with its default reduction factor of 4.
_RUNGS = (Rung(1 / 16), Rung(1 / 4))
# Early scores are flat, and generating them for every trial would cost more than the training. So the loss judges
# first. The second rung is where a trial generates answers anyway.
_GENERATED_RUNGS = (Rung(1 / 16), Rung(1 / 2, is_scored=True))
# A trial is judged once this share of its length has passed since its warm-up ended.
_SETTLING = 0.05
_USUAL_WHOLE_RUNS = 4


def _as_share(warmup: float, steps: int) -> float:
    """Return the warm-up as a share of the trial. One that is given in steps is 0 until the length is known."""
    if warmup < 1:
        return warmup
    return warmup / steps if steps else 0


def warmup_share(trial: Trial) -> float:
    """Return the share of its length over which the trial's learning rate rises, as far as that is known."""
    stated = (trial.value_of("warmup_ratio"), trial.value_of("warmup_steps"))
    return max(_as_share(warmup or 0, trial.total_steps) for warmup in stated)


def is_warming_up(trial: Trial, step: int) -> bool:
    return step <= round(warmup_share(trial) * trial.total_steps, 9)


class Rungs:
    def __init__(self, spec: Spec) -> None:
        first, *others = spec.search.objectives
        self._rungs: Sequence[Rung] = _RUNGS
        if spec.search.pruner != "auto" or others or spec.trial_count == 1:
            self._rungs = ()
        elif spec.known_loss and first.metric.is_generated:
            self._rungs = _GENERATED_RUNGS
        elif spec.known_loss and first.name not in get_args(MonitorMetric):
            # The loss says nothing about memory, speed or forgetting.
            self._rungs = [replace(rung, is_scored=True) for rung in _RUNGS]
        self._seeds = spec.seed_count
        self._stated_warmups = [
            value
            for key in filter(spec.has_effect, spec.space.settings)
            if hyperparameter_of(key) in ("warmup_ratio", "warmup_steps")
            for value in spec.space.extremes(key)
            if type(value) in (int, float)
        ]

    def __bool__(self) -> bool:
        return bool(self._rungs)

    def of(self, trials: Sequence[Trial]) -> list[Rung]:
        """Return the rungs, moved past the longest warm-up that the spec states or a trial has shown."""
        shortest = min((trial.total_steps for trial in trials if trial.state == "complete"), default=0)
        stated = (_as_share(warmup, shortest) for warmup in self._stated_warmups)
        # The length of a failed or stopped program may be only how far it came.
        shown = (warmup_share(trial) for trial in trials if not trial.finished or trial.state == "complete")
        settled = max([0, *stated, *shown]) + _SETTLING
        # Of two rungs that a long warm-up pushes together, the later stays.
        moved = {max(rung.share, settled): rung for rung in self._rungs}
        return [replace(rung, share=share) for share, rung in moved.items() if share < 1]

    def ahead(self, trial: Trial, trials: Sequence[Trial]) -> list[float]:
        """Return the rungs at which the trial has yet to be evaluated. Whole runs are too, for comparison."""
        passed = trial.promoted_at
        return [
            rung.share for rung in self.of(trials) if not passed or rung_step(rung.share, trial.total_steps) > passed
        ]

    def work(self, trials: int) -> float:
        """Return about how many whole trainings this many trials take."""
        if not self._rungs:
            return trials
        whole = min(trials, max(_USUAL_WHOLE_RUNS * self._seeds, trials // 4))
        return whole + (trials - whole) * min((rung.share for rung in self.of([])), default=1)
