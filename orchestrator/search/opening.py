"""A sweep's first trials: settings that are known to be good, and then a bracket around the best learning rate."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from engine.config import TrialConfig
from orchestrator.search.standing import FAILED, merits
from orchestrator.spec.rates import known_rate
from orchestrator.spec.schema import Spec
from orchestrator.spec.space import Dimension
from orchestrator.store.records import Setting, point

Params = dict[str, Any]
Measure = Callable[[TrialConfig], tuple[int, int]]
"""The hidden size of a trial's model, and its number of steps."""

RATE = "optimizer.lr"
_STRIDE, _FAR = 2.5, 4
_KNOWN = {"adapter.targets": "all", "adapter.rank": 64}
_TOO_FAST = ("nonfinite", "divergence", "loss_collapse")


def nearest(dimension: Dimension, wanted: Any) -> Any:
    """The value of this dimension that is most like the wanted one. With none that is, its middle or first choice."""
    if dimension.contains(wanted):
        return list(wanted) if isinstance(wanted, tuple) else wanted
    if not all(type(value) in (int, float) for value in (*dimension.ends, wanted)):
        return dimension.choices[0] if dimension.choices else nearest(dimension, _middle(dimension))
    if dimension.choices:
        scale = math.log if min(wanted, *dimension.choices) > 0 else float
        return min(dimension.choices, key=lambda choice: abs(scale(choice) - scale(wanted)))
    inside = min(max(wanted, dimension.low), dimension.high)
    if dimension.size is None:
        return inside
    return dimension.value_at(round((inside - dimension.low) / (dimension.step or 1)))


def _middle(dimension: Dimension) -> float:
    low, high = min(dimension.ends), max(dimension.ends)
    return math.sqrt(low * high) if low > 0 else (low + high) / 2


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


class Opening:
    def __init__(self, spec: Spec, measure: Measure, favourites: Sequence[Mapping[str, Any]]) -> None:
        """`favourites` are the settings that did best in earlier sweeps."""
        self._spec, self._space, self._measure = spec, spec.space, measure
        self._starts = [self._like(values) for values in favourites] or [self._known()]

    def _like(self, values: Mapping[str, Any]) -> Params:
        return self._space.sample(lambda dimension: nearest(dimension, values.get(dimension.key)))

    def _known(self) -> Params:
        """All layers at a high rank, the spec's own values for the rest, and the rate that goes with them."""
        values = self._space.settings | _KNOWN
        params = self._like(values)
        if not (rates := self._rates(params)):
            return params
        return self._like(values | {RATE: _rounded(self._known_rate(params) or _middle(rates))})

    def _rates(self, params: Params) -> Dimension | None:
        return next((dimension for dimension in self._space.active(params) if dimension.key == RATE), None)

    def _known_rate(self, params: Params) -> float | None:
        config = self._spec.trial(params)
        return known_rate(config, *self._measure(config))

    def _line(self, settings: Sequence[Setting]) -> list[Setting]:
        """Those that are the first start at some rate."""
        start = point(self._starts[0], [RATE, "seed"])
        return [s for s in settings if RATE in s[0].params and point(s[0].params, [RATE, "seed"]) == start]

    def _best_rate(self, line: Sequence[Setting]) -> float | None:
        found = zip(merits(line, self._spec.search.objectives), line, strict=True)
        ran = [(own.order, setting[0].params[RATE]) for own, setting in found if own and own.reach != FAILED]
        return min(ran)[1] if ran else None

    def points(self, settings: Sequence[Setting]) -> Iterator[Params]:
        """What is worth trying now, most wanted first. Once all have been tried, the best rate has both neighbours."""
        yield from self._starts
        start, line = self._starts[0], self._line(settings)
        modes = [setting[0].failure.mode for setting in line if setting[0].failure]
        best = self._best_rate(line)
        if not (rates := self._rates(start)) or (best is None and (len(modes) > 1 or set(modes) - set(_TOO_FAST))):
            return  # no rate will mend these settings
        centre, tried = best or start[RATE], [setting[0].params[RATE] for setting in line]
        for side in (-1,) if best is None and modes else (1, -1):
            if not any(1 < (rate / centre) ** side <= _STRIDE**2 for rate in tried):
                # Where the choices lie far apart, one stride may not leave this one.
                strides = (nearest(rates, _rounded(centre * _STRIDE ** (side * count))) for count in range(1, 9))
                yield self._like(start | {RATE: next((rate for rate in strides if rate != centre), centre)})

    def _centre(self, params: Params, settings: Sequence[Setting]) -> float | None:
        """The bracket's best rate, as it carries over to this point. None where it says nothing about it."""
        start, rates = self._starts[0], self._rates(params)
        if not rates or rates != self._rates(start) or not (best := self._best_rate(self._line(settings))):
            return None
        own, usual = self._known_rate(params), self._known_rate(start)
        if own and usual:
            return best * own / usual
        unlike = any(params.get(key) != start.get(key) for key in ("optimizer.name", "adapter.method", "train.loss"))
        return None if unlike else best

    def near_best(self, params: Params, settings: Sequence[Setting]) -> Params:
        """This point, with the whole range of rates squeezed into the bracket."""
        rates, centre = self._rates(params), self._centre(params, settings)
        if not rates or not centre or (low := min(rates.ends)) == (high := max(rates.ends)):
            return params
        place = 2 * math.log(params[RATE] / low) / math.log(high / low) - 1
        return self._like(params | {RATE: _rounded(centre * _STRIDE**place)})

    def not_ruled_out(self, params: Params, settings: Sequence[Setting], seed: int) -> Params:
        """This point, with a random rate from the bracket if its own lies well outside it."""
        centre = self._centre(params, settings)
        if not centre or 1 / _FAR < params[RATE] / centre < _FAR:
            return params
        return self._like(params | {RATE: _rounded(centre * _STRIDE ** random.Random(seed).uniform(-1, 1))})
