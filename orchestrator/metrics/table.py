"""Every built-in metric. To add one, write its function and give it an entry in `METRICS`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from engine import scores
from engine.protocol import Answer
from engine.scores import ExampleScores, Statistic, Weights
from orchestrator.base.functions import takes_rows
from orchestrator.metrics import calls, constants, fitting, labels, numbers, structured, text

Direction = Literal["minimize", "maximize"]
Source = Literal["held_out", "preferences", "retain", "answers", "resource", "reported"]
"""What a metric is worked out from.

In order: the held-out tokens, the held-out good and bad answers, the tokens of `data.retain`, the generated answers,
the memory and time that training took, or what a command reports.
"""
MetricFunction = Callable[..., float]
"""A user's own metric. It takes the generated answers and their references, and may take their records as `rows`."""

# A lead of less than this share of the other score is rounding.
_LEAST_LEAD = 0.001


def mean(values: NDArray[np.float64]) -> Statistic:
    return scores.ratio(values[:, 0], np.ones(len(values)))


def total(values: NDArray[np.float64]) -> Statistic:
    return lambda weights: float(weights @ values[:, 0])


def mean_where_counted(values: NDArray[np.float64]) -> Statistic:
    """Return the mean over the rows whose second column is 1."""
    return scores.ratio(values[:, 0], values[:, 1])


@dataclass(frozen=True)
class Metric:
    name: str
    direction: Direction = "maximize"
    source: Source = "answers"

    # How it is scored. A metric has one of these three, unless it measures a resource.
    of_examples: Callable[[ExampleScores], Statistic] | None = None
    of_answers: Callable[[Sequence[Answer]], list[list[float]]] | None = None
    """Gives a row of numbers for each answer. They are stored, so that comparing two trials needs no text."""
    function: MetricFunction | None = None

    summarize: Callable[[NDArray[np.float64]], Statistic] = mean
    """Makes the score of the rows that `of_answers` gave."""
    takes_labels: bool = False
    """It takes each answer for the label of a class."""
    why_unfit: Callable[[Sequence[str], Sequence[str]], str | None] | None = None
    """Says why it cannot score these references, if so. It also gets some of the training answers."""
    constants: Callable[[Sequence[str]], list[str]] | None = None
    """Proposes answers that ignore the prompt, for these references. The best is the baseline `constant`."""
    needs: Literal["text", "tool_calls", "judge"] = "text"
    """What it takes to score an answer, besides the texts. A judge's metrics have no `of_answers` until loaded."""
    explain: Callable[[Answer], str | None] | None = None
    """Gives the reason for the score of an answer that it has scored."""
    is_detail: bool = False
    """It is only reported beside another, and ranks nothing."""
    beside: tuple[str, ...] = ()
    """What is reported with it, since it can mislead alone."""
    chance: float | None = None
    """Its baseline, where the base model has no score of its own."""
    perfect: float | None = None
    """The score of a single answer that is right, though its text may differ from its reference."""
    luck: float = 0.0
    """How far luck alone may set a trial back at a rung."""
    revision: str = ""
    """Scores of different revisions never rank together. That of a user's function is a digest of its source."""
    header: str | None = None
    number_format: str = ".4f"

    @property
    def is_generated(self) -> bool:
        return self.source == "answers"

    @property
    def is_loss(self) -> bool:
        return self.source in ("held_out", "retain")

    @property
    def is_resource(self) -> bool:
        """Whether it depends on how a trial runs, so that a fair ranking needs one execution plan for all."""
        return self.source == "resource"

    @property
    def takes_rows(self) -> bool:
        return self.function is not None and takes_rows(self.function)

    def cost(self, value: float) -> float:
        """Return the value with the sign that makes lower better."""
        return value if self.direction == "minimize" else -value

    def beats(self, value: float, other: float) -> bool:
        return self.cost(other) - self.cost(value) > _LEAST_LEAD * abs(other)

    def baseline(self, metrics: Mapping[str, float]) -> float | None:
        """Return what an untrained model scores, from a trial's metrics."""
        return metrics.get(f"base_{self.name}", self.chance)

    def statistic(self, answers: Sequence[Answer]) -> Statistic:
        """Return its score on draws of these answers. A user's function is called on every draw."""
        if self.of_answers:
            return self.summarize(np.array(self.of_answers(answers), float))
        function = self.function
        assert function
        with_rows = self.takes_rows

        def statistic(weights: Weights) -> float:
            drawn = [answers[row] for row in np.repeat(np.arange(len(weights)), weights).tolist()]
            columns: list[list[object]] = [[one.answer for one in drawn], [one.reference for one in drawn]]
            if with_rows:
                columns.append([one.row for one in drawn])
            return float(function(*columns))

        return statistic


METRICS = {
    metric.name: metric
    for metric in (
        Metric("eval_loss", "minimize", "held_out", of_examples=scores.loss_per_token),
        Metric("eval_bits_per_byte", "minimize", "held_out", of_examples=scores.bits_per_byte),
        Metric(
            "preference_accuracy",
            source="preferences",
            of_examples=scores.preference_accuracy,
            beside=("reward_margin",),
            chance=0.5,
            luck=0.05,  # it moves in steps of one pair, and this is its standard error on a hundred
        ),
        Metric("retain_loss", "minimize", "retain", of_examples=scores.loss_per_token),
        Metric("peak_memory_gib", "minimize", "resource", header="peak GiB", number_format=".2f"),
        Metric("tokens_per_second", source="resource", header="tokens/s", number_format=",.0f"),
        Metric("exact_match", of_answers=text.exact_match_values, constants=constants.repeated_answer, perfect=1),
        *(
            Metric(
                name,
                of_answers=labels.class_values,
                summarize=summarize,
                takes_labels=True,
                why_unfit=fitting.why_not_labels,
                beside=(other,),
            )
            for name, summarize, other in (("accuracy", labels.accuracy, "f1"), ("f1", labels.macro_f1, "accuracy"))
        ),
        Metric(
            "multilabel_f1",
            of_answers=structured.multilabel_values,
            summarize=structured.micro_f1,
            constants=constants.commonest_labels,
            perfect=1,
        ),
        Metric(
            "json_f1",
            of_answers=structured.json_f1_values,
            summarize=structured.micro_f1,
            why_unfit=fitting.why_not_json,
            constants=constants.commonest_json,
            beside=("json_valid", "json_exact"),
            perfect=1,
            revision="2",
        ),
        Metric("json_valid", of_answers=structured.json_valid_values, perfect=1),
        Metric(
            "json_exact",
            of_answers=structured.json_exact_values,
            constants=constants.commonest_json,
            why_unfit=fitting.why_not_json,
            perfect=1,
            revision="2",
        ),
        Metric(
            "numeric_match",
            of_answers=numbers.numeric_match_values,
            why_unfit=fitting.why_not_numbers,
            constants=constants.commonest_number,
            beside=("no_number",),
            perfect=1,
            revision="2",
        ),
        Metric(
            "no_number",
            "minimize",
            of_answers=numbers.no_number_values,
            summarize=total,
            is_detail=True,
            number_format=".0f",
        ),
        Metric(
            "tool_call_match",
            of_answers=calls.tool_call_values,
            summarize=calls.share_of_calling_turns,
            why_unfit=fitting.why_not_calls,
            needs="tool_calls",
            constants=constants.no_tool_call,
            beside=("tool_call_match_on_calls", "tool_name_match"),
            perfect=1,
            revision="2",
        ),
        Metric(
            "tool_call_match_on_calls",
            of_answers=calls.calling_turn_values,
            summarize=mean_where_counted,
            needs="tool_calls",
            is_detail=True,
        ),
        Metric(
            "tool_name_match",
            of_answers=partial(calls.tool_call_values, with_arguments=False),
            summarize=calls.share_of_calling_turns,
            needs="tool_calls",
            is_detail=True,
        ),
        Metric(
            "judge_score",
            summarize=mean_where_counted,
            needs="judge",
            beside=("judge_failures",),
            perfect=1,
            revision="2",
        ),
        Metric("judge_failures", "minimize", summarize=total, needs="judge", is_detail=True, number_format=".0f"),
        Metric("rouge_l", of_answers=text.rouge_l_values),
        Metric("bleu", of_answers=text.bleu_values, summarize=text.corpus_bleu),
    )
}
OBJECTIVES = [name for name, metric in METRICS.items() if not metric.is_detail]
RESOURCES = [name for name, metric in METRICS.items() if metric.is_resource]


def metric_named(name: str) -> Metric:
    """Return the built-in metric of this name, or else one with the defaults."""
    return METRICS.get(name) or Metric(name)


def header_of(name: str) -> str:
    return metric_named(name).header or name


def format_score(name: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return ""
    return format(value, metric_named(name).number_format)
