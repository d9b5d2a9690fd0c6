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


def _bleu(answers: list[str], references: list[str]) -> Statistic:
    scorer = objectives.bleu_scorer(references)
    rows = (scorer.corpus_score([answer], [[reference]]) for answer, reference in zip(answers, references, strict=True))
    counts = np.array([[row.sys_len, row.ref_len, *row.counts, *row.totals] for row in rows])

    def statistic(weights: Weights) -> float:
        answered, wanted, *grams = (weights @ counts).tolist()
        return scorer.compute_bleu(grams[:4], grams[4:], answered, wanted, scorer.smooth_method).score

    return statistic


def statistic_of(metric: Metric, answers: list[str], references: list[str]) -> Statistic:
    """Our own metrics look at each row once. Any other is called on every resample."""
    function = getattr(metric, "func", metric)
    if function in (objectives.exact_match, objectives.rouge_l):
        return _mean([metric([answer], [reference]) for answer, reference in zip(answers, references, strict=True)])
    if function is labels.accuracy:
        return _mean(np.equal(*labels.classes(answers, references)))
    if function is labels.f1:
        return partial(labels.macro_f1, *labels.classes(answers, references))
    if function is objectives.bleu:
        return _bleu(answers, references)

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
