"""What the trials show about one setting: which way its scores improve, or that it does not matter."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from orchestrator.metrics.table import METRICS, Metric
from orchestrator.results.importance import importances
from orchestrator.results.ranking import is_no_worse, order_of, point
from orchestrator.results.significance import Standings, trend
from orchestrator.spec.objectives import Objective
from orchestrator.spec.space import distinct
from orchestrator.store.records import Trial

_DIVERGED = ("nonfinite", "divergence", "loss_collapse")
# Where the noise is not known, these shares of a score count as a difference in trained models, and as damage.
_A_DIFFERENCE = 0.01
_DAMAGE = 0.1
_MUCH_IMPORTANCE = 0.25
_LEARNING_RATE_STEP = 10


def _has_diverged(trial: Trial) -> bool:
    return trial.failure is not None and trial.failure.mode in _DIVERGED


def _with_a_result(trials: Sequence[Trial]) -> list[Trial]:
    """Leave out the failures that say nothing about how well a configuration learns."""
    return [trial for trial in trials if trial.state in ("complete", "pruned") or _has_diverged(trial)]


def _siblings(trial: Trial, trials: Sequence[Trial], key: str) -> list[Trial]:
    """Return the trials that have another value of `key`, and are otherwise the same."""
    rest = point(trial.params, without=[key])
    alike = [other for other in trials if key in other.params and point(other.params, without=[key]) == rest]
    return [other for other in alike if other.params[key] != trial.params[key]]


def improves_toward_winner(
    standings: Standings, trials: Sequence[Trial], objectives: Sequence[Objective], key: str
) -> bool:
    """Return whether the scores improve toward the end of a numeric range at which the winner lies.

    Either all trials together show that, or the one that differs from the winner only in this, and by the most.
    """
    value = standings.winner.params[key]
    trials = [trial for trial in _with_a_result(trials) if trial.params.get(key) is not None]
    values = [trial.params[key] for trial in trials]
    orders = [order_of([trial], objectives) for trial in trials]
    places = sorted(orders)
    direction = trend(values, [places.index(order) for order in orders])
    if direction:
        return direction == ("falls" if value == max(values) else "rises")
    siblings = _siblings(standings.winner, trials, key)
    if not siblings:
        return False
    farthest = max(siblings, key=lambda trial: abs(trial.params[key] - value))
    return _trails(farthest, trials, standings, objectives[0].metric)


def _trails(rival: Trial, trials: Sequence[Trial], standings: Standings, metric: Metric) -> bool:
    winner = standings.winner
    if _has_diverged(rival):
        return True
    configuration = point(rival.params, without=["seed"])
    numbers = {trial.number for trial in trials if point(trial.params, without=["seed"]) == configuration}
    for lead in standings.leads:
        if lead.rival in numbers and (lead.sample_margin or lead.seeds > 1):
            return not lead.explained_by
    if rival.state == "complete":
        own, other = (metric.cost(trial.metrics[metric.name]) for trial in (winner, rival))
        return other - own > _A_DIFFERENCE * abs(own)
    for own_costs, other_costs in ((winner.rungs, rival.rungs), (winner.evaluations, rival.evaluations)):
        step = max(own_costs.keys() & other_costs.keys(), default=None)
        if step is not None:
            return other_costs[step] - own_costs[step] > _A_DIFFERENCE * abs(own_costs[step])
    return False


def learning_rate_to_try(trials: Sequence[Trial], metric: Metric, base: float) -> float | None:
    """Return a learning rate for a sweep in which nothing beat `base`, or None if the trials point to none."""
    results: dict[float, list[Trial]] = {}
    for trial in _with_a_result(trials):
        if trial.learning_rate and (metric.name in trial.metrics or trial.failure):
            results.setdefault(float(trial.learning_rate), []).append(trial)
    if not results:
        return None

    def cost(trial: Trial) -> float:
        return math.inf if trial.failure else metric.cost(trial.metrics[metric.name])

    rates = sorted(results)
    bests = [min(results[rate], key=cost) for rate in rates]
    costs = [cost(trial) for trial in bests]
    is_too_high = _is_too_high(rates, costs, metric.cost(base), bests[-1])
    if is_too_high is None:
        return None
    if not is_too_high:
        return rates[-1] * _LEARNING_RATE_STEP
    did_harm = [bool(trial.failure) or metric.beats(base, trial.metrics[metric.name]) for trial in bests]
    harmless = did_harm.index(True) if any(did_harm) else 0
    if harmless > 1:  # lowering it has been tried, and changed nothing
        return math.sqrt(rates[harmless - 1] * rates[harmless])
    return rates[0] / _LEARNING_RATE_STEP


def _is_too_high(rates: Sequence[float], costs: Sequence[float], base_cost: float, highest: Trial) -> bool | None:
    """Return whether the highest learning rate is too high or too low, by the strongest evidence that there is."""
    if highest.failure:
        return True
    direction = trend(rates, costs)
    if direction:
        return direction == "rises"
    damage = _DAMAGE * abs(base_cost)
    if abs(costs[-1] - costs[0]) > damage and math.isfinite(costs[0]):
        return costs[-1] > costs[0]
    if {"eval_loss", "base_eval_loss"} <= highest.metrics.keys():
        return METRICS["eval_loss"].beats(highest.metrics["base_eval_loss"], highest.metrics["eval_loss"])
    if costs[-1] - base_cost > damage:
        return True
    if costs[-1] <= min(*costs, base_cost):
        return False
    return None


def halfway(curve: Mapping[int, float]) -> int:
    """Return the last evaluated step in the first half of a curve."""
    return max((step for step in curve if 2 * step <= max(curve)), default=0)


def curve_ending(
    curve: Mapping[int, float], best_step: int, metric: Metric, margin: Callable[[], float]
) -> Literal["improving", "overfitted"] | None:
    """Return what a training was doing when it ended, if its curve shows that.

    A loss moves smoothly. Any other score jumps with single examples, so it has to move by more than `margin()`.
    """

    def is_better(step: int, other: int) -> bool:
        gap = metric.cost(curve[other]) - metric.cost(curve[step])
        return gap > _A_DIFFERENCE * abs(curve[min(step, other)]) and (metric.is_loss or gap > margin())

    last = max(curve)
    if best_step == last and halfway(curve) and is_better(last, halfway(curve)):
        return "improving"
    if best_step <= last / 2 + 0.5 and is_better(best_step, last):
        return "overfitted"
    return None


def makes_no_difference(
    standings: Standings, trials: Sequence[Trial], objectives: Sequence[Objective], key: str
) -> bool:
    """Return whether every value of `key` was shown to do as well as the winner's, on every objective.

    Only trials that differ in nothing else can show that. Wherever there are such, they have to agree.
    """
    winner = standings.winner
    trials = [trial for trial in trials if trial.finished and key in trial.params]
    as_good = standings.as_good(objectives[0].metric)
    equals = {point(trial.params, ["seed"]) for trial in trials if trial.number in as_good}
    shown = [trial for trial in _siblings(winner, trials, key) if point(trial.params, ["seed"]) in equals]
    values = distinct(trial.params[key] for trial in (winner, *shown))
    if len(values) < 2 or len(values) < len(distinct(trial.params[key] for trial in trials)):
        return False
    if any(trial.failure for trial in trials) and not _fail_under_every_value(trials, key):
        return False
    for trial in trials:
        for other in _siblings(trial, trials, key):
            if bool(trial.failure) != bool(other.failure):
                return False
            if trial.state == other.state == "complete" and not is_no_worse(trial, other, objectives):
                return False
    return all(importances(trials, objective).get(key, 0) < _MUCH_IMPORTANCE for objective in objectives)


def _fail_under_every_value(trials: Sequence[Trial], key: str) -> bool:
    failed = distinct(trial.params[key] for trial in trials if trial.failure)
    return len(failed) == len(distinct(trial.params[key] for trial in trials))
