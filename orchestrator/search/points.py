"""Making one point of the space from another: the nearest one, or the same at another learning rate."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.results.ranking import point
from orchestrator.search.standing import Params, differing
from orchestrator.spec.schema import Spec
from orchestrator.spec.space import Dimension

UsualLearningRate = Callable[[Params], float | None]
"""Gives the learning rate that usually suits a point, or None where nothing is known."""

# Learning rates that differ by less than this factor tell the same about the learning rate.
_ALIKE = 1.45
# A learning rate that suits one value of these says nothing about another.
_OWN_LEARNING_RATE = {"optimizer.name", "adapter.method", "train.loss"}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_numeric(dimension: Dimension) -> bool:
    return all(map(_is_number, dimension.ends))


def middle(dimension: Dimension) -> float:
    low = min(dimension.ends)
    high = max(dimension.ends)
    return math.sqrt(low * high) if low > 0 else (low + high) / 2


def nearest(dimension: Dimension, wanted: Any) -> Any:
    """Return the value of this dimension that is most like the wanted one, or else its middle or first choice."""
    if dimension.contains(wanted):
        return list(wanted) if isinstance(wanted, tuple) else wanted
    if not is_numeric(dimension) or not _is_number(wanted):
        if dimension.choices:
            return dimension.choices[0]
        return nearest(dimension, middle(dimension))
    if dimension.choices:
        scale = math.log if min(wanted, *dimension.choices) > 0 else float
        return min(dimension.choices, key=lambda choice: abs(scale(choice) - scale(wanted)))
    inside = min(max(wanted, dimension.low), dimension.high)
    if dimension.size is None:
        return inside
    return dimension.value_at(round((inside - dimension.low) / (dimension.step or 1)))


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def are_alike(one: float, other: float) -> bool:
    return 1 / _ALIKE < one / other < _ALIKE


class Points:
    def __init__(self, spec: Spec, usual_learning_rate: UsualLearningRate) -> None:
        self.space = spec.space
        # The learning rate changes neither memory nor speed, so to those it is a setting like any other.
        ranks_resources = all(objective.metric.is_resource for objective in spec.search.objectives)
        self.key = "" if ranks_resources else spec.learning_rate_key
        self._ask_usual = usual_learning_rate
        self._usual_by_point: dict[str, float | None] = {}

    def like(self, values: Mapping[str, Any]) -> Params:
        """Return the point that is most like these values."""
        return self.space.sample(lambda dimension: nearest(dimension, values.get(dimension.key)))

    def learning_rates(self, params: Params) -> Dimension | None:
        """Return the learning rates that this point may have, if they are swept."""
        for dimension in self.space.active(params):
            if dimension.key == self.key and is_numeric(dimension) and max(dimension.ends) > 0:
                return dimension
        return None

    def learning_rate(self, params: Params) -> float | None:
        """Return the point's learning rate, if it is swept and above 0."""
        value = params.get(self.key)
        return value if _is_number(value) and value and value > 0 else None

    def at(self, params: Params, learning_rate: float) -> Params:
        """Return this point at the nearest learning rate that the space has, to two digits where it is free to."""
        dimension = self.learning_rates(params)
        assert dimension
        if dimension.size is None:
            learning_rate = rounded(learning_rate)
        return self.like(params | {self.key: nearest(dimension, learning_rate)})

    def other_settings(self, params: Params) -> str:
        """Return text that is equal for points that differ only in the learning rate and the seed."""
        return point(params, [self.key, "seed"])

    def changed(self, params: Params, reference: Params) -> set[str]:
        """Return the settings other than the learning rate in which the two differ."""
        return differing(params, reference) - {self.key}

    def _usual(self, params: Params) -> float | None:
        name = self.other_settings(params)
        if name not in self._usual_by_point:
            self._usual_by_point[name] = self._ask_usual(params)
        return self._usual_by_point[name]

    def with_usual_learning_rate(self, params: Params) -> Params:
        """Return this point at the learning rate that usually suits it, or else in the middle of their range."""
        dimension = self.learning_rates(params)
        if not dimension:
            return params
        usual = self._usual(params)
        if usual and usual == params[self.key]:  # the user's own, which is not rounded
            return params
        return self.at(params, usual or middle(dimension))

    def scale(self, params: Params, reference: Params) -> float | None:
        """Return how many times the reference's learning rate suits this point, or None if that says nothing of it."""
        own = self._usual(params)
        theirs = self._usual(reference)
        if self.learning_rates(params) != self.learning_rates(reference):
            return None
        if own and theirs:
            return own / theirs
        return None if self.changed(params, reference) & _OWN_LEARNING_RATE else 1

    def carried_over(self, params: Params, reference: Params) -> Params | None:
        """Return this point at the learning rate that matches the reference's, or None if none is known to."""
        learning_rate = self.learning_rate(reference)
        if not self.learning_rates(params) and not self.learning_rates(reference):
            return params
        scale = self.scale(params, reference)
        if not scale or not learning_rate:
            return None
        if scale == 1:
            return self.like(params | {self.key: learning_rate})
        return self.at(params, learning_rate * scale)

    def share_learning_rate(self, params: Params, reference: Params) -> bool:
        """Return whether the two have matching learning rates, so that short runs of them can be compared."""
        carried = self.carried_over(params, reference)
        if carried is None:
            return False
        own = self.learning_rate(params)
        matching = self.learning_rate(carried)
        if not own or not matching:
            return own == matching
        return are_alike(own, matching)
