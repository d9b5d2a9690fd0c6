"""A sweep's first trials: settings that are known to be good, and then a bracket around the best learning rate."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.errors import InputError
from orchestrator.results.ranking import FAILED, SeedGroup, order_of, point, rank_key, seed_groups
from orchestrator.search.standing import sampler_keys
from orchestrator.spec.objectives import Objective
from orchestrator.spec.problems import suggestion
from orchestrator.spec.schema import Spec
from orchestrator.spec.space import Dimension
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import Trial
from orchestrator.store.store import Store

_FAVOURITES_EACH = 2


Params = dict[str, Any]

_STRIDE = 2.5
_FAR = 4
_KNOWN = {"adapter.targets": "all", "adapter.rank": 64}
_TOO_FAST = ("nonfinite", "divergence", "loss_collapse")

UsualLearningRate = Callable[[Params], float | None]
"""Gives the learning rate that usually suits a point, or None where nothing is known."""


@dataclass
class PriorSweeps:
    """What the sweeps in `search.learn_from` teach a new one."""

    favourites: list[Params] = field(default_factory=list)
    """The best settings, which are tried first."""
    laggards: list[Params] = field(default_factory=list)
    """The worse half, and the failures."""
    outcomes: list[tuple[Params, bool]] = field(default_factory=list)
    """Every setting, and whether it failed."""

    def learn(self, trials: Sequence[Trial], objectives: Sequence[Objective]) -> None:
        """Add an earlier sweep. Its data differed, so only the order of its trials counts."""
        groups = [group for group in seed_groups(trials) if rank_key(group, objectives)]
        groups.sort(key=lambda group: order_of(group, objectives))
        favourites = []
        for place, group in enumerate(groups):
            values = group[0].config.flat() | group[0].params
            has_failed = all(trial.failure for trial in group if rank_key([trial], objectives))
            self.outcomes.append((values, has_failed))
            if has_failed or 2 * place >= len(groups):
                self.laggards.append(values)
            elif any(trial.state == "complete" for trial in group):
                favourites.append(values)
        self.favourites += favourites[:_FAVOURITES_EACH]


def nearest(dimension: Dimension, wanted: Any) -> Any:
    """Return the value of this dimension that is most like the wanted one.

    With none that is, its middle or first choice.
    """
    if dimension.contains(wanted):
        return list(wanted) if isinstance(wanted, tuple) else wanted
    if not all(type(value) in (int, float) for value in (*dimension.ends, wanted)):
        if dimension.choices:
            return dimension.choices[0]
        return nearest(dimension, _middle(dimension))
    if dimension.choices:
        scale = math.log if min(wanted, *dimension.choices) > 0 else float
        return min(dimension.choices, key=lambda choice: abs(scale(choice) - scale(wanted)))
    inside = min(max(wanted, dimension.low), dimension.high)
    if dimension.size is None:
        return inside
    return dimension.value_at(round((inside - dimension.low) / (dimension.step or 1)))


def _middle(dimension: Dimension) -> float:
    low = min(dimension.ends)
    high = max(dimension.ends)
    return math.sqrt(low * high) if low > 0 else (low + high) / 2


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


class WarmStart:
    def __init__(self, spec: Spec, usual_learning_rate: UsualLearningRate, favourites: Sequence[Params]) -> None:
        """`favourites` are the configurations that did best in earlier sweeps."""
        self._spec = spec
        self._space = spec.space
        self._key = spec.learning_rate_key
        self._usual_learning_rate = usual_learning_rate
        self._starts = [self._like(values) for values in favourites] or [self._known()]

    def _like(self, values: Mapping[str, Any]) -> Params:
        return self._space.sample(lambda dimension: nearest(dimension, values.get(dimension.key)))

    def _known(self) -> Params:
        """Return all layers at a high rank, the spec's own values for the rest, and the rate that goes with them."""
        values = self._spec.present_values() | _KNOWN
        params = self._like(values)
        rates = self._learning_rates(params)
        if not rates:
            return params
        return self._like(values | {self._key: _rounded(self._usual_learning_rate(params) or _middle(rates))})

    def _learning_rates(self, params: Params) -> Dimension | None:
        return next((dimension for dimension in self._space.active(params) if dimension.key == self._key), None)

    def _line(self, groups: Sequence[SeedGroup]) -> list[SeedGroup]:
        """Return the groups that are the first start at some learning rate."""
        start = point(self._starts[0], [self._key, "seed"])
        return [s for s in groups if self._key in s[0].params and point(s[0].params, [self._key, "seed"]) == start]

    def _best_learning_rate(self, line: Sequence[SeedGroup]) -> float | None:
        found = zip(sampler_keys(line, self._spec.search.objectives), line, strict=True)
        ran = [(own.order, group[0].params[self._key]) for own, group in found if own and own.reach != FAILED]
        return min(ran)[1] if ran else None

    def points(self, groups: Sequence[SeedGroup]) -> Iterator[Params]:
        """Yield what is worth trying now, most wanted first.

        Once all have been tried, the best rate has both neighbours.
        """
        yield from self._starts
        start = self._starts[0]
        line = self._line(groups)
        modes = [group[0].failure.mode for group in line if group[0].failure]
        best = self._best_learning_rate(line)
        rates = self._learning_rates(start)
        if not rates or (best is None and (len(modes) > 1 or set(modes) - set(_TOO_FAST))):
            return  # no rate will mend these settings
        centre = best or start[self._key]
        tried = [group[0].params[self._key] for group in line]
        for side in (-1,) if best is None and modes else (1, -1):
            if not any(1 < (rate / centre) ** side <= _STRIDE**2 for rate in tried):
                # Where the choices lie far apart, one stride may not leave this one.
                strides = (nearest(rates, _rounded(centre * _STRIDE ** (side * count))) for count in range(1, 9))
                yield self._like(start | {self._key: next((rate for rate in strides if rate != centre), centre)})

    def _centre(self, params: Params, groups: Sequence[SeedGroup]) -> float | None:
        """Return the bracket's best rate, as it carries over to this point.

        Return None where it says nothing about it.
        """
        start = self._starts[0]
        rates = self._learning_rates(params)
        if (
            not rates
            or rates != self._learning_rates(start)
            or not (best := self._best_learning_rate(self._line(groups)))
        ):
            return None
        own = self._usual_learning_rate(params)
        usual = self._usual_learning_rate(start)
        if own and usual:
            return best * own / usual
        unlike = any(params.get(key) != start.get(key) for key in ("optimizer.name", "adapter.method", "train.loss"))
        return None if unlike else best

    def near_best(self, params: Params, groups: Sequence[SeedGroup]) -> Params:
        """Return this point, with the whole range of rates squeezed into the bracket."""
        rates = self._learning_rates(params)
        centre = self._centre(params, groups)
        if not rates or not centre or (low := min(rates.ends)) == (high := max(rates.ends)):
            return params
        place = 2 * math.log(params[self._key] / low) / math.log(high / low) - 1
        return self._like(params | {self._key: _rounded(centre * _STRIDE**place)})

    def not_ruled_out(self, params: Params, groups: Sequence[SeedGroup], seed: int) -> Params:
        """Return this point, with a random rate from the bracket if its own lies well outside it."""
        centre = self._centre(params, groups)
        if not centre or 1 / _FAR < params[self._key] / centre < _FAR:
            return params
        return self._like(params | {self._key: _rounded(centre * _STRIDE ** random.Random(seed).uniform(-1, 1))})


def read_prior_sweeps(spec: Spec, store: Store) -> PriorSweeps:
    prior = PriorSweeps()
    for name in dict.fromkeys(spec.search.learn_from):
        if name not in (others := [other for other in store.names() if other != spec.name]):
            hint = suggestion(name, others) if others else "it has no other sweep"
            raise InputError(f"search.learn_from: {name!r} is not an earlier sweep in {store.root}; {hint}")
        prior.learn(read_trials(store, name), store.info(name).objectives)
    return prior
