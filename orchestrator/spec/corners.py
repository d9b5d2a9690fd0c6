"""The corners of a space, as far as memory goes."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from orchestrator.spec.space import Dimension, Space, distinct

MEMORY_KEYS = (
    "model.name",
    "model.precision",
    "model.quantization",
    "data.cutoff_len",
    "train.batch_size",
    "train.loss",
    "adapter.method",
    "adapter.targets",
    "adapter.train_tokens",
    "adapter.rank",
    "adapter.prefix_len",
    "adapter.precision",
    "adapter.dropout",
    "optimizer.name",
    "execution.micro_batch_size",
    "execution.checkpointing",
    "execution.compile",
)
_MOST_CORNERS = 2000


def _ends(dimension: Dimension, every_choice: bool) -> list[Any]:
    values = distinct(dimension.ends)
    if every_choice or not all(isinstance(value, int | float) for value in values):
        return values
    return distinct([min(values), max(values)])


def _extend(
    space: Space, dimensions: tuple[Dimension, ...], params: Mapping[str, Any], keys: set[str], every: bool
) -> Iterator[dict[str, Any]]:
    if not dimensions:
        yield dict(params)
        return
    first, rest = dimensions[0], dimensions[1:]
    if first.key in params or first not in space.active(params):
        yield from _extend(space, rest, params, keys, every)
        return
    for value in _ends(first, every) if first.key in keys else first.ends[:1]:
        yield from _extend(space, rest, {**params, first.key: value}, keys, every)


def corners(space: Space, keys: tuple[str, ...] = MEMORY_KEYS) -> list[dict[str, Any]]:
    """Every combination of these keys' choices and range ends. Other keys take their first value."""
    varied = {*keys, *(key for dimension in space.dimensions if dimension.key in keys for key in dimension.when)}
    for every_choice in (True, False):
        found = list(islice(_extend(space, space.dimensions, {}, varied, every_choice), _MOST_CORNERS))
        if len(found) < _MOST_CORNERS:
            break
    return distinct(found + [space.sample(lambda dimension: dimension.ends[0], entry) for entry in space.start_with])
