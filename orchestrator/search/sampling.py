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

from orchestrator.search.lessons import Lessons
from orchestrator.search.opening import Measure, Opening
from orchestrator.search.risk import failure_risk
from orchestrator.search.standing import COMPLETE, FAILED, Merit, listed_seeds, merits
from orchestrator.spec.distributions import suggest, translate
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Setting, Trial, point, settings_of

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
    def __init__(self, spec: Spec, measure: Measure, lessons: Lessons | None = None) -> None:
        self._spec, self._space, self._objectives = spec, spec.space, spec.search.objectives
        self._measure, self._lessons = measure, lessons or Lessons()
        self._settings: dict[int, dict[str, Any]] = {}
        self._draws: dict[int, dict[str, Any]] = {}
        self._grid = self._space.grid()

    @cached_property
    def _opening(self) -> Opening:
        return Opening(self._spec, self._measure, self._lessons.favourites)

    def _values(self, trial: Trial) -> dict[str, Any]:
        """Its params, and what it was fixed at for keys that have been swept since."""
        if trial.number not in self._settings:
            self._settings[trial.number] = trial.config.flat() | trial.params
        return self._settings[trial.number]

    def propose(self, trials: Sequence[Trial], previous: Mapping[str, Any]) -> Proposal | None:
        """None when every point has been tried. `previous` is this worker's last trial, whose base it still holds."""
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

    def trials_needed(self, proposal: Proposal, trials: Sequence[Trial]) -> int:
        """Return how many trials it takes to run this proposal's configuration under all of its seeds."""
        params, seen = proposal.params, self._seen(trials)
        others = set(listed_seeds(self._space, params)) - {params.get("seed")}
        return 1 + sum(point(params | {"seed": seed}) not in seen for seed in others)

    def owes_seeds(self, trials: Sequence[Trial]) -> bool:
        """Return whether the configuration that was started last still lacks some of its seeds."""
        latest = [trial for setting in settings_of(trials) if trials[-1] in setting for trial in setting]
        return self._other_seed(latest, self._seen(trials)) is not None

    def _known(self, trials: Sequence[Trial]) -> Proposal | None:
        started = [trial.params for trial in trials if trial.start_with]
        ran = [point(trial.params) for trial in trials if trial.start_with or trial.state in ("complete", "running")]
        for entry in self._spec.search.start_with:
            match = next((p for p in started if all(p.get(key) == value for key, value in entry.items())), None)
            if match is not None:
                started.remove(match)
            elif point(params := self._complete(entry)) not in ran:
                return Proposal(params, start_with=True)
        return None

    def _other_seed(self, trials: Sequence[Trial], seen: set[str]) -> Proposal | None:
        """A setting is judged by the mean over its seeds, so it runs under all of them before the next begins."""
        for trial in trials:
            seeds = () if trial.state in ("failed", "pruned") else listed_seeds(self._space, trial.params)
            own = self._as_sampled(trial) if seeds else {}
            inside = trial.start_with or self._space.on_grid({k: v for k, v in own.items() if k != "seed"})
            for params in (own | {"seed": seed} for seed in seeds if inside):
                if point(params) not in seen:
                    return Proposal(params)
        return None

    def _learned(self, trials: Sequence[Trial], seen: set[str], previous: Mapping[str, Any]) -> Proposal | None:
        """A known start and a bracket of rates, then random points inside that bracket, then TPE."""
        settings, total = settings_of(trials), self._spec.trial_count
        if len(settings) < len(self._spec.search.start_with) + max(3, min(_LONGEST_BRACKETING, total // 2)):
            for params in self._opening.points(settings):
                if point(params) not in seen:
                    return Proposal(params)
        if (left := max(2, min(8, total // 4)) - sum(trial.draw is not None for trial in trials)) > 0:
            return self._random(trials, left, seen, previous, settings)
        return self._informed(settings, seen, len(trials))

    def _informed(self, settings: Sequence[Setting], seen: set[str], number: int) -> Proposal | None:
        """TPE's first new point that is unlikely to fail, else its least risky one."""
        own = [
            (self._values(s[0]), found) for s, found in zip(settings, merits(settings, self._objectives), strict=True)
        ]
        outcomes = self._lessons.outcomes + [(values, found.reach == FAILED) for values, found in own if found]
        risk = failure_risk([values for values, _ in outcomes], [failed for _, failed in outcomes], self._space)
        study = optuna.create_study(directions=["minimize"] * len(self._objectives))
        study.add_trials(self._for_optuna(values, Merit(0, [])) for values in self._lessons.laggards)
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
            if len(settings) < _GUIDED_SETTINGS:
                params = self._opening.not_ruled_out(params, settings, self._seed(number, attempt))
            if point(params) not in seen:
                candidates.append((risk(params), attempt, params))
                if candidates[-1][0] <= _TOLERATED_RISK:
                    break
        return Proposal(min(candidates)[2]) if candidates else None

    def _for_optuna(self, values: dict[str, Any], found: Merit | None) -> FrozenTrial:
        """TPE keeps away from running trials, and ranks pruned ones by their last step and then its value."""
        params, distributions = translate(values, self._space)
        if not found:
            return optuna.trial.create_trial(state=TrialState.RUNNING, params=params, distributions=distributions)
        complete = found.reach == COMPLETE
        stopped = FAILED < found.reach < COMPLETE and found.costs and len(self._objectives) == 1
        return optuna.trial.create_trial(
            state=TrialState.COMPLETE if complete else TrialState.PRUNED,
            values=found.costs if complete else None,
            params=params,
            distributions=distributions,
            intermediate_values={found.reach: found.costs[0]} if stopped else None,
            constraints={"failed": float(found.reach == FAILED)},
        )

    def _as_sampled(self, trial: Trial) -> dict[str, Any]:
        values = self._values(trial)
        if any(key not in self._space.keys and values[key] != self._space.settings.get(key) for key in trial.params):
            return trial.params  # it differs in a key that is now pinned
        return {dimension.key: values[dimension.key] for dimension in self._space.active(values)}

    def _complete(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """A known setting keeps the spec's own values wherever the space allows them, and is otherwise sampled."""
        draw = self._ask_random(0)

        def pick(dimension: Any) -> Any:
            own = self._space.settings[dimension.key]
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
        bracket: Sequence[Setting] = (),
    ) -> Proposal | None:
        """Of the `left` seeded points still to run, one on the base that is loaded, if there is one."""
        used = {trial.draw for trial in trials}
        candidates: dict[str, Proposal] = {}
        for draw in (draw for draw in range(len(trials) + 4 * _LOOK_AHEAD) if draw not in used):
            params = self._opening.near_best(self._draw(draw), bracket) if bracket else self._draw(draw)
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
