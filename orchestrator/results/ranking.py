"""How trials rank. `RankKey` is the one sort key, for the sampler, the tables and the winner alike."""

import json
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from engine.scores import tie_break
from orchestrator.metrics.table import Metric
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial
from orchestrator.store.states import State

SeedGroup = list[Trial]
"""Trials that differ in nothing but their seed, and so are one configuration."""

FAILED = -1
COMPLETE = 100
_UNRANKED_STATES = ("running", "interrupted", "paused", "pruned", "failed")
_NEGLIGIBLE = 0.01
# Equal trials differ this much in what they measure: as a share, and at the least.
_NOISE = {"peak_memory_gib": (0.05, 0.1), "tokens_per_second": (0.15, 0.0)}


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
        """The sort key, which puts the best first."""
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
    """Return the first trial under each of these seeds. A group with none of them, as from a range, gives its own."""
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


def in_rank_order(trials: Sequence[Trial], objectives: Sequence[Objective], winner: Trial | None = None) -> list[Trial]:
    """Return the complete trials, best first, then the others by their state, how far they came, and their score.

    The `winner` comes before all, since new seeds may have made it another than the best of the search.
    """
    others = [trial for trial in trials if trial.state != "complete"]

    def place(trial: Trial) -> tuple[Any, ...]:
        if trial.state not in ("paused", "pruned"):
            return (_UNRANKED_STATES.index(trial.state),)
        return _UNRANKED_STATES.index(trial.state), -round(trial.share_done, 2), order_of([trial], objectives)

    others.sort(key=place)
    ordered = ranked(trials, objectives) + others
    if winner:
        ordered.sort(key=lambda trial: trial.number != winner.number)
    return ordered


def leaders(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """Return one trial of each configuration: the complete ones, then the pruned ones that came furthest."""
    ordered = [*ranked(trials, objectives), *_best_first(trials, objectives, "pruned")]
    return [group[0] for group in seed_groups(ordered)]


def noise(metric: Metric, value: float) -> float:
    """Return how far a measurement of memory or speed may be off. Scores are exact."""
    share, least = _NOISE[metric.name] if metric.is_resource else (0.0, 0.0)
    return max(share * abs(value), least)


def negligible(metric: Metric, trial: Trial) -> float:
    """Return a gap from this trial's score that nobody would mind: 1% of it, and under a tenth of what it gained."""
    score = trial.metrics[metric.name]
    if metric.is_resource:
        return noise(metric, score)
    base = metric.baseline(trial.metrics)
    if base is None or metric.source == "retain":
        return _NEGLIGIBLE * abs(score)
    return min(_NEGLIGIBLE * abs(score), abs(score - base) / 10)


def is_no_worse(trial: Trial, other: Trial, objectives: Sequence[Objective]) -> bool:
    """Return whether a trial is at most negligibly behind the other, on every objective that the other has."""
    return all(
        own - theirs <= negligible(objective.metric, other)
        for objective, own, theirs in zip(objectives, costs(trial, objectives), costs(other, objectives), strict=True)
        if objective.name in other.metrics
    )


def pareto_front(
    trials: Sequence[Trial], objectives: Sequence[Objective], *, beyond_noise: bool = False
) -> list[Trial]:
    """Return the trials that no other beats on every objective.

    With `seed` in the space, a configuration counts with its mean, and its best trial stands for it. With
    `beyond_noise`, a lead in memory or speed that may be noise keeps no trial on the front.
    """
    seeds = compared_seeds(trials)
    if _sweeps_seeds(trials):
        groups = [group for group in ranked_seed_groups(trials, objectives) if not lacks_seeds(group, seeds)]
    else:
        groups = [[trial] for trial in ranked(trials, objectives)]
    means = [np.mean([costs(trial, objectives) for trial in under_seeds(group, seeds)], axis=0) for group in groups]
    front = [(group[0], own) for group, own in zip(groups, means, strict=True) if not _is_dominated(own, means, 0.0)]
    if not beyond_noise:
        return [trial for trial, _ in front]
    kept = []
    for trial, own in front:
        slack = np.array([noise(one.metric, trial.metrics.get(one.name, 0.0)) for one in objectives])
        if not _is_dominated(own, [other for _, other in front], slack):
            kept.append(trial)
    return kept


def _is_dominated(own: np.ndarray, others: Sequence[np.ndarray], slack: np.ndarray | float) -> bool:
    return any((other <= own + slack).all() and (other < own - slack).any() for other in others)
