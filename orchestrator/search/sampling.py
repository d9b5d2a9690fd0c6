"""Proposing the next trial's params.

Each proposal follows from the trials' records, read in today's space, and is seeded from the trial's number. So old
trials inform the sampler after the space has changed, and a resumed sweep goes on as an unbroken one.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from orchestrator.results.ranking import COMPLETE, FAILED, RankKey, SeedGroup, point, seed_groups
from orchestrator.search.failures import failure_risk
from orchestrator.search.standing import listed_seeds, sampler_keys
from orchestrator.search.warm_start import PriorSweeps, UsualLearningRate, WarmStart
from orchestrator.spec.distributions import suggest, translate
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial

_TRIES_FOR_A_NEW_POINT = 8
_TOLERATED_RISK = 0.25
_LOOK_AHEAD = 64
_LONGEST_BRACKETING = 8
# With few results, all but one of those in the bracket count as bad to TPE, which then tries the ends of the range.
_GUIDED_SETTINGS = 20
_BASE_KEYS = ("model.name", "model.precision", "model.quantization")


@dataclass(frozen=True)
class Proposal:
    params: dict[str, Any]
    start_with: bool = False
    draw: int | None = None


class Sampler:
    def __init__(self, spec: Spec, usual_learning_rate: UsualLearningRate, prior: PriorSweeps | None = None) -> None:
        self._spec = spec
        self._space = spec.space
        self._objectives = spec.search.objectives
        self._usual_learning_rate = usual_learning_rate
        self._prior = prior or PriorSweeps()
        self._values_by_trial: dict[int, dict[str, Any]] = {}
        self._draws: dict[int, dict[str, Any]] = {}
        self._grid = self._space.grid()
        self._present_values = spec.present_values()

    @cached_property
    def _warm_start(self) -> WarmStart:
        return WarmStart(self._spec, self._usual_learning_rate, self._prior.favourites)

    def _values(self, trial: Trial) -> dict[str, Any]:
        """Return its params, and what it was fixed at for keys that have been swept since."""
        if trial.number not in self._values_by_trial:
            self._values_by_trial[trial.number] = trial.config.flat() | trial.params
        return self._values_by_trial[trial.number]

    def propose(self, trials: Sequence[Trial], previous: Mapping[str, Any]) -> Proposal | None:
        """Return the next point, or None when every point has been tried.

        `previous` is this worker's last trial, whose base it still holds.
        """
        search = self._spec.search
        seen = self._seen(trials)
        proposal = self._other_seed(trials, seen) or self._known(trials)
        if not proposal and self._space and search.sampler == "tpe":
            proposal = self._learned(trials, seen, previous)
        if not proposal and self._space and search.sampler != "grid":
            left = self._spec.trial_count - len(trials) if search.sampler == "random" else 1
            proposal = self._random(trials, left, seen, previous)
        if not proposal and self._space.size is not None:
            proposal = next((Proposal(params) for params in self._grid if point(params) not in seen), None)
        return proposal

    def _seen(self, trials: Sequence[Trial]) -> set[str]:
        return {point(self._as_sampled(trial)) for trial in trials}

    def untried(self, trials: Sequence[Trial], most: int) -> int:
        """Return how many more trials the space and `search.start_with` have to offer, up to `most`."""
        if self._space.size is None or self._space.size > len(trials) + most:
            return most
        seen = self._seen(trials) | {point(trial.params) for trial in trials}
        points = {point(params) for params in self._space.grid()}
        points |= {point(self.complete(entry)) for entry in self._spec.search.start_with}
        return min(most, len(points - seen))

    def trials_needed(self, proposal: Proposal, trials: Sequence[Trial]) -> int:
        """Return how many trials it takes to run this proposal's configuration under all of its seeds."""
        params = proposal.params
        seen = self._seen(trials)
        others = set(listed_seeds(self._space, params)) - {params.get("seed")}
        return 1 + sum(point(params | {"seed": seed}) not in seen for seed in others)

    def owes_seeds(self, trials: Sequence[Trial]) -> bool:
        """Return whether the configuration that was started last still lacks some of its seeds."""
        latest = [trial for group in seed_groups(trials) if trials[-1] in group for trial in group]
        return self._other_seed(latest, self._seen(trials)) is not None

    def _known(self, trials: Sequence[Trial]) -> Proposal | None:
        started = [trial.params for trial in trials if trial.start_with]
        ran = [point(trial.params) for trial in trials if trial.start_with or trial.state in ("complete", "running")]
        for entry in self._spec.search.start_with:
            match = next((p for p in started if all(p.get(key) == value for key, value in entry.items())), None)
            if match is not None:
                started.remove(match)
            elif point(params := self.complete(entry)) not in ran:
                return Proposal(params, start_with=True)
        return None

    def _other_seed(self, trials: Sequence[Trial], seen: set[str]) -> Proposal | None:
        """Return a seed that a configuration still lacks. It is judged by their mean, so they come before any other."""
        for trial in trials:
            seeds = listed_seeds(self._space, trial.params)
            if not seeds or trial.state in ("failed", "pruned"):
                continue
            own = self._as_sampled(trial)
            if not trial.start_with and not self._space.on_grid({key: own[key] for key in own if key != "seed"}):
                continue
            for seed in seeds:
                if point(own | {"seed": seed}) not in seen:
                    return Proposal(own | {"seed": seed})
        return None

    def _learned(self, trials: Sequence[Trial], seen: set[str], previous: Mapping[str, Any]) -> Proposal | None:
        """Propose a known start and a bracket of rates, then random points inside that bracket, then TPE."""
        groups = seed_groups(trials)
        total = self._spec.trial_count
        if len(groups) < len(self._spec.search.start_with) + max(3, min(_LONGEST_BRACKETING, total // 2)):
            for params in self._warm_start.points(groups):
                if point(params) not in seen:
                    return Proposal(params)
        left = max(2, min(8, total // 4)) - sum(trial.draw is not None for trial in trials)
        if left > 0:
            return self._random(trials, left, seen, previous, groups)
        return self._informed(groups, seen, len(trials))

    def _informed(self, groups: Sequence[SeedGroup], seen: set[str], number: int) -> Proposal | None:
        """Propose TPE's first new point that is unlikely to fail, else its least risky one."""
        own = [
            (self._values(s[0]), found) for s, found in zip(groups, sampler_keys(groups, self._objectives), strict=True)
        ]
        outcomes = self._prior.outcomes + [(values, found.reach == FAILED) for values, found in own if found]
        risk = failure_risk([values for values, _ in outcomes], [failed for _, failed in outcomes], self._space)
        study = optuna.create_study(directions=["minimize"] * len(self._objectives))
        study.add_trials(self._for_optuna(values, RankKey(0)) for values in self._prior.laggards)
        study.add_trials(self._for_optuna(values, found) for values, found in own)
        candidates = []
        for attempt in range(_TRIES_FOR_A_NEW_POINT):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                study.sampler = optuna.samplers.TPESampler(
                    seed=self._seed(number, attempt), n_startup_trials=2, multivariate=True, group=True
                )
                asked = study.ask()
                params = self._space.sample(lambda dimension: suggest(asked, dimension, self._space))  # noqa: B023
            study.tell(asked, state=TrialState.FAIL)  # which TPE ignores
            if len(groups) < _GUIDED_SETTINGS:
                params = self._warm_start.not_ruled_out(params, groups, self._seed(number, attempt))
            if point(params) not in seen:
                candidates.append((risk(params), attempt, params))
                if candidates[-1][0] <= _TOLERATED_RISK:
                    break
        return Proposal(min(candidates)[2]) if candidates else None

    def _for_optuna(self, values: dict[str, Any], found: RankKey | None) -> FrozenTrial:
        """TPE keeps away from running trials, and ranks pruned ones by their last step and then its value."""
        params, distributions = translate(values, self._space)
        if not found:
            return optuna.trial.create_trial(state=TrialState.RUNNING, params=params, distributions=distributions)
        complete = found.reach == COMPLETE
        stopped = FAILED < found.reach < COMPLETE and found.costs and len(self._objectives) == 1
        return optuna.trial.create_trial(
            state=TrialState.COMPLETE if complete else TrialState.PRUNED,
            values=[cost + found.margin_cost for cost in found.costs] if complete else None,
            params=params,
            distributions=distributions,
            intermediate_values={found.reach: found.costs[0]} if stopped else None,
            constraints={"failed": float(found.reach == FAILED)},
        )

    def _as_sampled(self, trial: Trial) -> dict[str, Any]:
        values = self._values(trial)
        if any(
            key not in self._space.keys and values.get(key) != self._space.settings.get(key) for key in trial.params
        ):
            return trial.params  # it differs in a key that is now pinned
        return {dimension.key: values.get(dimension.key) for dimension in self._space.active(values)}

    def complete(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """A known setting keeps the spec's own values wherever the space allows them, and is otherwise sampled."""
        draw = self._ask_random(0)

        def pick(dimension: Any) -> Any:
            own = self._present_values[dimension.key]
            if dimension.contains(own):
                return list(own) if isinstance(own, tuple) else own
            if self._spec.search.sampler == "grid":
                return dimension.value_at(0)
            return suggest(draw, dimension, self._space)

        return self._space.sample(pick, entry)

    def _random(
        self,
        trials: Sequence[Trial],
        left: int,
        seen: set[str],
        previous: Mapping[str, Any],
        bracket: Sequence[SeedGroup] = (),
    ) -> Proposal | None:
        """Propose one of the `left` seeded points still to run, on the base that is loaded if there is one."""
        used = {trial.draw for trial in trials}
        candidates: dict[str, Proposal] = {}
        for draw in (draw for draw in range(len(trials) + 4 * _LOOK_AHEAD) if draw not in used):
            if bracket:
                params = self._warm_start.near_best(self._draw(draw), bracket)
            else:
                params = self._draw(draw)
            if point(params) not in seen:
                candidates.setdefault(point(params), Proposal(params, draw=draw))
            if len(candidates) == min(left, _LOOK_AHEAD) or (previous.keys().isdisjoint(_BASE_KEYS) and candidates):
                break
        found = list(candidates.values())
        same_base = (p for p in found if all(p.params.get(key) == previous.get(key) for key in _BASE_KEYS))
        return next(same_base, found[0]) if found else None

    def _draw(self, draw: int) -> dict[str, Any]:
        if draw not in self._draws:
            asked = self._ask_random(draw + 1)
            self._draws[draw] = self._space.sample(lambda dimension: suggest(asked, dimension, self._space))
        return self._draws[draw]

    def _ask_random(self, draw: int) -> optuna.Trial:
        return optuna.create_study(sampler=optuna.samplers.RandomSampler(self._seed(draw, -1))).ask()

    def _seed(self, number: int, attempt: int) -> int:
        return hash((self._spec.seed, number, attempt)) % 2**32
