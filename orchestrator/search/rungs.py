"""`search.pruner: auto`: pausing trials at rungs, and promoting the best.

Configurations are taken in rounds. All of a round come to a rung before any goes on, so the order in which they arrive
decides nothing. Every decision follows from the trials' records, so a resumed sweep makes those of an unbroken one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import get_args

from engine.scores import MonitorMetric, rung_step
from orchestrator.metrics.table import METRICS
from orchestrator.results.ranking import SeedGroup, order_of, seed_groups
from orchestrator.search.promotion import Contest, Entrant, is_worth_a_place, promotion_order, promotion_order_by_score
from orchestrator.search.standing import best_by, listed_seeds
from orchestrator.spec.objectives import monitor_metric
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial


@dataclass(frozen=True)
class Rung:
    share: float
    """Of a trial's length."""
    one_in: int
    fewest: int
    apart: float = 1
    """Learning rates that differ by less than this factor compete for one place, as long as others are close."""
    is_scored: bool = False
    """The objective judges the trials here, and is not the curve that each evaluation measures."""

    def places(self, configurations: int) -> int:
        return min(configurations, max(self.fewest, math.ceil(configurations / self.one_in)))

    def holds(self, trial: Trial) -> bool:
        return trial.at_rung and max(trial.rungs) == rung_step(self.share, trial.total_steps)

    def mean_cost(self, group: SeedGroup) -> float | None:
        """Return the mean cost of the seeds that have come this far and not failed, if any have."""
        found = (best_by(trial, self.share) for trial in group if not trial.failure)
        known = [cost for cost in found if cost is not None]
        return fmean(known) if known else None

    def mean_score(self, group: SeedGroup) -> float | None:
        found = (
            trial.rung_scores.get(rung_step(self.share, trial.total_steps)) for trial in group if not trial.failure
        )
        known = [cost for cost in found if cost is not None]
        return fmean(known) if known else None


ROUND = 16
# Two complete trials are the fewest that a verdict can compare.
_RUNGS = (Rung(1 / 8, one_in=4, fewest=3, apart=1.4), Rung(3 / 8, one_in=8, fewest=2))
# Early scores are flat, and generating them for every trial would cost more than the training. So the loss judges
# first. The second rung is where a trial generates answers anyway.
_GENERATED_RUNGS = (Rung(1 / 8, one_in=3, fewest=3, apart=1.4), Rung(1 / 2, one_in=8, fewest=2, is_scored=True))
# A trial is judged once this share of its length has passed since its warm-up ended.
_SETTLING = 0.05


def rungs_of(spec: Spec) -> list[Rung]:
    first, *others = spec.search.objectives
    if spec.search.pruner != "auto" or others or spec.trial_count == 1:
        return []
    rungs: Sequence[Rung] = _RUNGS
    if first.metric.is_generated:
        rungs = _GENERATED_RUNGS
    elif spec.known_loss and first.name not in get_args(MonitorMetric):
        # The loss says nothing about memory, speed or forgetting.
        rungs = [replace(rung, is_scored=True) for rung in _RUNGS]
    warmups = spec.space.extremes("optimizer.warmup")
    if "args.warmup_ratio" in spec.space.settings:
        warmups += [value for value in spec.space.extremes("args.warmup_ratio") if isinstance(value, float)]
    settled = max(warmups) + _SETTLING
    # Of two rungs that a long warm-up pushes together, the stricter stays.
    moved = {max(rung.share, settled): rung for rung in rungs}
    return [replace(rung, share=share) for share, rung in moved.items() if share < 1]


class SuccessiveHalving:
    """With no rungs, it pauses nothing and lets any trial go on that an earlier run has paused."""

    def __init__(self, spec: Spec) -> None:
        self._space = spec.space
        self._objectives = spec.search.objectives
        self.objective = self._objectives[0]
        self._monitor = METRICS[monitor_metric(self._objectives, spec.losses)]
        if not spec.known_loss:
            self._monitor = self.objective.metric
        self.rungs = rungs_of(spec)

    def ahead(self, trial: Trial) -> list[float]:
        """Return the shares of its length at which it has yet to be judged."""
        passed = trial.promoted_at
        return [rung.share for rung in self.rungs if not passed or rung_step(rung.share, trial.total_steps) > passed]

    def promotions(self, trials: Sequence[Trial], more_to_come: bool) -> list[Trial]:
        """Return the trials at a rung that are to go on now."""
        groups = seed_groups(trials)
        owed = [trial for group in groups for trial in group if trial.at_rung and self._is_owed(trial, group)]
        if owed:
            return owed
        for start in range(0, len(groups), ROUND):
            if more_to_come and not self._is_full(groups[start:]):
                continue
            promoted = self._decide(groups[: start + ROUND], start)
            if promoted:
                return promoted
        if not more_to_come and all(trial.at_rung or trial.state in ("pruned", "failed") for trial in trials):
            return self._last_hope(groups)
        return []

    def contenders(self, trials: Sequence[Trial]) -> set[int]:
        """Return the waiting trials that have a place so far. Only these need a checkpoint."""
        groups = seed_groups(trials)
        return {
            trial.number
            for start in range(0, len(groups), ROUND)
            for rung in self.rungs
            for trial in self._placed(rung, groups[: start + ROUND], start, ROUND)
        }

    def work(self, trials: int) -> float:
        """Return how many whole trainings this many trials should take."""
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
        """Return what the promotions of the open round will take on one device, beyond one whole training."""
        timed = [trial for trial in trials if trial.seconds and trial.share_done]
        if not self.rungs or not timed:
            return 0
        groups = seed_groups(trials)
        latest = [trial for group in groups[len(groups) // ROUND * ROUND :] for trial in group if trial.at_rung]
        owed = self.work(len(latest)) - sum(trial.share_done for trial in latest)
        return max(0, owed - 1) * sum(trial.seconds for trial in timed) / sum(trial.share_done for trial in timed)

    def _is_owed(self, trial: Trial, group: SeedGroup) -> bool:
        """Return whether its rung is not one of today's, or another seed of its setting has gone past it."""
        step = max(trial.rungs)
        ahead = (other.start_with or other.state == "complete" or other.promoted_at >= step for other in group)
        return not any(rung.holds(trial) for rung in self.rungs) or any(ahead)

    def _is_full(self, groups: Sequence[SeedGroup]) -> bool:
        """Return whether the round that begins with the first of these has all of its trials."""
        last = groups[-1]
        whole = len(last) >= len(listed_seeds(self._space, last[0].params)) or all(trial.failure for trial in last)
        return len(groups) - 1 + whole >= ROUND

    def _decide(self, groups: Sequence[SeedGroup], start: int) -> list[Trial]:
        """Return the trials to promote for the round that begins at `start`, and is the last of these settings."""
        moving = [trial for group in groups[start:] for trial in group if not trial.finished and not trial.at_rung]
        for rung in self.rungs:
            if any(best_by(trial, rung.share) is None for trial in moving):
                break
            placed = list(self._placed(rung, groups, start, len(groups) - start))
            if placed:
                return placed
        return []

    def _placed(self, rung: Rung, groups: Sequence[SeedGroup], start: int, size: int) -> Iterator[Trial]:
        """Yield the trials at this rung that have a place, both in their round of `size` and in all rounds."""
        if not any(rung.holds(trial) for group in groups[start:] for trial in group):
            return
        contest = self._contest(rung, groups)
        if not contest:
            return
        if rung.is_scored:
            order = promotion_order_by_score(contest, trusts_loss=self.objective.metric.is_generated)
        else:
            order = promotion_order(contest, rung.apart)
        overall = order[: rung.places(start + size)]
        in_round = [entrant for entrant in overall if entrant.index >= start][: rung.places(size)]
        for entrant in in_round:
            group = groups[entrant.index]
            is_worthy = rung.is_scored or is_worth_a_place(entrant, contest)
            if is_worthy and not any(trial.state == "pruned" for trial in group):
                yield from filter(rung.holds, group)

    def _contest(self, rung: Rung, groups: Sequence[SeedGroup]) -> Contest | None:
        """Return the configurations that have come to this rung. One that has failed since gives up its place."""
        entrants = []
        for index, group in enumerate(groups):
            cost = rung.mean_cost(group)
            if cost is not None:
                entrants.append(Entrant(index, cost, group[0].learning_rate, rung.mean_score(group)))
        if not entrants:
            return None
        entrants.sort(key=lambda entrant: entrant.cost)
        metric = self._monitor
        untrained = math.inf
        for trial in groups[entrants[0].index]:
            if f"base_{metric.name}" in trial.metrics:
                untrained = metric.cost(trial.metrics[f"base_{metric.name}"])
        if metric.chance is not None:  # it is 0.5 both as an accuracy and as a cost
            untrained = metric.chance
        return Contest(entrants, untrained, metric.luck)

    def _last_hope(self, groups: Sequence[SeedGroup]) -> list[Trial]:
        """Return the best at a rung, so that the sweep ends with an adapter even if pruned trials hold every place."""
        waiting = [[trial for trial in group if trial.at_rung] for group in groups]
        return min(filter(None, waiting), key=lambda group: order_of(group, self._objectives), default=[])
