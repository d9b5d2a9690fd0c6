"""Choosing the learning rate, by whole runs on each side of the best one.

No rung can choose it. The learning rate that leads early is too high in some tasks, such as reinforcement learning that
collapses later, and too low in others, such as a long run under a decaying schedule.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from orchestrator.search.points import Points, are_alike
from orchestrator.search.standing import Configuration, Params, best_of, noise_of
from orchestrator.spec.objectives import Objective

STRIDE = 2.0
UP, DOWN = 1, -1
# A worse run closes a side only if it is at most this factor away, or the space has nothing in between.
_REACH = 3.0
# A learning rate within this factor of one that has run is not worth a run of its own.
_LEAST_STEP = 1.15
# In units of the noise: a difference that is plain to see, and one that shows a run to have broken down.
_FAR = 8
_COLLAPSED = 50
# A range that begins at 0 is searched down to this share of its top.
_LOWEST_SHARE = 1e-4
_FEWEST_TO_BRACKET = 3
_MOST_FAILED_STARTS = 3
_TOO_HIGH = ("nonfinite", "divergence", "loss_collapse")


class Bracket:
    """The whole runs that have the settings of `centre` at any learning rate, and the learning rates to try next."""

    def __init__(
        self, centre: Configuration, configurations: Sequence[Configuration], points: Points, objective: Objective
    ) -> None:
        self.centre = centre
        self._points = points
        self._objective = objective
        settings = points.other_settings(centre.params)
        self._runs = {
            learning_rate: one
            for one in configurations
            if one.is_whole
            and (learning_rate := points.learning_rate(one.params))
            and points.other_settings(one.params) == settings
        }
        self._ended = {learning_rate: one for learning_rate, one in self._runs.items() if not one.is_moving}
        self.learning_rate: float = centre.params[points.key]

    def needed(self) -> list[Params]:
        """Return the runs that the bracket needs to be closed. Some of them may be under way."""
        if not self.centre.is_sound:
            wanted = self._below_failures()
        elif self._is_flat():
            wanted = self._beyond_ends()
        else:
            wanted = [found for side in self._sides() if (found := self._open_side(side))] or self._check()
        return [self._points.at(self.centre.params, learning_rate) for learning_rate in wanted]

    def spare(self) -> Iterator[Params]:
        """Yield runs that may be needed next, for a device that would otherwise wait."""
        for side in self._sides():
            if not self.neighbour(side) and (further := self._step(self._end(self._runs, side), side)):
                yield self._points.at(self.centre.params, further)
        yield from self.finer()

    def finer(self) -> Iterator[Params]:
        """Yield the runs halfway between the best learning rate and each neighbour, the better neighbour's first."""
        for side in sorted(self._sides(), key=self._rise):
            between = self._between(side)
            if between:
                yield self._points.at(self.centre.params, between)

    def neighbour(self, side: int) -> float | None:
        """Return the nearest learning rate on this side whose run has ended."""
        beyond = (other for other in self._ended if (other - self.learning_rate) * side > 0)
        return min(beyond, key=lambda other: other * side, default=None)

    def _curves(self) -> list[list[float]]:
        """Return the best run's costs in the order of their steps, for each of its seeds."""
        curves = (trial.scores or trial.evaluations for trial in self.centre.trials if trial.state == "complete")
        return [[curve[step] for step in sorted(curve)] for curve in curves if curve]

    def _fall(self) -> float:
        """Return how far the best run's last evaluation is behind its best one."""
        return fmean([curve[-1] - min(curve) for curve in self._curves()] or [0])

    def _keeps_best_step(self) -> bool:
        return any("best_step" in trial.metrics for trial in self.centre.trials)

    def _sides(self) -> tuple[int, int]:
        """Return the likelier side first. That is the lower one if the run lost its gains, as in a collapse."""
        if self.centre.is_complete and not self._keeps_best_step() and self._fall() > _FAR * self._noise():
            return DOWN, UP
        return UP, DOWN

    def _end(self, runs: dict[float, Configuration], side: int) -> float:
        return max(runs, key=lambda learning_rate: learning_rate * side)

    def _step(self, start: float, side: int, stride: float = STRIDE) -> float | None:
        """Return the learning rate a stride from this one, or the next choice. Return None at the end of the range."""
        dimension = self._points.learning_rates(self.centre.params)
        assert dimension
        wanted = start * stride**side
        if dimension.choices:
            beyond = (choice for choice in dimension.choices if choice > 0 and (choice - start) * side > 0)
            return min(beyond, key=lambda choice: abs(math.log(choice / wanted)), default=None)
        if dimension.step:
            wanted = start + side * max(abs(wanted - start), dimension.step)
        found = self._points.learning_rate(self._points.at(self.centre.params, wanted))
        if not found or (found / start) ** side < _LEAST_STEP:
            return None
        return found if dimension.low > 0 or found > _LOWEST_SHARE * dimension.high else None

    def _open_side(self, side: int) -> float | None:
        """Return the learning rate that has to run before this side is closed."""
        neighbour = self.neighbour(side)
        if neighbour and (neighbour / self.learning_rate) ** side <= _REACH:
            return None
        under_way = (other for other in self._runs if 1 < (other / self.learning_rate) ** side <= _REACH)
        wanted = next(under_way, None) or self._step(self.learning_rate, side)
        if wanted and neighbour and (wanted - neighbour) * side >= 0:
            return None
        return wanted

    def _cost_above_centre(self, run: Configuration) -> float:
        if not run.is_complete or not self.centre.is_complete:
            return math.inf
        return fmean(run.costs(self._objective)) - fmean(self.centre.costs(self._objective))

    def _rise(self, side: int) -> float:
        """Return how much worse the neighbour on this side is."""
        neighbour = self.neighbour(side)
        return self._cost_above_centre(self._ended[neighbour]) if neighbour else math.inf

    def _noise(self) -> float:
        return noise_of(self.centre.costs(self._objective))

    def _is_flat(self) -> bool:
        """Return whether the runs are all equal within the noise, and are only two or have learned nothing."""
        if len(self._ended) < 2 or not self.centre.is_complete:
            return False
        noise = self._noise()
        if any(self._cost_above_centre(run) > noise for run in self._ended.values()):
            return False
        keys = [run.key(self._objective) for run in self._ended.values()]
        losses = [key.loss for key in keys]
        if len({key.costs[0] for key in keys}) == 1 and max(losses) - min(losses) > noise_of([min(losses)]):
            return False  # the loss breaks the tie
        return len(self._ended) == 2 or all(curve[0] - min(curve) <= _FAR * noise for curve in self._curves())

    def _beyond_ends(self) -> list[float]:
        """Return the next learning rates outside a flat stretch. The wider it is, the longer the stride."""
        stride = max(STRIDE, max(self._ended) / min(self._ended))
        sides = sorted(
            self._sides(), key=lambda side: self._cost_above_centre(self._ended[self._end(self._ended, side)])
        )
        steps = (self._step(self._end(self._ended, side), side, stride) for side in sides)
        return [found for found in steps if found]

    def _below_failures(self) -> list[float]:
        """Return a much lower learning rate, if every run so far has failed in a way that a high one causes."""
        failures = [trial.failure for run in self._ended.values() for trial in run.trials]
        if len(self._ended) >= _MOST_FAILED_STARTS or not all(one and one.mode in _TOO_HIGH for one in failures):
            return []
        lower = self._step(min(self._ended), DOWN, STRIDE ** (1 + len(self._ended)))
        return [lower] if lower else []

    def _between(self, side: int) -> float | None:
        """Return the learning rate halfway to the nearest run on this side, if the space has a new one there."""
        ordered = sorted(self._runs)
        for low, high in pairwise(ordered):
            if (low if side == UP else high) == self.learning_rate:
                found = self._points.at(self.centre.params, math.sqrt(low * high))[self._points.key]
                return found if low * _LEAST_STEP < found < high / _LEAST_STEP else None
        return None

    def _check(self) -> list[float]:
        """Return one more run if the bracket closed at once, and leaves a doubt."""
        if not self.centre.is_complete or len(self._runs) > _FEWEST_TO_BRACKET:
            return []
        # A score that was only a passing peak may be luck, and a lower learning rate is steadier.
        lowest = min(self._ended)
        lower = self._step(lowest, DOWN)
        doubt = self._fall() if self._keeps_best_step() else 0
        if lower and doubt > max(self._noise(), self._cost_above_centre(self._ended[lowest])):
            return [lower]
        # Around a sharp optimum, half a stride matters. A collapse next door says nothing of its sharpness.
        rises = (self._rise(side) for side in (UP, DOWN))
        if sum(rise for rise in rises if rise < _COLLAPSED * self._noise()) <= _FAR * self._noise():
            return []
        side = min(self._sides(), key=self._rise)
        between = self._between(side)
        return [between] if between else []


def bracket_of(
    centre: Configuration, configurations: Sequence[Configuration], points: Points, objective: Objective
) -> Bracket | None:
    """Return the bracket that settles this configuration's learning rate, or None if that is not swept.

    Other settings are screened at the best learning rate. One that then wins inherits the bracket that found it.
    """
    if not points.learning_rates(centre.params) or not points.learning_rate(centre.params):
        return None
    lines: dict[str, list[Configuration]] = {}
    for one in configurations:
        if one.is_whole and points.learning_rate(one.params):
            lines.setdefault(points.other_settings(one.params), []).append(one)
    own = lines.pop(points.other_settings(centre.params))
    for line in lines.values() if len(own) == 1 else ():
        best = best_of(line, objective)
        if best and len(line) > 1 and points.share_learning_rate(centre.params, best.params):
            inherited = Bracket(best, line, points, objective)
            if not inherited.needed():
                return inherited
    return Bracket(centre, own, points, objective)


def is_new_learning_rate(
    params: Params, configurations: Sequence[Configuration], points: Points, objective: Objective
) -> bool:
    """Return whether only a whole run can judge this point: none has a like learning rate, or has ruled its own out."""
    whole = [one for one in configurations if one.is_whole]
    if any(points.share_learning_rate(params, one.params) for one in whole if one.is_sound):
        return False
    best = best_of(whole, objective)
    own = points.learning_rate(params)
    carried = best and points.carried_over(params, best.params)
    if not best or not own or not carried:
        return True
    low, high = sorted((own, carried[points.key]))
    noise = noise_of(best.costs(objective))
    evidence = 0
    for one in whole:
        theirs = points.carried_over(params, one.params)
        if one is best or one.is_moving or not theirs:
            continue
        is_between = low < theirs[points.key] < high or are_alike(own, theirs[points.key])
        is_worse = not one.is_complete or fmean(one.costs(objective)) > fmean(best.costs(objective)) + noise
        if is_between and is_worse:
            # A run that differs in other settings too may be worse because of those, so it takes two of them.
            evidence += 1 if points.changed(one.params, best.params) else 2
    return evidence < 2
