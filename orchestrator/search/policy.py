"""The search: what runs next, which short runs go on, and when it is done.

Whole runs bracket the learning rate. Short runs then screen the other settings at the best one, and those that lead are
promoted. TPE spends what is left of a stated `search.trials`. Every decision follows from the trials' records, so a
resumed sweep makes those of an unbroken one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from orchestrator.results.ranking import point, seed_groups
from orchestrator.search.bracketing import STRIDE
from orchestrator.search.conclusion import conclusion
from orchestrator.search.guide import Guide, Proposal
from orchestrator.search.points import Points, UsualLearningRate
from orchestrator.search.promotion import Promotion
from orchestrator.search.rungs import Rungs
from orchestrator.search.sampling import Sampler
from orchestrator.search.standing import Configuration, Params, Standings, listed_seeds
from orchestrator.search.warm_start import PriorSweeps
from orchestrator.spec.schema import DEFAULT_TRIALS, Spec
from orchestrator.store.records import Trial

# TPE's proposals are short runs, but for those that keep one configuration in this many a whole run.
_ONE_WHOLE_IN = 4
# Until a trial has completed, TPE knows only failures, so this many points are drawn at random first.
_BLIND_DRAWS = 4


class Search:
    def __init__(self, spec: Spec, usual_learning_rate: UsualLearningRate, prior: PriorSweeps | None = None) -> None:
        prior = prior or PriorSweeps()
        self._spec = spec
        self._space = spec.space
        self._standings = Standings(spec)
        self._points = Points(spec, usual_learning_rate)
        self._guide = Guide(spec, self._points, prior)
        self.sampler = Sampler(spec, self._standings, prior)
        self.rungs = Rungs(spec)
        self.promotion = Promotion(spec, self._standings, self._points, self._guide, self.rungs)

    def propose(self, trials: Sequence[Trial], previous: Mapping[str, Any]) -> Proposal | None:
        """Return the next point, or None if there is none at present.

        `previous` is this worker's last trial, whose base it still holds.
        """
        seen = self._standings.seen(trials)
        runs = self._standings.configurations(trials)
        proposal = self._planned(trials, runs, seen)
        if proposal or not self._draws_on(runs):
            return proposal
        return self._from_tpe(trials, runs, seen) or self._unguided(trials, runs, seen, previous)

    def promotions(self, trials: Sequence[Trial], more_to_come: bool, has_time: bool = True) -> list[Trial]:
        """Return the paused trials that a free device should take on, before any new one."""
        if not any(trial.at_rung for trial in trials):
            return []
        promoted = self.promotion.owed(trials)
        if not promoted and has_time:
            promoted = self.promotion.earned(trials, more_to_come)
        is_idle = all(trial.finished or trial.at_rung for trial in trials)
        if not promoted and is_idle and (not more_to_come or self.is_settled(trials)):
            promoted = self.promotion.last_call(trials, has_time)
        return promoted

    def is_settled(self, trials: Sequence[Trial]) -> bool:
        """Return whether a search that stops by itself has nothing more to start. No trial may be training."""
        runs = self._standings.configurations(trials)
        return not self._draws_on(runs) and not self._planned(trials, runs, self._standings.seen(trials))

    def conclusion(self, trials: Sequence[Trial]) -> str:
        """Say why a settled search has stopped, and what it did not try."""
        runs = self._standings.configurations(trials)
        bracket = next(iter(self._guide.brackets(runs)), None)
        return conclusion(self._guide.best(runs), bracket, runs, self._points)

    def _planned(self, trials: Sequence[Trial], runs: Sequence[Configuration], seen: set[str]) -> Proposal | None:
        return self._other_seed(trials, seen) or self._known(trials) or self._guide.next(runs, seen)

    def _known(self, trials: Sequence[Trial]) -> Proposal | None:
        started = [trial.params for trial in trials if trial.start_with]
        ran = [point(trial.params) for trial in trials if trial.start_with or trial.state in ("complete", "running")]
        for entry in self._spec.search.start_with:
            match = next((p for p in started if all(p.get(key) == value for key, value in entry.items())), None)
            if match is not None:
                started.remove(match)
            elif point(params := self.sampler.complete(entry)) not in ran:
                return Proposal(params, start_with=True)
        return None

    def _other_seed(self, trials: Sequence[Trial], seen: set[str]) -> Proposal | None:
        """Return a seed that a configuration still lacks. It is judged by their mean, so they come before any other."""
        for trial in trials:
            seeds = listed_seeds(self._space, trial.params)
            if not seeds or trial.state in ("failed", "pruned"):
                continue
            own = self._standings.params(trial)
            if not trial.start_with and not self._space.on_grid({key: own[key] for key in own if key != "seed"}):
                continue
            for seed in seeds:
                if point(own | {"seed": seed}) not in seen:
                    return Proposal(own | {"seed": seed}, runs_whole=trial.runs_whole or trial.start_with)
        return None

    def _draws_on(self, runs: Sequence[Configuration]) -> bool:
        """Return whether a sampler goes on where the plan ends. With no `search.trials`, it only seeks a sound run."""
        if not self._spec.stops_by_itself:
            return True
        return len(runs) < DEFAULT_TRIALS and not any(run.is_sound for run in runs)

    def _from_tpe(self, trials: Sequence[Trial], runs: Sequence[Configuration], seen: set[str]) -> Proposal | None:
        best = self._guide.best(runs)
        if not self._guide.is_on or (not best and sum(trial.draw is not None for trial in trials) < _BLIND_DRAWS):
            return None
        is_due = best is not None and sum(run.is_whole for run in runs) < (len(runs) + 1) // _ONE_WHOLE_IN
        for bracket in self._guide.brackets(runs) if is_due else ():
            for params in bracket.finer():
                if bracket.centre is best and point(params) not in seen:
                    return Proposal(params, runs_whole=True)
        adjust = partial(self._near_best, best=best, is_whole=is_due or not self.rungs)
        drawn = self.sampler.from_tpe(trials, seen, adjust)
        if drawn is None:
            return None
        return Proposal(drawn, runs_whole=is_due or self._has_no_reference(drawn, runs))

    def _near_best(self, params: Params, *, best: Configuration | None, is_whole: bool) -> Iterator[Params]:
        """Yield a short run at the best learning rate, where it can be judged. Failing that, stay within a stride."""
        points = self._points
        carried = best and points.carried_over(params, best.params)
        dimension = points.learning_rates(params)
        own = points.learning_rate(params)
        if carried and dimension and own and len(self._spec.search.objectives) == 1:
            centre = carried[points.key]
            if not is_whole:
                yield carried
            if max(own / centre, centre / own) > STRIDE:
                # The range is squeezed into the bracket, since clipping would give only the bracket's two ends.
                end = max(dimension.ends) if own > centre else min(dimension.ends) or own
                place = math.log(own / centre) / abs(math.log(end / centre))
                yield points.like(params | {points.key: centre * STRIDE**place})
        yield params

    def _has_no_reference(self, params: Params, runs: Sequence[Configuration]) -> bool:
        """Return whether no whole run says what learning rate suits this point."""
        sound = (run for run in runs if run.is_sound)
        return all(self._points.carried_over(params, run.params) is None for run in sound)

    def _unguided(
        self, trials: Sequence[Trial], runs: Sequence[Configuration], seen: set[str], previous: Mapping[str, Any]
    ) -> Proposal | None:
        """Propose a random point, or the grid's next."""
        sampler = self._spec.search.sampler
        drawn = None
        if self._space and sampler != "grid":
            left = self._spec.trial_count - len(trials) if sampler == "random" else 1
            drawn = self.sampler.at_random(trials, left, seen, previous)
        params, draw = drawn or (self.sampler.from_grid(seen), None)
        if params is None:
            return None
        if self._guide.is_on:
            return Proposal(params, runs_whole=self._has_no_reference(params, runs), draw=draw)
        return Proposal(params, runs_whole=bool(self.rungs) and self._guide.needs_whole_run(params, runs), draw=draw)

    def untried(self, trials: Sequence[Trial], most: int) -> int:
        """Return how many more trials the space and `search.start_with` have to offer, up to `most`."""
        if self._space.size is None or self._space.size > len(trials) + most:
            return most
        seen = self._standings.seen(trials) | {point(trial.params) for trial in trials}
        points = {point(params) for params in self._space.grid()}
        points |= {point(self.sampler.complete(entry)) for entry in self._spec.search.start_with}
        return min(most, len(points - seen))

    def trials_needed(self, proposal: Proposal, trials: Sequence[Trial]) -> int:
        """Return how many trials it takes to run this proposal's configuration under all of its seeds."""
        params = proposal.params
        seen = self._standings.seen(trials)
        others = set(listed_seeds(self._space, params)) - {params.get("seed")}
        return 1 + sum(point(params | {"seed": seed}) not in seen for seed in others)

    def owes_seeds(self, trials: Sequence[Trial]) -> bool:
        """Return whether the configuration that was started last still lacks some of its seeds."""
        latest = [trial for group in seed_groups(trials) if trials[-1] in group for trial in group]
        return self._other_seed(latest, self._standings.seen(trials)) is not None
