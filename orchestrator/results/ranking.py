"""How trials rank. `RankKey` is the one sort key, for the sampler, the tables and the winner alike."""

import json
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from engine.scores import tie_break
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial
from orchestrator.store.states import State

SeedGroup = list[Trial]
"""Trials that differ in nothing but their seed, and so are one configuration."""

FAILED = -1
COMPLETE = 100
_UNRANKED_STATES = ("running", "interrupted", "paused", "pruned", "failed")


class RankKey(NamedTuple):
    reach: int
    """FAILED, COMPLETE, or how many rungs it came to. Costs compare only among trials that got equally far."""
    costs: Sequence[float] = ()
    """Lower is better. A complete trial has one for each objective."""
    margin_cost: float = 0.0
    """Breaks a tie in preferences, where many trials can win the same number of pairs."""
    loss: float = 0.0
    """Breaks any other tie."""

    @property
    def order(self) -> tuple[float, ...]:
        """Sorts the best first."""
        return -self.reach, *self.costs, self.margin_cost, self.loss


def costs(trial: Trial, objectives: Sequence[Objective]) -> list[float]:
    """Return the objectives' values, signed so that lower is better. An unscored trial's are infinite."""
    return [
        objective.metric.cost(trial.metrics[objective.name]) if objective.name in trial.metrics else math.inf
        for objective in objectives
    ]


def _key_of(trial: Trial, objectives: Sequence[Objective]) -> RankKey | None:
    loss = trial.metrics.get("eval_loss", math.inf)
    if trial.state == "complete":
        by_margin = any(objective.metric.source == "preferences" for objective in objectives)
        return RankKey(COMPLETE, costs(trial, objectives), tie_break(trial.metrics) if by_margin else 0.0, loss)
    if trial.state == "failed":
        return RankKey(FAILED, [math.inf])
    if trial.rung_scores:
        return RankKey(len(trial.rungs), [min(trial.rung_scores.values())], loss=min(trial.rungs.values()))
    if trial.rungs:
        return RankKey(len(trial.rungs), [min(trial.rungs.values())])
    if trial.state == "pruned":
        return RankKey(0, [min(trial.evaluations.values(), default=loss)])
    return None


def rank_key(group: SeedGroup, objectives: Sequence[Objective]) -> RankKey | None:
    """Return the mean key of the seeds that got furthest, or None while none of them has a result."""
    keys = [key for key in (_key_of(trial, objectives) for trial in group) if key]
    if not keys:
        return None
    reach = max(key.reach for key in keys)
    furthest = [key for key in keys if key.reach == reach]
    return RankKey(
        reach=reach,
        costs=[fmean(column) for column in zip(*(key.costs for key in furthest), strict=True)],
        margin_cost=fmean(key.margin_cost for key in furthest),
        loss=fmean(key.loss for key in furthest),
    )


def order_of(group: SeedGroup, objectives: Sequence[Objective]) -> tuple[float, ...]:
    """Return the group's place in a sort. One with no result comes last."""
    key = rank_key(group, objectives)
    return key.order if key else (math.inf,)


def point(params: Mapping[str, Any], without: Sequence[str] = ()) -> str:
    """Return text that is equal for equal params."""
    return json.dumps({key: value for key, value in params.items() if key not in without}, sort_keys=True)


def seed_groups(trials: Sequence[Trial]) -> list[SeedGroup]:
    """Group the trials by configuration, in the order in which each first appears."""
    groups: dict[str, SeedGroup] = {}
    for trial in trials:
        groups.setdefault(point(trial.params, ["seed"]), []).append(trial)
    return list(groups.values())


def compared_seeds(trials: Sequence[Trial]) -> set[int]:
    """Return the seeds that configurations are compared under: the set of several that covers most complete trials."""
    groups = seed_groups([trial for trial in trials if trial.state == "complete"])
    completed = [{trial.seed for trial in group} for group in groups]

    def coverage(seeds: set[int]) -> tuple[int, int]:
        return len(seeds) * sum(seeds <= other for other in completed), len(seeds)

    return max((seeds for seeds in completed if len(seeds) > 1), key=coverage, default=set())


def under_seeds(group: SeedGroup, seeds: set[int]) -> list[Trial]:
    """Return the first trial under each of these seeds. Seeds that are drawn from a range are shared by no other."""
    by_seed = {trial.seed: trial for trial in reversed(group)}
    return [trial for seed, trial in by_seed.items() if seed in seeds] or list(by_seed.values())


def lacks_seeds(group: SeedGroup, seeds: set[int]) -> bool:
    own = {trial.seed for trial in group}
    is_from_a_range = len(own) == 1 and "seed" in group[0].params and own.isdisjoint(seeds)
    return not (seeds <= own or is_from_a_range)


def _best_first(trials: Sequence[Trial], objectives: Sequence[Objective], state: State) -> list[Trial]:
    chosen = (trial for trial in trials if trial.state == state)
    return sorted(chosen, key=lambda trial: (order_of([trial], objectives), trial.number))


def ranked_seed_groups(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[SeedGroup]:
    """Return the complete trials by configuration, in the order of their mean over the same seeds.

    One that has only some of those seeds comes after all that have them. Within each, the best trial is first.
    """
    seeds = compared_seeds(trials)
    groups = seed_groups(_best_first(trials, objectives, "complete"))
    return sorted(
        groups, key=lambda group: (lacks_seeds(group, seeds), order_of(under_seeds(group, seeds), objectives))
    )


def _sweeps_seeds(trials: Sequence[Trial]) -> bool:
    return any("seed" in trial.params for trial in trials)


def ranked(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """Return the complete trials, best first. With `seed` in the space, the best mean leads, not the luckiest seed."""
    if _sweeps_seeds(trials):
        return [trial for group in ranked_seed_groups(trials, objectives) for trial in group]
    return _best_first(trials, objectives, "complete")


def in_rank_order(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """Return the complete trials, best first, then the others by their state, how far they came, and their score."""
    others = [trial for trial in trials if trial.state != "complete"]

    def place(trial: Trial) -> tuple[Any, ...]:
        if trial.state not in ("paused", "pruned"):
            return (_UNRANKED_STATES.index(trial.state),)
        return _UNRANKED_STATES.index(trial.state), -round(trial.share_done, 2), order_of([trial], objectives)

    others.sort(key=place)
    return ranked(trials, objectives) + others


def leaders(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """Return one trial of each configuration: the complete ones, then the pruned ones that came furthest."""
    ordered = [*ranked(trials, objectives), *_best_first(trials, objectives, "pruned")]
    return [group[0] for group in seed_groups(ordered)]


def pareto_front(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """Return the trials that no other beats on every objective.

    With `seed` in the space, a configuration counts with its mean, and its best trial stands for it.
    """
    seeds = compared_seeds(trials)
    if _sweeps_seeds(trials):
        groups = [group for group in ranked_seed_groups(trials, objectives) if not lacks_seeds(group, seeds)]
    else:
        groups = [[trial] for trial in ranked(trials, objectives)]
    means = [np.mean([costs(trial, objectives) for trial in under_seeds(group, seeds)], axis=0) for group in groups]

    def is_dominated(own: np.ndarray) -> bool:
        return any((other <= own).all() and (other < own).any() for other in means)

    return [group[0] for group, own in zip(groups, means, strict=True) if not is_dominated(own)]
