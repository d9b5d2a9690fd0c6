"""How a sweep's configurations stand, read from the trials' records in today's space."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

import numpy as np

from engine.scores import rung_step
from orchestrator.metrics.table import METRICS
from orchestrator.results.ranking import RankKey, SeedGroup, point, rank_key, seed_groups
from orchestrator.spec.objectives import Objective, monitor_metric
from orchestrator.spec.schema import Spec
from orchestrator.spec.space import Space
from orchestrator.store.records import Trial

Params = dict[str, Any]

# Two runs whose scores differ by less than this share are taken to be equally good.
_LEAST_NOISE = 0.005
# At a rung the learning rate has not yet decayed, so runs differ more by luck.
_LEAST_NOISE_AT_RUNGS = 0.015


def listed_seeds(space: Space, params: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the seeds that this configuration is to run under. A range of them is only sampled."""
    for dimension in space.active(params):
        if dimension.key == "seed":
            return dimension.choices or ()
    return ()


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    """Return the keys in which two points differ, apart from the seed."""
    return {key for key in {*one, *other} if one.get(key) != other.get(key)} - {"seed"}


def noise_of(costs: Sequence[float], least_share: float = _LEAST_NOISE) -> float:
    """Return the least lead that counts over a configuration whose seeds have these costs."""
    least = least_share * abs(fmean(costs))
    if len(costs) < 2:
        return least
    return max(least, stdev(costs) / math.sqrt(len(costs)))


def best_by(trial: Trial, share: float, is_scored: bool = False) -> float | None:
    """Return its lowest cost in this share of its length, or None if it was not measured on each side of that step."""
    step = rung_step(share, trial.total_steps)
    measured = trial.scores | trial.rung_scores if is_scored else trial.evaluations | trial.rungs
    steps = sorted(known for known in measured if known > 0)
    if not steps or not steps[0] <= step <= steps[-1]:
        return None
    lowest = np.minimum.accumulate([measured[known] for known in steps])
    # A learning curve is nearly straight against the logarithm of the step.
    return float(np.interp(math.log(step), np.log(steps), lowest))


@dataclass(frozen=True, eq=False)
class Configuration:
    """One point of the space, with its trial under each seed."""

    trials: SeedGroup
    params: Params
    lacks_seeds: bool
    luck: float
    """How far luck alone may set it back at a rung, in the curve that each evaluation measures."""

    @cached_property
    def is_moving(self) -> bool:
        """Some of its trials are training, or are still to start."""
        if self.lacks_seeds and not any(trial.state in ("failed", "pruned") for trial in self.trials):
            return True
        return any(not trial.finished and not trial.at_rung for trial in self.trials)

    @cached_property
    def is_complete(self) -> bool:
        return not self.is_moving and any(trial.state == "complete" for trial in self.trials)

    @cached_property
    def has_failed(self) -> bool:
        return not self.is_moving and all(trial.failure for trial in self.trials)

    @cached_property
    def is_whole(self) -> bool:
        """It is a whole run: one that has gone to its end, is on its way there, or has failed on the way."""
        is_promoted = self.is_moving and any(trial.promoted_at for trial in self.trials)
        never_pauses = any(trial.runs_whole or trial.start_with for trial in self.trials)
        return never_pauses or is_promoted or self.is_complete or self.has_failed

    @property
    def is_sound(self) -> bool:
        """It is a whole run that has completed, or may yet."""
        return self.is_complete or (self.is_whole and self.is_moving)

    @property
    def paused(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.at_rung]

    @property
    def numbers(self) -> set[int]:
        return {trial.number for trial in self.trials}

    def key(self, objective: Objective) -> RankKey:
        return rank_key(self.trials, [objective]) or RankKey(0)

    def costs(self, objective: Objective) -> list[float]:
        """Return the cost of each seed that is complete."""
        complete = (trial for trial in self.trials if trial.state == "complete")
        return [objective.metric.cost(trial.metrics[objective.name]) for trial in complete]

    def costs_by(self, share: float, is_scored: bool) -> dict[int, float]:
        """Return the cost of each seed that has come this far."""
        found = {trial.seed: best_by(trial, share, is_scored) for trial in self.trials}
        return {seed: cost for seed, cost in found.items() if cost is not None}


def best_of(configurations: Sequence[Configuration], objective: Objective) -> Configuration | None:
    """Return the best that is complete. Of equals, that is the first."""
    complete = (one for one in configurations if one.is_complete)
    return min(complete, key=lambda one: one.key(objective).order, default=None)


def _rung_of(run: Configuration) -> tuple[float, bool] | None:
    """Return the share of its length at the last rung that it came to, and whether the objective was measured there."""
    trial = max(run.trials, key=lambda trial: (trial.at_rung, len(trial.rungs)))
    if not trial.rungs or not trial.total_steps:
        return None
    step = max(trial.rungs)
    return step / trial.total_steps, step in trial.rung_scores


def lead(run: Configuration, reference: Configuration) -> float:
    """Return the run's lead at its last rung, in units of the noise.

    It is infinite if the reference has ended without being measured that early, so that a later rung decides.
    """
    rung = _rung_of(run)
    if not rung:
        return -math.inf
    share, is_scored = rung
    own = run.costs_by(share, is_scored)
    theirs = reference.costs_by(share, is_scored)
    if not own:
        return -math.inf
    if not theirs:
        return math.inf
    shared = own.keys() & theirs.keys()
    gap = fmean(theirs[seed] for seed in shared or theirs) - fmean(own[seed] for seed in shared or own)
    if is_scored and not gap:  # a score is often flat this early, and then the loss decides
        own = run.costs_by(share, is_scored=False)
        theirs = reference.costs_by(share, is_scored=False) or own
        gap = fmean(theirs.values()) - fmean(own.values())
    noise = max(noise_of(list(theirs.values()), _LEAST_NOISE_AT_RUNGS), 0 if is_scored else reference.luck)
    if not noise:
        return math.copysign(math.inf, gap) if gap else 0
    return gap / noise


class Standings:
    """Reads trials in today's space, so that old ones still count after the space has changed."""

    def __init__(self, spec: Spec) -> None:
        self._space = spec.space
        objectives = spec.search.objectives
        monitor = METRICS[monitor_metric(objectives, spec.losses)] if spec.known_loss else objectives[0].metric
        self._luck = monitor.luck
        self._values: dict[int, Params] = {}
        self._params: dict[int, Params] = {}
        self._is_in_space: dict[int, bool] = {}

    def values(self, trial: Trial) -> Params:
        """Return its params, and what it was fixed at for keys that have been swept since."""
        if trial.number not in self._values:
            self._values[trial.number] = trial.config.flat() | trial.params
        return self._values[trial.number]

    def params(self, trial: Trial) -> Params:
        """Return the point that would give this trial today, or its own params if none would."""
        if trial.number not in self._params:
            space = self._space
            values = self.values(trial)
            params = {dimension.key: values.get(dimension.key) for dimension in space.active(values)}
            is_pinned_otherwise = any(
                key not in space.keys and values.get(key) != space.settings.get(key) for key in trial.params
            )
            is_inside = all(one.key == "seed" or one.contains(params[one.key]) for one in space.active(values))
            self._params[trial.number] = trial.params if is_pinned_otherwise else params
            self._is_in_space[trial.number] = is_inside and not is_pinned_otherwise
        return self._params[trial.number]

    def seen(self, trials: Sequence[Trial]) -> set[str]:
        return {point(self.params(trial)) for trial in trials}

    def configurations(self, trials: Sequence[Trial]) -> list[Configuration]:
        """Return those that lie in today's space, in the order in which they began."""
        found = []
        for group in seed_groups(trials):
            params = self.params(group[0])
            if self._is_in_space[group[0].number]:
                lacking = set(listed_seeds(self._space, params)) - {trial.seed for trial in group}
                # Only the latest can get more seeds, unless they were added to the space since it ran.
                lacks_seeds = bool(lacking) and group[-1] is trials[-1]
                found.append(Configuration(group, params, lacks_seeds=lacks_seeds, luck=self._luck))
        return found
