"""Scoring examples and answers, beside the base model and a constant answer, and with intervals."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from pydantic import AliasChoices, Field, computed_field

from engine.errors import FinesweepError, InputError
from engine.protocol import Answer, Value
from engine.scores import ExampleScores
from orchestrator.metrics.bootstrap import RESAMPLES, Interval, interval, resample
from orchestrator.metrics.constants import commonest_label
from orchestrator.metrics.judge import JudgeError
from orchestrator.metrics.labels import look_like_labels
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
    constant: float | None = Field(default=None, validation_alias=AliasChoices("constant", "majority"))
    """The score of the best answer that ignores the prompt."""
    constant_difference_interval: Interval | None = Field(
        default=None, validation_alias=AliasChoices("constant_difference_interval", "majority_difference_interval")
    )
    direction: Direction = "maximize"
    is_own: bool = False
    """It comes from a function of the user's, whatever its name."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def majority(self) -> float | None:
        """The usual name of `constant` for a classifier."""
        return self.constant

    @computed_field  # type: ignore[prop-decorator]
    @property
    def majority_difference_interval(self) -> Interval | None:
        return self.constant_difference_interval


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


def constant_answers(metrics: Sequence[Metric], answers: Sequence[Answer]) -> dict[str, list[Answer]]:
    """Return the same questions with the best answer that ignores them, for each metric that has such an answer."""
    references = [answer.reference for answer in answers]
    found = {}
    for metric in metrics if answers else ():
        propose = metric.constants
        if not (propose or metric.is_detail) and are_labels(references, metrics):
            propose = commonest_label
        texts = dict.fromkeys(propose(references)) if propose else {}
        proposed = [answered_with(answers, [text] * len(answers)) for text in texts]
        if len(proposed) > 1:
            costs = [metric.cost(score_of(metric, one)) for one in proposed]
            found[metric.name] = proposed[costs.index(min(costs))]
        elif proposed:
            found[metric.name] = proposed[0]
    return found


def _rivals(base: Sequence[Answer], constant: Sequence[Answer]) -> dict[str, Sequence[Answer]]:
    return {name: answers for name, answers in (("base", base), ("constant", constant)) if answers}


def _defined(metrics: Sequence[Metric], answers: Sequence[Answer]) -> list[Metric]:
    """Leave out the details that these answers cannot show, such as one about calls where there are none."""
    once = np.ones(len(answers), np.intp)
    return [metric for metric in metrics if not metric.is_detail or math.isfinite(metric.statistic(answers)(once))]


def answer_metrics(
    metrics: Sequence[Metric], answers: Sequence[Answer], base: Sequence[Answer] = ()
) -> dict[str, float]:
    """Return a trial's figures: each metric's score, and with `base` answers its `base_` and `constant_` scores.

    For labels, a `constant_` score is also given as `majority_`.
    """
    metrics = _defined(metrics, answers)
    figures = {metric.name: score_of(metric, answers) for metric in metrics}
    if not base:
        return figures
    constants = constant_answers(metrics, answers)
    has_labels = are_labels((answer.reference for answer in answers), metrics)
    for metric in metrics:
        for rival, theirs in _rivals(base, constants.get(metric.name, ())).items():
            with suppress(MetricError):  # a user's function may take only answers of the trained form
                figures[f"{rival}_{metric.name}"] = score_of(metric, theirs)
        if has_labels and f"constant_{metric.name}" in figures:
            figures[f"majority_{metric.name}"] = figures[f"constant_{metric.name}"]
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
        constant=values.get("constant"),
        interval=interval(own),
        difference_interval=leads.get("base"),
        constant_difference_interval=leads.get("constant"),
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
    constants = constant_answers(metrics, answers)
    found = {}
    for metric in _defined(metrics, answers):
        name = metric.name
        rivals = _rivals(base, constants.get(name, ()))
        everyone = {"adapter": answers} | rivals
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
