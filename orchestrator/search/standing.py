"""How trials stand before they have ended."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from engine.scores import rung_step
from orchestrator.results.ranking import RankKey, SeedGroup, rank_key
from orchestrator.spec.objectives import Objective
from orchestrator.spec.space import Space
from orchestrator.store.records import Trial


def listed_seeds(space: Space, params: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the seeds that this configuration is to run under. A range of them is only sampled."""
    for dimension in space.active(params):
        if dimension.key == "seed":
            return dimension.choices or ()
    return ()


def best_by(trial: Trial, share: float) -> float | None:
    """Return its lowest cost in this share of its length, or None if it has no evaluation on each side of that step."""
    step = rung_step(share, trial.total_steps)
    if step in trial.rungs:
        return trial.rungs[step]
    steps = sorted(trial.evaluations)
    if not steps or not steps[0] <= step <= steps[-1]:
        return None
    return float(np.interp(step, steps, np.minimum.accumulate([trial.evaluations[known] for known in steps])))


def _at_first_rung(trial: Trial) -> float:
    step = min(trial.rungs)
    return trial.rung_scores.get(step, trial.rungs[step])


def sampler_keys(groups: Sequence[SeedGroup], objectives: Sequence[Objective]) -> list[RankKey | None]:
    """Return each group's rank key, as the sampler should see it.

    A `start_with` configuration completes without being promoted. So it counts as having reached only its first rung,
    until it beats one that earned its place.
    """
    keys = [rank_key(group, objectives) for group in groups]
    is_known = [any(trial.start_with for trial in group) for group in groups]
    earned = [
        key for key, group, known in zip(keys, groups, is_known, strict=True) if key and group[0].rungs and not known
    ]
    for index, group in enumerate(groups):
        own = keys[index]
        at_first_rung = [_at_first_rung(trial) for trial in group if trial.rungs and not trial.failure]
        if not (own and is_known[index] and at_first_rung and earned):
            continue
        if not any(other.reach == own.reach and own.order <= other.order for other in earned):
            keys[index] = RankKey(1, [fmean(at_first_rung)])
    return keys
