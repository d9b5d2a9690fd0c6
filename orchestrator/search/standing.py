"""How trials compare before they have ended."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from engine.scores import rung_step, tie_break
from orchestrator.spec.schema import Objective
from orchestrator.spec.space import Space
from orchestrator.store.records import Setting, Trial, costs

FAILED, COMPLETE = -1, 100


def listed_seeds(space: Space, params: Mapping[str, Any]) -> tuple[int, ...]:
    """The seeds that this setting is to run under. A range of them is only sampled."""
    return next((dimension.choices or () for dimension in space.active(params) if dimension.key == "seed"), ())


def best_by(trial: Trial, share: float) -> float | None:
    """Its lowest cost in this share of its length. None if it has not got there, or was first evaluated later."""
    step = rung_step(share, trial.total_steps)
    if step in trial.rungs:
        return trial.rungs[step]
    steps = sorted(trial.evaluations)
    if not steps or not steps[0] <= step <= steps[-1]:
        return None
    return float(np.interp(step, steps, np.minimum.accumulate([trial.evaluations[known] for known in steps])))


class Merit(NamedTuple):
    reach: int
    """FAILED, COMPLETE, or how many rungs it came to."""
    costs: list[float]

    @property
    def order(self) -> tuple[int, list[float]]:
        """Best first. Costs compare only among trials that got equally far."""
        return -self.reach, self.costs


def _merit(trial: Trial, objectives: Sequence[Objective]) -> Merit | None:
    if trial.state == "complete":
        # Many trials can win the same number of pairs.
        named = zip(costs(trial, objectives), objectives, strict=True)
        return Merit(COMPLETE, [v + tie_break(trial.metrics) * (o.name == "preference_accuracy") for v, o in named])
    if trial.state == "failed":
        return Merit(FAILED, [math.inf])
    if trial.rungs:
        return Merit(len(trial.rungs), [min(trial.rungs.values())])
    return Merit(0, [min(trial.evaluations.values())]) if trial.state == "pruned" else None


def merit(setting: Setting, objectives: Sequence[Objective]) -> Merit | None:
    """The mean over the seeds that got furthest. None while there is no result."""
    if not (found := [one for trial in setting if (one := _merit(trial, objectives))]):
        return None
    reach = max(one.reach for one in found)
    furthest = (one.costs for one in found if one.reach == reach)
    return Merit(reach, [fmean(column) for column in zip(*furthest, strict=True)])


def merits(settings: Sequence[Setting], objectives: Sequence[Objective]) -> list[Merit | None]:
    """A `start_with` setting completes unjudged, so until it beats one that earned that, its first rung counts."""
    found = [merit(setting, objectives) for setting in settings]
    known = [any(trial.start_with for trial in setting) for setting in settings]
    judged = [
        own for own, setting, free in zip(found, settings, known, strict=True) if own and not free and setting[0].rungs
    ]
    for index, (own, setting) in enumerate(zip(found, settings, strict=True)):
        first = [trial.rungs[min(trial.rungs)] for trial in setting if trial.rungs and not trial.failure]
        beats = own and any(other.reach == own.reach and own.costs <= other.costs for other in judged)
        if known[index] and first and judged and not beats:
            found[index] = Merit(1, [fmean(first)])
    return found
