"""Bootstrap intervals. A statistic is a function of how many times each row was drawn."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine.training.rewards import summarise
from orchestrator.search import labels, objectives
from orchestrator.search.objectives import Metric
from orchestrator.store.judgements import Interval

Weights = NDArray[np.intp]
Statistic = Callable[[Weights], float]

RESAMPLES = 1000
FEWEST_RESAMPLES = 100
# A user's metric may well call a paid service.
_SECONDS_FOR_A_METRIC = 60


def ratio(above: ArrayLike, below: ArrayLike) -> Statistic:
    tops, bottoms = np.asarray(above, float), np.asarray(below, float)
    return lambda weights: float(weights @ tops) / (float(weights @ bottoms) or math.nan)


def preference(rewards: Sequence[tuple[float | None, float | None]]) -> Statistic:
    """From each row's reward for its good and its bad answer."""
    table = np.array(rewards, float)

    def statistic(weights: Weights) -> float:
        drawn = np.repeat(table, weights, axis=0)
        return summarise(drawn, ~np.isnan(drawn)).get("preference_accuracy", math.nan)

    return statistic


def _mean(scores: ArrayLike) -> Statistic:
    return ratio(scores, np.ones_like(scores, float))


def _bleu(counts: NDArray[np.float64]) -> Statistic:
    scorer = objectives.bleu_scorer([])

    def statistic(weights: Weights) -> float:
        answered, wanted, *grams = (weights @ counts).astype(int).tolist()
        return scorer.compute_bleu(grams[:4], grams[4:], answered, wanted, scorer.smooth_method).score

    return statistic


def row_values(metric: Metric, answers: list[str], references: list[str]) -> list[list[float]] | None:
    """Return the numbers that each answer adds to one of our own metrics. None for any other metric."""
    function, pairs = getattr(metric, "func", metric), zip(answers, references, strict=True)
    if function in (objectives.exact_match, objectives.rouge_l):
        return [[metric([answer], [reference])] for answer, reference in pairs]
    if function in (labels.accuracy, labels.f1):
        return np.column_stack(labels.classes(answers, references)).tolist()
    if function is objectives.bleu:
        scorer = objectives.bleu_scorer(references)
        rows = (scorer.corpus_score([answer], [[reference]]) for answer, reference in pairs)
        return [[row.sys_len, row.ref_len, *row.counts, *row.totals] for row in rows]
    return None


def statistic_of_values(metric: Metric, values: list[list[float]]) -> Statistic:
    """Takes what `row_values` gave for this metric."""
    table = np.array(values, float)
    if metric is labels.accuracy:
        return _mean(table[:, 0] == table[:, 1])
    if metric is labels.f1:
        return partial(labels.macro_f1, *table.astype(np.intp).T)
    if metric is objectives.bleu:
        return _bleu(table)
    return _mean(table[:, 0])


def statistic_of(metric: Metric, answers: list[str], references: list[str]) -> Statistic:
    """Our own metrics look at each row once. Any other is called on every resample."""
    if values := row_values(metric, answers, references):
        return statistic_of_values(metric, values)

    def statistic(weights: Weights) -> float:
        rows = np.repeat(np.arange(len(weights)), weights).tolist()
        return float(metric([answers[row] for row in rows], [references[row] for row in rows]))

    return statistic


def resample(statistics: Sequence[Statistic], groups: Sequence[Hashable], timed: bool = False) -> NDArray[np.float64]:
    """A row of values for each statistic, all on the same draws. Rows of one group are drawn together.

    If `timed`, stops when the time for a metric is spent, and at once if that would leave too few draws.
    """
    places: dict[Hashable, int] = {}
    group_of = np.array([places.setdefault(group, len(places)) for group in groups])
    random, began = np.random.default_rng(0), time.monotonic()
    values: list[list[float]] = []
    while len(places) > 1 and len(values) < RESAMPLES:
        weights = np.bincount(random.integers(len(places), size=len(places)), minlength=len(places))[group_of]
        values.append([statistic(weights) for statistic in statistics])
        share = min(1, max(len(values), 5) / FEWEST_RESAMPLES)
        if timed and time.monotonic() - began > share * _SECONDS_FOR_A_METRIC:
            break
    return np.array(values).reshape(-1, len(statistics)).T


def interval(values: NDArray[np.float64]) -> Interval | None:
    """Over the draws on which the statistic is defined."""
    if len(values := values[np.isfinite(values)]) < FEWEST_RESAMPLES:
        return None
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return low, high
