"""Which settings decide whether a trial ends among the best."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, IntDistribution

from engine.failures.modes import OUT_OF_MEMORY
from orchestrator.results.ranking import costs, noise
from orchestrator.results.significance import any_setting_matters
from orchestrator.spec.objectives import Objective
from orchestrator.spec.space import distinct
from orchestrator.store.records import Trial

FEWEST_TRIALS = 10
FEWEST_COMPLETE = 3
_TOP_SHARE = 0.25
_MOST_BINS = 6

optuna.logging.set_verbosity(optuna.logging.ERROR)


def is_numeric(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def levels(values: Mapping[int, Any]) -> dict[int, int]:
    """Return each trial's choice by its index, or its bin in a range. Bins hold equal numbers of trials.

    This puts all settings on one footing. Left to itself, PED-ANOVA fits narrow peaks to a range and smooths a
    choice, so with a few dozen trials it often puts first a range that does not matter.
    """
    if not is_numeric(list(values.values())):
        choices = distinct(values.values())
        return {number: choices.index(value) for number, value in values.items()}
    ordered = sorted(set(values.values()))
    if len(ordered) <= _MOST_BINS:
        return {number: ordered.index(value) for number, value in values.items()}
    ordered = sorted(values.values())
    bins = min(_MOST_BINS, max(3, len(values) // 15))
    return {number: bisect_left(ordered, value) * bins // len(ordered) for number, value in values.items()}


def importances(trials: Sequence[Trial], objective: Objective) -> dict[str, float]:
    """Return shares that sum to 1, largest first, or none if no setting is shown to matter by more than luck."""
    finished = [trial for trial in trials if trial.finished]
    if objective.metric.is_resource:  # what else ends a trial says nothing about its memory or speed
        finished = [t for t in finished if t.state == "complete" or (t.failure and t.failure.mode in OUT_OF_MEMORY)]
    # Leaving out the pruned and the failed would hide the very settings that ended them.
    scores = [costs(trial, [objective])[0] if trial.state == "complete" else math.inf for trial in finished]
    scored = sorted(filter(math.isfinite, scores))
    if len(finished) < FEWEST_TRIALS or len(scored) < FEWEST_COMPLETE:
        return {}
    if len(scored) == len(scores) and scored[-1] - scored[0] <= noise(objective.metric, scored[0]):
        return {}
    top = min(len(scored), math.ceil(_TOP_SHARE * len(finished)))
    keys = distinct(key for trial in finished for key in trial.params)
    binned = {key: levels({t.number: t.params[key] for t in finished if key in t.params}) for key in keys}
    known: dict[str, BaseDistribution] = {key: IntDistribution(0, max(binned[key].values())) for key in keys}
    if scored[top - 1] == max(scores) or all(distribution.single() for distribution in known.values()):
        return {}
    ordered = sorted(scores)
    ranks = [(bisect_left(ordered, score) + bisect_right(ordered, score)) / 2 for score in scores]
    if not any_setting_matters([[binned[key].get(trial.number, -1) for trial in finished] for key in keys], ranks):
        return {}
    study = optuna.create_study()
    for trial, score in zip(finished, scores, strict=True):
        params = {key: binned[key][trial.number] for key in trial.params}
        distributions = {key: known[key] for key in params}
        rank = bisect_left(scored, score)  # Optuna would drop an infinite score
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=rank))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=(top - 0.5) / len(finished))
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
