"""Which examples go through the model together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.data.cutting import Example
from engine.data.sides import by_start, common_start


@dataclass(frozen=True)
class BatchLimit:
    """What one micro-batch may hold. An example that is longer than that goes alone."""

    examples: int
    tokens: int | None = None


def first_fit(sizes: Sequence[int], commons: Sequence[int], limit: BatchLimit) -> list[list[int]]:
    """Put each item in the first micro-batch that has room, and return the indices in each.

    `commons` are the lengths of the prefix that each item shares with the one before.
    """
    passes: list[list[int]] = [[] for _ in sizes]
    used, counts, shared = np.zeros((3, len(sizes)))
    for at, (size, common) in enumerate(zip(sizes, commons, strict=True)):
        shared = np.minimum(shared, common)  # with the last item of each micro-batch
        after = used + size - shared
        chosen = np.argmax((counts == 0) | (counts < limit.examples) & (after <= (limit.tokens or math.inf)))
        used[chosen] = after[chosen]
        counts[chosen] = counts[chosen] + 1
        shared[chosen] = math.inf
        passes[chosen].append(at)
    return [own for own in passes if own]


def alike_in_length(lengths: Sequence[int], limit: BatchLimit, rows: Sequence[int] = ()) -> list[list[int]]:
    """Group the items into micro-batches that are padded to their longest item. An item may take several `rows`."""
    passes: list[list[int]] = []
    taken = 0
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        taken += (own := rows[at] if rows else 1)
        if (
            not passes
            or len(passes[-1]) == limit.examples
            or taken * lengths[passes[-1][0]] > (limit.tokens or math.inf)
        ):
            passes.append([])
            taken = own
        passes[-1].append(at)
    return passes


def group(examples: Sequence[Example], limit: BatchLimit, packed: bool, shared: bool) -> list[list[int]]:
    """Return the indices of each micro-batch's examples. With no limit on tokens, they keep their order."""
    places = list(range(len(examples)))
    if not limit.tokens:
        return [places[start : start + limit.examples] for start in places[:: limit.examples]]
    sides = [[side for side in example.sides if side] for example in examples]
    if not packed:
        return alike_in_length([max(map(len, own)) for own in sides], limit, list(map(len, sides)))
    sizes = [sum(map(len, own)) for own in sides]
    if shared:
        order, commons = by_start(examples)
        for at, own in enumerate(sides):  # without the last token, since one side may be a prefix of the other
            sizes[at] -= common_start(own[0].ids[:-1], own[1].ids[:-1]) if len(own) > 1 else 0
    else:
        order = sorted(places, key=lambda at: -sizes[at])
        commons = [0] * len(sizes)
    return [[order[at] for at in own] for own in first_fit([sizes[at] for at in order], commons, limit)]
