"""Metrics of answers that have a structure: JSON, and several labels."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.protocol import Answer, Value
from engine.scores import Statistic, Weights
from orchestrator.metrics.json_facts import FieldPath, facts_in, is_same, parsed_pairs, shared_facts
from orchestrator.metrics.json_values import NOT_JSON, parse_json

_SEPARATOR = re.compile(r"[,;|，、\n]")


def micro_f1(values: NDArray[np.float64]) -> Statistic:
    """Return the micro-averaged F1.

    Each row holds twice the items in common, the items of both sides, and whether the answer is right. Where neither
    side has any item, as for two empty lists, the score is the share of answers that are right.
    """

    def statistic(weights: Weights) -> float:
        matched, items, right = (weights @ values).tolist()
        if items:
            return matched / items
        return right / int(weights.sum())

    return statistic


def json_f1_values(answers: Sequence[Answer]) -> list[list[float]]:
    """Return the rows that `micro_f1` takes."""
    values: list[list[float]] = []
    for given, wanted, sequences in parsed_pairs(answers):
        matched = 2 * len(shared_facts(given, wanted, (), sequences))
        facts = len([*facts_in(given), *facts_in(wanted)])
        if not facts and (given is NOT_JSON or type(given) is not type(wanted)):
            facts = 1  # prose in place of an empty answer is a mistake, though it states no fact
        values.append([matched, facts, matched == facts])
    return values


def json_exact_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [[float(is_same(given, wanted, (), sequences))] for given, wanted, sequences in parsed_pairs(answers)]


def json_valid_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [[float(parse_json(answer.answer) is not NOT_JSON)] for answer in answers]


class FieldScore(Value):
    field: str
    precision: float | None
    recall: float | None
    f1: float
    references: int
    """How many values the references have there."""


def _field_name(path: FieldPath) -> str:
    return "".join(f".{step}" if isinstance(step, str) else "[]" for step in path).removeprefix(".") or "(all)"


def field_scores(answers: Sequence[Answer]) -> list[FieldScore]:
    """Return the score of each field, from the one that has the most mistakes."""
    given: Counter[str] = Counter()
    wanted: Counter[str] = Counter()
    matched: Counter[str] = Counter()
    for ours, theirs, sequences in parsed_pairs(answers):
        given.update(map(_field_name, facts_in(ours)))
        wanted.update(map(_field_name, facts_in(theirs)))
        matched.update(map(_field_name, shared_facts(ours, theirs, (), sequences)))
    fields = sorted(wanted | given, key=lambda field: 2 * matched[field] - wanted[field] - given[field])
    return [
        FieldScore(
            field=field,
            precision=matched[field] / given[field] if given[field] else None,
            recall=matched[field] / wanted[field] if wanted[field] else None,
            f1=2 * matched[field] / (given[field] + wanted[field]),
            references=wanted[field],
        )
        for field in fields
    ]


def written_labels(text: str) -> set[str]:
    """Return the labels of an answer such as `billing, urgent`."""
    return {label.strip() for label in _SEPARATOR.split(text.strip().removesuffix("."))} - {""}


def labels_in(text: str) -> set[str]:
    """Return an answer's labels without their case."""
    return {label.casefold() for label in written_labels(text)}


def multilabel_values(answers: Sequence[Answer]) -> list[list[float]]:
    pairs = ((labels_in(answer.answer), labels_in(answer.reference)) for answer in answers)
    return [[2 * len(given & wanted), len(given) + len(wanted), given == wanted] for given, wanted in pairs]
