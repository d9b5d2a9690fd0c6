"""Making an `EvalResult` of scores and answers."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from engine.protocol import Answer
from orchestrator.metrics.labels import MOST_LABELS, LabelSet, class_values, commonest
from orchestrator.metrics.scoring import MetricError, are_labels, score_answers, score_of
from orchestrator.metrics.structured import field_scores
from orchestrator.metrics.table import METRICS, Metric
from orchestrator.spec.objectives import Objective
from orchestrator.store.eval_results import WORST_SHOWN, Classification, EvalResult, Exchange


@dataclass(frozen=True)
class MetricSet:
    """What to score on a file, besides its loss."""

    on_answers: Sequence[Metric] = ()
    on_examples: Sequence[Metric] = ()
    first: str | None = None
    """The one that ranks several adapters."""

    @classmethod
    def of(cls, objectives: Sequence[Objective], on_answers: Sequence[Metric]) -> Self:
        metrics = (objective.metric for objective in objectives)
        on_examples = [metric for metric in metrics if metric.source in ("held_out", "preferences")]
        return cls(on_answers, on_examples, first=objectives[0].name if objectives else None)

    @property
    def preferences(self) -> bool:
        return any(metric.source == "preferences" for metric in self.on_examples)

    def suited_to(self, references: Sequence[str]) -> Self:
        """Score labels as such where only the loss was asked for, since a low loss hides a constant answer."""
        if self.on_answers or self.preferences or not are_labels(references):
            return self
        return replace(self, on_answers=[metric for metric in METRICS.values() if metric.takes_labels])


def exchanges(answers: Sequence[Answer], base: Sequence[Answer], metrics: Sequence[Metric] = ()) -> list[Exchange]:
    """Return the adapter's answers, each beside the base model's if that has answered."""
    base_texts: list[str | None] = [answer.answer for answer in base] if base else [None] * len(answers)
    explain = next((metric.explain for metric in metrics if metric.explain), lambda _: None)
    return [
        Exchange(prompt=one.prompt, reference=one.reference, answer=one.answer, base=text, reason=explain(one))
        for one, text in zip(answers, base_texts, strict=True)
    ]


def with_answers(
    result: EvalResult,
    metrics: Sequence[Metric],
    *,
    answers: Sequence[Answer],
    base: Sequence[Answer],
    groups: Sequence[str],
    losses: Sequence[float],
    known_labels: Iterable[str],
) -> EvalResult:
    """Return the result with these answers, their scores and the worst of them. `losses` are their references'."""
    notices = list(result.notices)
    found: dict[str, object] = {"notices": notices}
    if metrics and answers:
        found["metrics"] = result.metrics | score_answers(metrics, answers, base, groups, notices)
        found["answer_groups"] = list(groups)
        if any(metric.name == "json_f1" for metric in metrics):
            found["fields"] = field_scores(answers)
        elif are_labels([answer.reference for answer in answers], metrics):
            found["classification"] = classify(answers, base, known_labels)
    found["answers"] = shown = exchanges(answers, base, metrics)
    if answers and result.kind != "retain":
        found["worst"] = [shown[at] for at in worst_first(metrics, answers, losses)]
    return result.model_copy(update=found)


def classify(answers: Sequence[Answer], base: Sequence[Answer], known: Iterable[str]) -> Classification | None:
    """Return the confusion matrix, unless it is too large. `known` are labels that the references may lack."""
    from sklearn.metrics import confusion_matrix

    references = [answer.reference for answer in answers]
    labels = LabelSet([*references, *known])
    no_label = len(labels.names)
    if no_label > MOST_LABELS:
        return None
    given = labels.of(answer.answer for answer in answers)
    base_given = labels.of(answer.answer for answer in base)
    return Classification(
        labels=labels.names,
        confusion=confusion_matrix(labels.of(references), given, labels=range(no_label + 1))[:no_label].tolist(),
        no_label=int((given == no_label).sum()),
        base_no_label=int((base_given == no_label).sum()) if base else None,
        majority_label=commonest(references),
    )


def _single_scores(metric: Metric, answers: Sequence[Answer]) -> list[float]:
    if not metric.of_answers:
        return [score_of(metric, [answer]) for answer in answers]
    once = np.ones(1, np.intp)
    scores = (metric.summarize(np.array([values], float))(once) for values in metric.of_answers(answers))
    return [(metric.perfect or 0) if math.isnan(score) else score for score in scores]  # an ungraded one is not wrong


def worst_first(metrics: Sequence[Metric], answers: Sequence[Answer], losses: Sequence[float]) -> list[int]:
    """Return the indices of the worst wrong answers: by the first metric, and then by the reference's loss."""
    is_right = [answer.answer.strip() == answer.reference.strip() for answer in answers]
    badness = [0.0] * len(answers)
    if metrics and metrics[0].takes_labels:
        is_right = [given == right for given, right in class_values(answers)]
    elif metrics:
        metric = metrics[0]
        with suppress(MetricError):  # not every function can score a single answer
            scores = _single_scores(metric, answers)
            badness = [metric.cost(score) for score in scores]
            is_right = [right or score == metric.perfect for right, score in zip(is_right, scores, strict=True)]
    wrong = [at for at, right in enumerate(is_right) if not right]
    return sorted(wrong, key=lambda at: (-badness[at], -losses[at]))[:WORST_SHOWN]
