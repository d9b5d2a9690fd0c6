"""Screening the settings other than the learning rate: each is varied alone, from the best whole run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from orchestrator.results.ranking import point
from orchestrator.search.points import Points, is_numeric, middle, nearest, rounded
from orchestrator.search.standing import Configuration, Params
from orchestrator.spec.space import Dimension, among, distinct

# A longer list of numbers is screened as a range is: at its ends and in its middle.
_MOST_NUMBERS = 4


@dataclass(frozen=True)
class Variation:
    key: str
    params: Params

    @property
    def change(self) -> str:
        """Text that is equal for the variations that give this setting this value."""
        return point({self.key: self.params[self.key]})


def screened_values(dimension: Dimension) -> list[Any]:
    if dimension.choices and (len(dimension.choices) <= _MOST_NUMBERS or not is_numeric(dimension)):
        return list(dimension.choices)
    return distinct([min(dimension.ends), max(dimension.ends), nearest(dimension, rounded(middle(dimension)))])


class Screening:
    def __init__(self, points: Points, present_values: Params) -> None:
        self._points = points
        self._present_values = present_values
        self._variations: dict[str, list[Variation]] = {}

    def variations(self, reference: Params) -> list[Variation]:
        """Return the points that differ from this one in one setting. The settings take turns."""
        name = point(reference)
        if name not in self._variations:
            by_setting = [self._vary(reference, dimension) for dimension in self._points.space.active(reference)]
            self._variations[name] = [one for turn in zip_longest(*by_setting) for one in turn if one]
        return self._variations[name]

    def _vary(self, reference: Params, dimension: Dimension) -> list[Variation]:
        points = self._points
        key = dimension.key
        if key == "seed" or dimension == points.learning_rates(reference):
            return []
        found = []
        for value in screened_values(dimension):
            if not among(value, [reference[key]]):
                params = points.like(self._present_values | reference | {key: value})
                found.append(
                    Variation(key, points.carried_over(params, reference) or points.with_usual_learning_rate(params))
                )
        return found

    def runs(self, configurations: Sequence[Configuration]) -> list[tuple[Configuration, Variation, Configuration]]:
        """Return each whole run that has not failed, with each of its variations that has run, and that run."""
        by_point = {point(one.params, ["seed"]): one for one in configurations}
        return [
            (reference, variation, by_point[name])
            for reference in configurations
            if reference.is_sound
            for variation in self.variations(reference.params)
            if (name := point(variation.params, ["seed"])) in by_point
        ]
