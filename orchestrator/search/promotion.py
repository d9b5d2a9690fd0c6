"""Which trials go on from a rung. A short run is promoted if it leads the best whole run by more than the noise."""

from collections.abc import Sequence

from engine.protocol import ContinueDecision
from orchestrator.results.ranking import SeedGroup, order_of, point, seed_groups
from orchestrator.search.guide import Guide
from orchestrator.search.points import Points
from orchestrator.search.pruning import choose_pruner
from orchestrator.search.rungs import Rungs, is_warming_up
from orchestrator.search.standing import Configuration, Params, Standings, lead
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial

# Short runs that a sampler drew are promoted in rounds of this many configurations, so that the best of them goes.
_ROUND = 16
# A verdict needs two complete configurations to compare.
_FEWEST_COMPLETE = 2


def _make_whole(trials: list[Trial]) -> list[Trial]:
    for trial in trials:
        trial.runs_whole = True
    return trials


def _stands_in(run: Configuration, params: Params, points: Points) -> bool:
    return not points.changed(run.params, params) and points.share_learning_rate(run.params, params)


def _lacks_rival(runs: Sequence[Configuration]) -> bool:
    return sum(run.is_sound for run in runs) < _FEWEST_COMPLETE


class Promotion:
    def __init__(self, spec: Spec, standings: Standings, points: Points, guide: Guide, rungs: Rungs) -> None:
        self._objectives = spec.search.objectives
        self._standings = standings
        self._points = points
        self._guide = guide
        self._rungs = rungs
        self._pruner = choose_pruner(spec)

    def decide(self, trial: Trial, trials: Sequence[Trial]) -> ContinueDecision:
        """Say whether a trial goes on from its latest evaluation, and promote it if that is at a rung."""
        if not trial.at_rung:
            # Trials are compared at equal shares of their length, so one of unknown length cannot be.
            is_pruned = self._pruner is not None and trial.total_steps > 0 and self._pruner(trial, trials)
            return ContinueDecision(go_on=not is_pruned or is_warming_up(trial, max(trial.evaluations, default=0)))
        group = next(group for group in seed_groups(trials) if trial in group)
        if self._is_owed(trial, group):
            return self._let_past(trial)

        runs = self._standings.configurations(trials)
        has_promise = any(trial in run.trials and self._has_promise(run, runs) for run in runs)
        lacks_rival = _lacks_rival([run for run in runs if trial not in run.trials])
        if not trial.pauses:
            return self._let_past(trial) if has_promise or lacks_rival else ContinueDecision(go_on=False)
        # Pausing a second time would only cost a start-up, unless there are other seeds to wait for.
        if has_promise and trial.promoted_at and len(group) == 1:
            return self._let_past(trial)
        return ContinueDecision(go_on=False, save=has_promise or lacks_rival)

    def _let_past(self, trial: Trial) -> ContinueDecision:
        trial.promoted_at = max(trial.rungs)
        return ContinueDecision(go_on=True)

    def _is_owed(self, trial: Trial, group: SeedGroup) -> bool:
        """Return whether a trial at a rung goes on whatever its cost there."""
        step = max(trial.rungs)
        if not self._rungs or is_warming_up(trial, step):
            return True
        return any(
            other.runs_whole or other.start_with or other.state == "complete" or other.promoted_at >= step
            for other in group
        )

    def _promise(self, run: Configuration, reference: Configuration, runs: Sequence[Configuration]) -> float | None:
        """Return a short run's lead over a whole one, or None if that does not earn it a promotion.

        A lead counts only at the same learning rate. It must also hold against each whole run that changed one of the
        same settings and has not won, since there an early lead has proved misleading.
        """
        points = self._points
        changed = points.changed(run.params, reference.params)
        if not changed or not points.share_learning_rate(run.params, reference.params):
            return None
        own = lead(run, reference)
        if own <= 1:
            return None
        for other in runs:
            is_rival = other is not run and other.is_sound and changed & points.changed(other.params, reference.params)
            if is_rival and points.share_learning_rate(other.params, reference.params) and lead(run, other) <= 1:
                return None
        return own

    def _has_promise(self, run: Configuration, runs: Sequence[Configuration]) -> bool:
        """Return whether a short run leads the best whole run, or else one under way, which may yet be the best."""
        best = self._guide.best(runs)
        if best and self._points.share_learning_rate(run.params, best.params):
            return self._promise(run, best, runs) is not None
        under_way = (other for other in runs if other is not run and other.is_whole and other.is_moving)
        return any(self._promise(run, other, runs) for other in under_way)

    def owed(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return the paused trials that go on in any case, such as those whose other seeds have."""
        groups = seed_groups(trials)
        return [trial for group in groups for trial in group if trial.at_rung and self._is_owed(trial, group)]

    def earned(self, trials: Sequence[Trial], more_to_come: bool) -> list[Trial]:
        """Return the paused trials of the one configuration that most deserves a free device now, if any does."""
        runs = self._standings.configurations(trials)
        waiting = [run for run in runs if run.paused and not run.is_moving]
        if not waiting:
            return []
        if not any(run.is_sound for run in runs):  # there is no whole run to judge the others by
            return _make_whole(waiting[0].paused)
        points = self._points
        for params in (params for bracket in self._guide.brackets(runs) for params in bracket.needed()):
            # Once no new trial can start, a similar learning rate has to do.
            is_taken = any(run.is_whole and _stands_in(run, params, points) for run in runs)
            for run in waiting:
                is_it = point(run.params, ["seed"]) == point(params, ["seed"])
                if is_it or (not more_to_come and not is_taken and _stands_in(run, params, points)):
                    return _make_whole(run.paused)
        best = self._guide.best(runs)
        if not best or (more_to_come and self._guide.next(runs, self._standings.seen(trials))):
            return []
        if more_to_come:
            due = {*runs[: len(runs) // _ROUND * _ROUND], *self._guide.screens(runs)}
            waiting = [run for run in waiting if run in due]
        leads = {run: (len(run.paused[0].rungs), found) for run in waiting if (found := self._promise(run, best, runs))}
        return max(leads, key=leads.__getitem__).paused if leads else []

    def last_call(self, trials: Sequence[Trial], has_time: bool) -> list[Trial]:
        """Return the best paused trials if the sweep would end with no adapter, or with time to give it a rival."""
        groups = seed_groups(trials)
        complete = sum(any(trial.state == "complete" for trial in group) for group in groups)
        if complete >= (_FEWEST_COMPLETE if has_time else 1):
            return []
        waiting = filter(None, ([trial for trial in group if trial.at_rung] for group in groups))
        return _make_whole(min(waiting, key=lambda group: order_of(group, self._objectives), default=[]))

    def contenders(self, trials: Sequence[Trial]) -> set[int]:
        """Return the paused trials that may yet be promoted. Only these need a checkpoint."""
        runs = self._standings.configurations(trials)
        kept = {number for run in runs if run.paused and self._has_promise(run, runs) for number in run.numbers}
        kept |= {trial.number for trial in self.owed(trials)}
        waiting = [run for run in runs if run.paused]
        if waiting and _lacks_rival(runs):
            kept |= min(waiting, key=lambda run: order_of(run.paused, self._objectives)).numbers
        return kept
