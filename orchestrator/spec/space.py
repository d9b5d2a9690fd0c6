"""The search space: which settings vary, over what, and when."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import islice
from typing import Any

from engine.config import EXCLUSIVE

_INACTIVE = object()
_UNNAMED = object()  # Stands for all the values that no condition names.

MEMORY_KEYS = (
    "model.name",
    "model.precision",
    "model.quantization",
    "data.cutoff_len",
    "data.prompt",
    "data.system",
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


def _same(left: Any, right: Any) -> bool:
    # A sampler's third step of 0.1 is 0.30000000000000004.
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=1e-12)
    return (list(left) if isinstance(left, tuple) else left) == (list(right) if isinstance(right, tuple) else right)


def among(value: Any, values: Any) -> bool:
    return any(_same(value, other) for other in values)


def distinct(values: Any) -> list[Any]:
    kept: list[Any] = []
    for value in values:
        if value not in kept:
            kept.append(value)
    return kept


@dataclass(frozen=True)
class Dimension:
    """Choices or a range for one key. A range includes both ends, and `high` lies on a step."""

    key: str
    choices: tuple[Any, ...] | None = field(default=None, hash=False)
    low: Any = None
    high: Any = None
    log: bool = False
    step: Any = None
    integer: bool = False
    when: dict[str, list[Any]] = field(default_factory=dict, hash=False)

    @property
    def size(self) -> int | None:
        if self.choices is not None:
            return len(self.choices)
        if self.step is None and not self.integer:
            return 1 if self.low == self.high else None
        return (Fraction(str(self.high)) - Fraction(str(self.low))) // Fraction(str(self.step or 1)) + 1

    @property
    def ends(self) -> tuple[Any, ...]:
        return (self.low, self.high) if self.choices is None else self.choices

    def value_at(self, index: int) -> Any:
        if self.choices is not None:
            return self.choices[index]
        exact = Fraction(str(self.low)) + index * Fraction(str(self.step or 1))
        return int(exact) if self.integer else float(exact)

    def contains(self, value: Any) -> bool:
        if self.choices is not None:
            return among(value, self.choices)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            return False
        size = self.size
        if size is None:
            return bool(self.low <= value <= self.high)
        index = round((Fraction(value) - Fraction(self.low)) / Fraction(self.step or 1))
        return 0 <= index < size and _same(value, self.value_at(index))

    def applies(self, values: Mapping[str, Any]) -> bool:
        return all(among(values.get(key), allowed) for key, allowed in self.when.items())


@dataclass(frozen=True)
class Space:
    dimensions: tuple[Dimension, ...] = ()
    """Each comes after those that its conditions depend on."""
    settings: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)
    """The spec's fixed values, which hold wherever a key is not swept or not active."""
    start_with: tuple[dict[str, Any], ...] = field(default=(), hash=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.dimensions)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dimension.key for dimension in self.dimensions))

    def cases(self, key: str) -> list[Dimension]:
        return [dimension for dimension in self.dimensions if dimension.key == key]

    def active(self, params: Mapping[str, Any]) -> list[Dimension]:
        return [dimension for dimension in self.dimensions if self._is_active(dimension, params)]

    def sample(self, pick: Callable[[Dimension], Any], fixed: Mapping[str, Any] = {}) -> dict[str, Any]:
        params = dict(fixed)
        for dimension in self.dimensions:
            if dimension.key not in params and self._is_active(dimension, params):
                params[dimension.key] = pick(dimension)
        return params

    @property
    def size(self) -> int | None:
        """The number of grid points; None if a continuous range can be active."""
        if any(d.size is None and self._count({d.key: d.low}, only=d) for d in self.dimensions):
            return None
        return self._count({})

    def on_grid(self, params: Mapping[str, Any]) -> bool:
        """Return whether some grid point has all of these values."""
        return set(params) <= set(self.keys) and self._count(params) > 0

    def grid(self) -> Iterator[dict[str, Any]]:
        """Yield each point once, with the first key varying slowest."""
        return self._points(self.keys, {})

    def extremes(self, key: str) -> list[Any]:
        """Return every choice and range end that a trial can give this key."""
        values = [value for case in self.cases(key) for value in case.ends]
        started = [self.sample(lambda dimension: dimension.ends[0], entry) for entry in self.start_with]
        if not values or self._count({key: _INACTIVE}) or any(key not in params for params in started):
            values.append(self.settings[key])
        return distinct(values + [entry[key] for entry in self.start_with if key in entry])

    def _is_active(self, dimension: Dimension, params: Mapping[str, Any]) -> bool:
        cleared = params.get(EXCLUSIVE.get(dimension.key, "")) is not None
        return not cleared and dimension.applies({**self.settings, **params})

    def _case(self, key: str, params: Mapping[str, Any]) -> Dimension | None:
        return next((case for case in self.cases(key) if self._is_active(case, params)), None)

    def _points(self, keys: tuple[str, ...], params: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if not keys:
            yield dict(params)
        elif (case := self._case(keys[0], params)) is None:
            yield from self._points(keys[1:], params)
        elif case.size is None:
            raise ValueError(f"{case.key} is a continuous range, which has no grid")
        else:
            for index in range(case.size):
                yield from self._points(keys[1:], params | {case.key: case.value_at(index)})

    def _count(self, wanted: Mapping[str, Any], only: Dimension | None = None) -> int:
        """Count the points with these values. Points that no condition tells apart are counted together."""
        states: Counter[tuple[tuple[str, int], ...]] = Counter({(): 1})
        named = {key: distinct(v for d in self.dimensions for v in d.when.get(key, ())) for key in self.keys}
        for key in self.keys:
            following: Counter[tuple[tuple[str, int], ...]] = Counter()
            for state, count in states.items():
                case = self._case(key, {k: named[k][index] if index >= 0 else _UNNAMED for k, index in state})
                if only is not None and only.key == key and case is not only:
                    continue
                if case is None:
                    if wanted.get(key, _INACTIVE) is _INACTIVE:
                        following[state] += count
                    continue
                hits = [index for index, value in enumerate(named[key]) if case.contains(value)]
                # A continuous range always has a value to spare.
                others = (case.size or len(hits) + 1) - len(hits)
                if key in wanted:
                    hits = [index for index in hits if _same(named[key][index], wanted[key])]
                    others = int(not hits and case.contains(wanted[key]))
                for index in hits:
                    following[(*state, (key, index))] += count
                following[(*state, (key, -1)) if named[key] else state] += count * others
            states = +following
        return states.total()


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
    first = dimensions[0]
    rest = dimensions[1:]
    if first.key in params or first not in space.active(params):
        yield from _extend(space, rest, params, keys, every)
        return
    for value in _ends(first, every) if first.key in keys else first.ends[:1]:
        yield from _extend(space, rest, {**params, first.key: value}, keys, every)


def corners(space: Space, keys: tuple[str, ...] = MEMORY_KEYS) -> list[dict[str, Any]]:
    """Return every combination of these keys' choices and range ends. Other keys take their first value."""
    varied = {*keys, *(key for dimension in space.dimensions if dimension.key in keys for key in dimension.when)}
    for every_choice in (True, False):
        found = list(islice(_extend(space, space.dimensions, {}, varied, every_choice), _MOST_CORNERS))
        if len(found) < _MOST_CORNERS:
            break
    return distinct(found + [space.sample(lambda dimension: dimension.ends[0], entry) for entry in space.start_with])
