"""A chosen and a rejected answer to one prompt, as tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from engine.config import Takes
from engine.data.cutting import ANSWER, Example, cut, floor


def common_start(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many tokens both begin with."""
    size = min(len(first), len(second))
    return int(np.argmax(np.append(first[:size] != second[:size], True)))


def by_start(sequences: Sequence[Example]) -> tuple[list[int], list[int]]:
    """Return an order that puts shared prefixes together, and how many tokens each shares with the one before.

    A sequence's last token never counts as shared.
    """
    order = sorted(range(len(sequences)), key=lambda at: sequences[at].ids.astype(np.int32).tobytes())
    return order, [0, *(common_start(sequences[a].ids, sequences[b].ids[:-1]) for a, b in pairwise(order))]


def _prompt_length(example: Example) -> int:
    return int(np.argmax(example.kinds >= ANSWER))


def _joined(prompted: Example, answered: Example, cutoff: int) -> Example:
    """Return the prompt of `prompted`, followed by as much of the answer of `answered` as fits."""
    prompt = _prompt_length(prompted)
    first = _prompt_length(answered)
    answer = slice(first, first + cutoff - prompt)
    return Example(
        np.concatenate([prompted.ids[:prompt], answered.ids[answer]]),
        np.concatenate([prompted.kinds[:prompt], answered.kinds[answer]]),
    )


def why_no_pair(chosen: Example, rejected: Example) -> str | None:
    common = common_start(chosen.ids, rejected.ids)
    prompt = _prompt_length(chosen)
    if common == min(len(chosen), len(rejected)):
        return "the chat template leaves no difference between the chosen and the rejected answer"
    if common < prompt or prompt != _prompt_length(rejected):
        return "the chat template gives the chosen and the rejected answer different prompts"
    return None


def pair_floor(chosen: Example, rejected: Example) -> int:
    """Return the shortest cutoff at which the two answers still differ."""
    return floor(chosen.kinds, common_start(chosen.ids, rejected.ids) - _prompt_length(chosen) + 1)


def cut_pair(chosen: Example, rejected: Example, cutoff: int) -> Example:
    """Cut both sides to `cutoff` with one prompt. The longer side decides what is left of that prompt."""
    longer = cut(max(chosen, rejected, key=len), cutoff)
    return replace(_joined(longer, chosen, cutoff), rejected=_joined(longer, rejected, cutoff))


def mismatched(examples: Sequence[Example], cutoff: int) -> list[Example]:
    """Return each example's prompt with the answers of the one before it."""
    return [
        replace(_joined(own, other, cutoff), rejected=other.rejected and _joined(own, other.rejected, cutoff))
        for own, other in zip(examples, [examples[-1], *examples[:-1]], strict=True)
    ]


def taken(takes: Takes, bad: np.ndarray, rejected: np.ndarray) -> np.ndarray:
    """Return which records a loss learns from. `rejected` is the length of each one's rejected side, or 0."""
    return {"good": ~bad, "pairs": rejected > 0, "all": np.ones_like(bad)}[takes]
