"""The planned part of the default search: the start, the bracket around the learning rate, and the screening."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from orchestrator.results.ranking import point
from orchestrator.search.bracketing import Bracket, bracket_of, is_new_learning_rate
from orchestrator.search.points import Points
from orchestrator.search.screening import Screening
from orchestrator.search.standing import Configuration, Params, best_of, lead
from orchestrator.search.warm_start import PriorSweeps, starting_points
from orchestrator.spec.schema import Spec

# While the learning rate is open, idle devices leave this many of `search.trials` for it.
_KEPT_FOR_THE_BRACKET = 3


@dataclass(frozen=True)
class Proposal:
    params: Params
    runs_whole: bool = False
    start_with: bool = False
    draw: int | None = None


class Guide:
    def __init__(self, spec: Spec, points: Points, prior: PriorSweeps) -> None:
        self._spec = spec
        self._points = points
        self._prior = prior
        self._screening = Screening(points, spec.present_values())
        objectives = spec.search.objectives
        self._objectives = [one for one in objectives if not one.metric.is_resource] or [objectives[0]]
        self.is_on = spec.search.sampler == "tpe" and bool(spec.space)

    def best(self, runs: Sequence[Configuration]) -> Configuration | None:
        return best_of(runs, self._objectives[0])

    def next(self, runs: Sequence[Configuration], seen: set[str]) -> Proposal | None:
        """Return the most wanted of the points that have not been seen."""
        if not self.is_on:
            return None
        return next((one for one in self._wanted(runs, len(seen)) if point(one.params) not in seen), None)

    def _wanted(self, runs: Sequence[Configuration], started: int) -> Iterator[Proposal]:
        yield from self._starts_left(runs)
        open_brackets = []
        for bracket in self.brackets(runs):
            needed = bracket.needed()
            yield from (Proposal(params, runs_whole=True) for params in needed)
            awaited = {point(params, ["seed"]) for params in [*needed, bracket.centre.params]}
            if any(run.is_moving and point(run.params, ["seed"]) in awaited for run in runs):
                open_brackets.append(bracket)

        # With one device no bracket is open by now. With several, these keep the others busy.
        spare = [Proposal(params, runs_whole=True) for bracket in open_brackets for params in bracket.spare()]
        if not self._spec.stops_by_itself and self._spec.trial_count - started <= _KEPT_FOR_THE_BRACKET:
            yield from spare
        yield from self._screens_left(runs, may_repeat=not open_brackets)
        yield from spare

    @cached_property
    def _starts(self) -> list[Params]:
        return starting_points(self._spec, self._points, self._prior)

    def _starts_left(self, runs: Sequence[Configuration]) -> Iterator[Proposal]:
        points = self._points
        own = [run for run in runs if not any(trial.start_with for trial in run.trials)]
        if len(own) >= len(self._starts):
            return
        for params in self._starts:
            alike = (run for run in runs if run.is_whole and not points.changed(params, run.params))
            if not any(points.share_learning_rate(params, run.params) for run in alike):
                yield Proposal(params, runs_whole=not own or self.needs_whole_run(params, runs))

    def _centre(self, runs: Sequence[Configuration]) -> Configuration | None:
        """Return the best whole run. Until one is complete, return the first that may yet be, or else the first."""
        whole = [run for run in runs if run.is_whole]
        under_way = (run for run in whole if run.is_moving)
        return self.best(runs) or next(under_way, None) or next(iter(whole), None)

    def brackets(self, runs: Sequence[Configuration]) -> list[Bracket]:
        """Return the bracket around each objective's best run."""
        found = []
        for objective in self._objectives:
            centre = best_of(runs, objective) or self._centre(runs)
            bracket = centre and bracket_of(centre, runs, self._points, objective)
            if bracket:
                found.append(bracket)
        return found

    def needs_whole_run(self, params: Params, runs: Sequence[Configuration]) -> bool:
        return is_new_learning_rate(params, runs, self._points, self._objectives[0])

    def screens(self, runs: Sequence[Configuration]) -> set[Configuration]:
        """Return the runs that vary one setting of a whole run."""
        return {run for _, _, run in self._screening.runs(runs)} if self.is_on else set()

    def _screens_left(self, runs: Sequence[Configuration], may_repeat: bool) -> Iterator[Proposal]:
        """Yield the variations of the best run, but for values that showed no promise when they were screened.

        One that did show promise against another run is screened again only with `may_repeat`.
        """
        centre = self._centre(runs)
        if not centre or not centre.is_sound:
            return
        spent = {
            variation.change
            for reference, variation, run in self._screening.runs(runs)
            if reference is centre or not may_repeat or not self._has_shown_promise(run, reference)
        }
        for variation in self._screening.variations(centre.params):
            if variation.change not in spent:
                yield Proposal(variation.params, runs_whole=self.needs_whole_run(variation.params, runs))

    def _has_shown_promise(self, run: Configuration, reference: Configuration) -> bool:
        if run.is_moving or reference.is_moving or run.has_failed:
            return False
        if run.is_complete:
            return self.best([reference, run]) is run
        return lead(run, reference) > 1
