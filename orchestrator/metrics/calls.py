"""Metrics of tool calls, in turns that `answer_text` wrote."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.data.templates.tool_calls import PLAIN
from engine.protocol import Answer
from engine.scores import Statistic, ratio
from orchestrator.metrics.json_values import comparable, is_too_deep


def has_calls(text: str) -> bool:
    return bool(PLAIN.split(text)[1])


def _calls(text: str, with_arguments: bool) -> Counter[Hashable] | None:
    """Return a turn's calls, in no order. Return None if one of them is malformed."""
    _, calls = PLAIN.split(text)
    if calls is None or is_too_deep(calls):
        return None
    return Counter(comparable(call if with_arguments else call["name"]) for call in calls)


def tool_call_values(answers: Sequence[Answer], with_arguments: bool = True) -> list[list[float]]:
    """Return whether each turn makes the right calls, and whether it is rightly silent."""
    values = []
    for answer in answers:
        given = _calls(answer.answer, with_arguments)
        is_right = given is not None and given == _calls(answer.reference, with_arguments)
        values.append([float(is_right and bool(given)), float(is_right and not given)])
    return values


def share_of_calling_turns(values: NDArray[np.float64]) -> Statistic:
    """Return the share that is right, of the turns where either side calls.

    A turn that is rightly silent is left out. Most turns are, so a model that never calls would otherwise score well.
    """
    counted = 1 - values[:, 1:].sum(axis=1)  # format 3 stored one column, and counted every turn
    if not counted.any():
        return lambda weights: 1.0
    return ratio(values[:, 0], counted)


def calling_turn_values(answers: Sequence[Answer]) -> list[list[float]]:
    """Return whether each turn is a right call, and whether it should be a call."""
    rows = zip(tool_call_values(answers), answers, strict=True)
    return [[is_right, float(has_calls(answer.reference))] for (is_right, _), answer in rows]
