"""Answers that ignore the prompt. Each function proposes a few for some references, and the best is the baseline."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.metrics.json_facts import facts_in
from orchestrator.metrics.json_values import NOT_JSON, comparable, parse_json
from orchestrator.metrics.labels import commonest
from orchestrator.metrics.numbers import final_number
from orchestrator.metrics.structured import labels_in

_MOST_LABELS = 20


def commonest_label(references: Sequence[str]) -> list[str]:
    return [commonest(references)]


def repeated_answer(references: Sequence[str]) -> list[str]:
    """Propose nothing for free text, in which no answer comes twice."""
    if len({text.strip() for text in references}) == len(references):
        return []
    return commonest_label(references)


def commonest_number(references: Sequence[str]) -> list[str]:
    numbers = [final_number(text) for text in references]
    counts = Counter(number for number in numbers if number is not None)
    return [references[numbers.index(number)] for number, _ in counts.most_common(1)]


def commonest_labels(references: Sequence[str]) -> list[str]:
    """Propose the commonest label, the two commonest, and so on."""
    counts = Counter(label for text in references for label in sorted(labels_in(text)))
    labels = [label for label, _ in counts.most_common(_MOST_LABELS)]
    return [", ".join(labels[: count + 1]) for count in range(len(labels))]


def no_tool_call(references: Sequence[str]) -> list[str]:
    return [""]


def commonest_json(references: Sequence[str]) -> list[str]:
    """Propose each field's commonest value, with and without the fields that are mostly empty, and a whole answer."""
    parsed = [(text, value) for text in references if (value := parse_json(text)) is not NOT_JSON]
    if not parsed:
        return []
    texts, values = zip(*parsed, strict=True)
    by_field = [_by_field(values, may_be_empty) for may_be_empty in (True, False)]
    return [*(json.dumps(value, default=float) for value in by_field), texts[_place_of_commonest(values)]]


def _place_of_commonest(values: Sequence[Any]) -> int:
    keys = [comparable(value) for value in values]
    return keys.index(Counter(keys).most_common(1)[0][0])


def _by_field(values: Sequence[Any], may_be_empty: bool) -> Any:
    if not may_be_empty:
        values = [value for value in values if any(True for _ in facts_in(value))] or values
    objects = [value for value in values if isinstance(value, dict)]
    if 2 * len(objects) <= len(values):
        return values[_place_of_commonest(values)]
    keys = dict.fromkeys(key for one in objects for key in one)
    return {key: _by_field([one.get(key) for one in objects], may_be_empty) for key in keys}
