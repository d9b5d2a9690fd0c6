"""Metrics of answers that have a structure: JSON, several labels, and tool calls."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.data.templates.tool_calls import PLAIN
from engine.protocol import Answer, Value
from engine.scores import Statistic, Weights

NOT_JSON = object()
_FENCE = re.compile(r"```[\w-]*\s*(.*?)\s*```", re.DOTALL)
_SEPARATOR = re.compile(r"[,;|，、\n]")
_DEEPEST = 100

FieldPath = tuple[str | int | None, ...]
"""Keys and indices. None stands for any place in a list of plain values."""
Leaves = Counter[tuple[FieldPath, Hashable]]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def parse_json(text: str) -> Any:
    """Return the value, or `NOT_JSON`. Numbers are exact, so that 1 equals 1.0 and no digit is lost."""
    fenced = _FENCE.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text, parse_float=Decimal, parse_constant=_refuse_constant)
    except (ValueError, ArithmeticError, RecursionError):
        return NOT_JSON
    return NOT_JSON if _is_deeper(value, _DEEPEST) else value


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not depth or any(_is_deeper(item, depth - 1) for item in items)


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)


def _comparable(value: Any, ordered: bool) -> Hashable:
    """Return what is equal for equal JSON. In Python alone, true would equal 1."""
    if isinstance(value, dict):
        return "object", frozenset((key, _comparable(item, ordered)) for key, item in value.items())
    if not isinstance(value, list):
        return isinstance(value, bool), value
    items = [_comparable(item, ordered) for item in value]
    if _is_plain_list(value) and not ordered:
        return "multiset", frozenset(Counter(items).items())
    return "list", tuple(items)


def _walk(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Hashable]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, (*path, key))
    elif isinstance(value, list):
        is_multiset = _is_plain_list(value)
        for index, item in enumerate(value):
            yield from _walk(item, (*path, None if is_multiset else index))
    elif value is not NOT_JSON:
        yield path, _comparable(value, ordered=True)


def leaves_of(text: str) -> Leaves:
    return Counter(_walk(parse_json(text), ()))


def _is_same_json(answer: Answer) -> bool:
    given = parse_json(answer.answer)
    wanted = parse_json(answer.reference)
    return given is not NOT_JSON and _comparable(given, ordered=False) == _comparable(wanted, ordered=False)


def _overlap(given: Counter[Any], wanted: Counter[Any], is_same: bool) -> list[float]:
    return [2 * (given & wanted).total(), given.total() + wanted.total(), is_same]


def json_f1_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [_overlap(leaves_of(one.answer), leaves_of(one.reference), _is_same_json(one)) for one in answers]


def json_valid_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [[float(parse_json(answer.answer) is not NOT_JSON)] for answer in answers]


def json_exact_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [[float(_is_same_json(answer))] for answer in answers]


def micro_f1(values: NDArray[np.float64]) -> Statistic:
    """Where neither side has any item, as for two empty lists, it is the share of answers that are right."""

    def statistic(weights: Weights) -> float:
        matched, items, right = (weights @ values).tolist()
        if items:
            return matched / items
        return right / int(weights.sum())

    return statistic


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
    for answer in answers:
        ours = leaves_of(answer.answer)
        theirs = leaves_of(answer.reference)
        for counter, leaves in ((wanted, theirs), (given, ours), (matched, ours & theirs)):
            counter.update(_field_name(path) for path, _ in leaves.elements())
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


def labels_in(text: str) -> set[str]:
    """Return the labels of an answer such as `billing, urgent`."""
    return {label.strip().casefold() for label in _SEPARATOR.split(text.strip().removesuffix("."))} - {""}


def multilabel_values(answers: Sequence[Answer]) -> list[list[float]]:
    pairs = ((labels_in(answer.answer), labels_in(answer.reference)) for answer in answers)
    return [_overlap(Counter(given), Counter(wanted), given == wanted) for given, wanted in pairs]


def has_calls(text: str) -> bool:
    return bool(PLAIN.split(text)[1])


def _calls(text: str, with_arguments: bool) -> Counter[Hashable] | None:
    """Return the calls of a turn that `answer_text` wrote, in no order. Return None if one of them is malformed."""
    _, calls = PLAIN.split(text)
    if calls is None or _is_deeper(calls, _DEEPEST):
        return None
    return Counter(_comparable(call if with_arguments else call["name"], ordered=True) for call in calls)


def tool_call_values(answers: Sequence[Answer], with_arguments: bool = True) -> list[list[float]]:
    values = []
    for answer in answers:
        given = _calls(answer.answer, with_arguments)
        values.append([float(given is not None and given == _calls(answer.reference, with_arguments))])
    return values


def calling_turn_values(answers: Sequence[Answer]) -> list[list[float]]:
    """Return whether each turn is a right call, and whether it should be a call."""
    rows = zip(tool_call_values(answers), (has_calls(answer.reference) for answer in answers), strict=True)
    return [[float(is_right and calls), float(calls)] for (is_right,), calls in rows]
