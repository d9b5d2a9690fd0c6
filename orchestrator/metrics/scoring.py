"""Scoring examples and answers, beside the base model and the majority, and with intervals."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from engine.errors import FinesweepError, InputError
from engine.protocol import Answer, Value
from engine.scores import ExampleScores
from orchestrator.metrics.bootstrap import RESAMPLES, Interval, interval, resample
from orchestrator.metrics.judge import JudgeError
from orchestrator.metrics.labels import commonest, look_like_labels
from orchestrator.metrics.table import Direction, Metric

_TRIED_ON = 64
_TRIED_ON_A_JUDGE = 3


class MetricError(FinesweepError):
    """A metric raised, or gave no finite number."""


class Score(Value):
    adapter: float
    base: float | None
    interval: Interval | None = None
    """Of the adapter's score."""
    difference_interval: Interval | None = None
    """Of the adapter's score less the base's, on the same rows."""
    majority: float | None = None
    """The score of always giving the commonest label."""
    majority_difference_interval: Interval | None = None
    direction: Direction = "maximize"
    is_own: bool = False
    """It comes from a function of the user's, whatever its name."""


def score_of(metric: Metric, answers: Sequence[Answer]) -> float:
    try:
        score = metric.statistic(answers)(np.ones(len(answers), np.intp))
        if not math.isfinite(score):
            raise ValueError(f"it returned {score}")
    except (JudgeError, InputError):
        raise
    except Exception as error:
        raise MetricError(
            f"the objective {metric.name} failed: {type(error).__name__}: {error}. "
            "It has to take (answers, references), two lists of text, and return a finite number."
        ) from error
    return score


def answered_with(answers: Sequence[Answer], texts: Iterable[str]) -> list[Answer]:
    """Return the same questions with other answers."""
    return [
        answer.model_copy(update={"answer": text, "ended": True}) for answer, text in zip(answers, texts, strict=True)
    ]


def are_labels(references: Iterable[str], metrics: Iterable[Metric] = ()) -> bool:
    """Return whether the references look like labels, or are scored as such."""
    return any(metric.takes_labels for metric in metrics) or look_like_labels(references)


def _rivals(
    metrics: Sequence[Metric], answers: Sequence[Answer], base: Sequence[Answer]
) -> dict[str, Sequence[Answer]]:
    """Return the answers that an adapter has to beat: the base model's, and for labels always the commonest."""
    rivals = {"base": base} if base else {}
    references = [answer.reference for answer in answers]
    if are_labels(references, metrics):
        rivals["majority"] = answered_with(answers, [commonest(references)] * len(answers))
    return rivals


def _defined(metrics: Sequence[Metric], answers: Sequence[Answer]) -> list[Metric]:
    """Leave out the details that these answers cannot show, such as one about calls where there are none."""
    once = np.ones(len(answers), np.intp)
    return [metric for metric in metrics if not metric.is_detail or math.isfinite(metric.statistic(answers)(once))]


def answer_metrics(
    metrics: Sequence[Metric], answers: Sequence[Answer], base: Sequence[Answer] = ()
) -> dict[str, float]:
    """Return a trial's figures: each metric's score, and with `base` answers its `base_` and `majority_` scores."""
    metrics = _defined(metrics, answers)
    figures = {metric.name: score_of(metric, answers) for metric in metrics}
    if base:
        for (rival, theirs), metric in product(_rivals(metrics, answers, base).items(), metrics):
            with suppress(MetricError):  # a user's function may take only answers of the trained form
                figures[f"{rival}_{metric.name}"] = score_of(metric, theirs)
    return figures


def refuse_unfit_metrics(
    metrics: Sequence[Metric], right: Sequence[Answer], trained: Sequence[str], where: str
) -> None:
    """Refuse what cannot score these examples, before any time is spent. Each of their answers is its reference."""
    for metric in metrics:
        reason = metric.why_unfit and metric.why_unfit([answer.reference for answer in right], trained)
        if reason:
            raise InputError(f"{where}: {metric.name} does not fit the data: {reason}")
    for metric in metrics:
        if metric.function:
            _try_function(metric, right[:_TRIED_ON], where)
        elif metric.needs == "judge":
            _try_judge(metric, right)


def _try_judge(metric: Metric, right: Sequence[Answer]) -> None:
    """Raise unless the judge grades one of a few answers. It may refuse any single one."""
    *firsts, last = right[:_TRIED_ON_A_JUDGE]
    for answer in firsts:
        with suppress(JudgeError):
            score_of(metric, [answer])
            return
    score_of(metric, [last])


def _try_function(metric: Metric, right: Sequence[Answer], where: str) -> None:
    """Refuse a function that can score neither right answers nor wrong ones. Either alone may be a special case."""
    with suppress(MetricError):
        score_of(metric, right)
        return
    references = [answer.reference for answer in right]
    try:
        score_of(metric, answered_with(right, [*references[1:], f"{references[0]} 1"]))
    except MetricError as error:
        raise InputError(f"{where}: tried on the held-out data, {error}") from None


def _score(metric: Metric, values: Mapping[str, float], draws: Mapping[str, np.ndarray]) -> Score:
    own = draws.get("adapter", np.zeros(0))
    leads = {rival: interval(own - theirs) for rival, theirs in draws.items()}
    return Score(
        adapter=values["adapter"],
        base=values.get("base"),
        majority=values.get("majority"),
        interval=interval(own),
        difference_interval=leads.get("base"),
        majority_difference_interval=leads.get("majority"),
        direction=metric.direction,
        is_own=metric.function is not None,
    )


def score_examples(metric: Metric, adapter: ExampleScores, base: ExampleScores, groups: Sequence[Hashable]) -> Score:
    assert metric.of_examples
    statistics = {"adapter": metric.of_examples(adapter)}
    if metric.chance is None:
        statistics["base"] = metric.of_examples(base)
    values = {who: statistic(np.ones(len(groups), np.intp)) for who, statistic in statistics.items()}
    draws = resample(list(statistics.values()), groups)
    return _score(metric, values, dict(zip(statistics, draws, strict=True)))


def score_answers(
    metrics: Sequence[Metric],
    answers: Sequence[Answer],
    base: Sequence[Answer],
    groups: Sequence[Hashable],
    notices: list[str],
) -> dict[str, Score]:
    """Return each metric's score, and add to `notices` what could not be worked out.

    The notices reach a tracking server, so they leave out an error's text, which may quote an answer.
    """
    rivals = _rivals(metrics, answers, base)
    everyone = {"adapter": answers} | rivals
    found = {}
    for metric in _defined(metrics, answers):
        name = metric.name
        values = {"adapter": score_of(metric, answers)}
        for rival, theirs in rivals.items():
            try:
                values[rival] = score_of(metric, theirs)
            except MetricError as error:
                notices.append(f"{name} has no {rival} score: it raised {type(error.__cause__).__name__}")
        draws = {}
        try:
            statistics = [metric.statistic(everyone[who]) for who in values]
            draws = dict(zip(values, resample(statistics, groups, timed=bool(metric.function)), strict=True))
        except Exception as error:  # a user's function may need what a resample lacks, such as both classes
            notices.append(f"{name} has no interval: on a resample it raised {type(error).__name__}")
        found[name] = _score(metric, values, draws)
        count = len(draws.get("adapter", ()))
        if 0 < count < RESAMPLES:
            if found[name].interval:
                outcome = f"its intervals rest on {count} resamples"
            else:
                outcome = "it has no interval"
            notices.append(f"{name} is slow, so {outcome}")
    return found
