"""Pausing trials at rungs, and promoting the best.

Settings are taken in rounds. All of a round come to a rung before any goes on, so the order in which they arrive
decides nothing. Every decision follows from the trials' records, so a resumed sweep makes those of an unbroken one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from engine.scores import rung_step
from orchestrator.search.standing import best_by, listed_seeds, merit
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Setting, Trial, settings_of


@dataclass(frozen=True)
class Rung:
    share: float
    """Of a trial's length."""
    one_in: int
    fewest: int
    apart: float = 1
    """Learning rates that differ by less than this factor compete for one place, as long as others are close."""

    def places(self, settings: int) -> int:
        return min(settings, max(self.fewest, math.ceil(settings / self.one_in)))

    def holds(self, trial: Trial) -> bool:
        return trial.waits and max(trial.rungs) == rung_step(self.share, trial.total_steps)


ROUND = 16
# Two complete trials are the fewest that a verdict can compare.
_RUNGS = (Rung(1 / 8, one_in=4, fewest=3, apart=1.4), Rung(3 / 8, one_in=8, fewest=2))
# A trial is judged once this share of its length has passed since its warm-up ended.
_SETTLING = 0.05
# A free place does not go to a setting that has gained less than this share of what the leader has.
_LEAST_GAIN = 0.25
# One that has gained this share is close.
_CLOSE_GAIN = 0.7
# A high rate is noisy until the schedule has brought it down, and then often ends best. So the second place goes to the
# highest rate that is behind by no more than this share, both of the leader's gain and of its cost.
_BOLD_LAG = 0.1
# How far luck alone may set a trial back, for each objective that has rungs. An accuracy moves in steps of one pair:
# this is its standard error on a hundred.
_LUCK = {"eval_loss": 0.0, "eval_bits_per_byte": 0.0, "preference_accuracy": 0.05}


def rungs_of(spec: Spec) -> list[Rung]:
    first, *others = spec.search.objectives
    # The curve that each evaluation measures says little about any other objective.
    if spec.search.pruner != "auto" or others or first.name not in _LUCK or spec.trial_count == 1:
        return []
    settled = max(spec.space.extremes("optimizer.warmup")) + _SETTLING
    # Of two rungs that a long warm-up pushes together, the stricter stays.
    moved = {max(rung.share, settled): rung for rung in _RUNGS}
    return [replace(rung, share=share) for share, rung in moved.items() if share < 1]


class Ladder:
    """With no rungs, it pauses nothing and lets any trial go on that an earlier run has paused."""

    def __init__(self, spec: Spec) -> None:
        self._space, self._objectives, self.rungs = spec.space, spec.search.objectives, rungs_of(spec)

    def ahead(self, trial: Trial) -> list[float]:
        """The shares of its length at which it has yet to be judged."""
        passed = trial.promoted_at
        return [rung.share for rung in self.rungs if not passed or rung_step(rung.share, trial.total_steps) > passed]

    def promotions(self, trials: Sequence[Trial], more_to_come: bool) -> list[Trial]:
        """The waiting trials that are to go on now."""
        settings = settings_of(trials)
        due = [trial for setting in settings for trial in setting if trial.waits and self._is_owed(trial, setting)]
        for start in range(0, len(settings), ROUND):
            if not due and (not more_to_come or self._is_full(settings[start:])):
                due = self._decide(settings[: start + ROUND], start)
        stranded = not more_to_come and all(trial.waits or trial.state in ("pruned", "failed") for trial in trials)
        return self._last_hope(settings) if stranded and not due else due

    def contenders(self, trials: Sequence[Trial]) -> set[int]:
        """The waiting trials that have a place so far. Only these need a checkpoint."""
        settings = settings_of(trials)
        return {
            trial.number
            for start in range(0, len(settings), ROUND)
            for rung in self.rungs
            for trial in self._placed(rung, settings[: start + ROUND], start, ROUND)
        }

    def work(self, trials: int) -> float:
        """How many whole trainings this many trials should take."""
        if not self.rungs:
            return trials
        seeds = max((len(case.choices or ()) for case in self._space.cases("seed")), default=0) or 1
        whole, rest = divmod(math.ceil(trials / seeds), ROUND)
        shares = [rung.share for rung in self.rungs] + [1]
        later = (
            (whole * rung.places(ROUND) + rung.places(rest)) * (until - rung.share)
            for rung, until in zip(self.rungs, shares[1:], strict=True)
        )
        return trials * shares[0] + seeds * sum(later)

    def seconds_owed(self, trials: Sequence[Trial]) -> float:
        """What the promotions of the open round will take on one device, beyond one whole training."""
        timed = [trial for trial in trials if trial.seconds and trial.share_done]
        if not self.rungs or not timed:
            return 0
        settings = settings_of(trials)
        latest = [trial for setting in settings[len(settings) // ROUND * ROUND :] for trial in setting if trial.waits]
        owed = self.work(len(latest)) - sum(trial.share_done for trial in latest)
        return max(0, owed - 1) * sum(trial.seconds for trial in timed) / sum(trial.share_done for trial in timed)

    def _is_owed(self, trial: Trial, setting: Setting) -> bool:
        """Its rung is not one of today's, or another seed of its setting has gone past it."""
        step = max(trial.rungs)
        ahead = (other.start_with or other.state == "complete" or other.promoted_at >= step for other in setting)
        return not any(rung.holds(trial) for rung in self.rungs) or any(ahead)

    def _is_full(self, settings: Sequence[Setting]) -> bool:
        """Whether the round that begins with the first of these has all of its trials."""
        last = settings[-1]
        whole = len(last) >= len(listed_seeds(self._space, last[0].params)) or all(trial.failure for trial in last)
        return len(settings) - 1 + whole >= ROUND

    def _decide(self, settings: Sequence[Setting], start: int) -> list[Trial]:
        """For the round that begins at `start`, and is the last of these settings."""
        moving = [trial for setting in settings[start:] for trial in setting if not trial.finished and not trial.waits]
        for rung in self.rungs:
            if any(best_by(trial, rung.share) is None for trial in moving):
                break
            if placed := list(self._placed(rung, settings, start, len(settings) - start)):
                return placed
        return []

    def _placed(self, rung: Rung, settings: Sequence[Setting], start: int, size: int) -> Iterator[Trial]:
        """A setting needs a place in its round of `size`, and among all rounds so far. A failure gives up its place."""
        if not any(rung.holds(trial) for setting in settings[start:] for trial in setting):
            return
        costs = {index: cost for index, setting in enumerate(settings) if (cost := _mean(setting, rung)) is not None}
        if not (order := sorted(costs, key=costs.__getitem__)):
            return
        leader = costs[order[0]], settings[order[0]]
        rates = {index: settings[index][0].config.optimizer.lr for index in order}
        close = {index: rate for index, rate in rates.items() if costs[index] <= self._bar(*leader, _CLOSE_GAIN)}
        most = min(self._bar(*leader, 1 - _BOLD_LAG), leader[0] + _BOLD_LAG * abs(leader[0]))
        bold = [index for index in order if costs[index] <= most]
        first = order[0], max(bold, key=rates.__getitem__)
        order = list(dict.fromkeys([*first, *_unlike(close, rung.apart), *order]))[: rung.places(start + size)]
        for index in [index for index in order if index >= start][: rung.places(size)]:
            stopped = any(trial.state == "pruned" for trial in settings[index])
            if not stopped and costs[index] <= self._bar(*leader, _LEAST_GAIN):
                yield from filter(rung.holds, settings[index])

    def _bar(self, least: float, leader: Setting, gain: float) -> float:
        """The cost of a setting that has gained this share of what the leader has."""
        name = self._objectives[0].name
        bases = (trial.metrics[f"base_{name}"] for trial in leader if f"base_{name}" in trial.metrics)
        untrained = 0.5 if name == "preference_accuracy" else next(bases, math.inf)
        return least + max(_LUCK[name], (1 - gain) * (untrained - least)) if untrained > least else math.inf

    def _last_hope(self, settings: Sequence[Setting]) -> list[Trial]:
        """When the places are held by trials that were pruned for good, the sweep must still end with an adapter."""
        waiting = [own for setting in settings if (own := [trial for trial in setting if trial.waits])]
        merits = {index: found.order for index, own in enumerate(waiting) if (found := merit(own, self._objectives))}
        return waiting[min(merits, key=merits.__getitem__)] if merits else []


def _unlike(rates: dict[int, float], apart: float) -> list[int]:
    """The first at each rate. The rate that leads early is often not the one that ends best."""
    kept: list[int] = []
    for index, rate in rates.items():
        if not any(1 / apart < rate / rates[other] < apart for other in kept):
            kept.append(index)
    return kept


def _mean(setting: Setting, rung: Rung) -> float | None:
    costs = [cost for trial in setting if not trial.failure and (cost := best_by(trial, rung.share)) is not None]
    return fmean(costs) if costs else None
