"""Drawing points from Optuna's samplers: seeded random ones, and TPE's.

Each draw is seeded from a trial's number, so a resumed sweep goes on as an unbroken one.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from orchestrator.results.ranking import COMPLETE, FAILED, RankKey, point, rank_key, seed_groups
from orchestrator.search.failures import failure_risk
from orchestrator.search.standing import Params, Standings
from orchestrator.search.warm_start import PriorSweeps
from orchestrator.spec.distributions import suggest, translate
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial

_TRIES_FOR_A_NEW_POINT = 8
_TOLERATED_RISK = 0.25
_LOOK_AHEAD = 64
_BASE_KEYS = ("model.name", "model.precision", "model.quantization")

Adjustment = Callable[[Params], Iterator[Params]]
"""Yields the points to run in place of one that was drawn, the most wanted first."""


class Sampler:
    def __init__(self, spec: Spec, standings: Standings, prior: PriorSweeps) -> None:
        self._spec = spec
        self._space = spec.space
        self._objectives = spec.search.objectives
        self._standings = standings
        self._prior = prior
        self._draws: dict[int, Params] = {}
        self._grid = self._space.grid()
        self._present_values = spec.present_values()

    def from_grid(self, seen: set[str]) -> Params | None:
        if self._space.size is None:
            return None
        return next((params for params in self._grid if point(params) not in seen), None)

    def from_tpe(self, trials: Sequence[Trial], seen: set[str], adjust: Adjustment) -> Params | None:
        """Return TPE's first new point that is unlikely to fail, else its least risky one."""
        own = [(self._standings.values(group[0]), rank_key(group, self._objectives)) for group in seed_groups(trials)]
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
                    seed=self._seed(len(trials), attempt), n_startup_trials=2, multivariate=True, group=True
                )
                asked = study.ask()
                drawn = self._space.sample(lambda dimension: suggest(asked, dimension, self._space))  # noqa: B023
            study.tell(asked, state=TrialState.FAIL)  # which TPE ignores
            params = next((params for params in adjust(drawn) if point(params) not in seen), None)
            if params is not None:
                candidates.append((risk(params), attempt, params))
                if candidates[-1][0] <= _TOLERATED_RISK:
                    break
        return min(candidates)[2] if candidates else None

    def _for_optuna(self, values: Params, found: RankKey | None) -> FrozenTrial:
        """Describe a trial to TPE. It keeps away from running ones, and ranks pruned ones by last step, then value."""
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

    def complete(self, entry: Mapping[str, Any]) -> Params:
        """Fill in a partial point: with the spec's own values wherever the space allows them, else by sampling."""
        draw = self._ask_random(0)

        def pick(dimension: Any) -> Any:
            own = self._present_values[dimension.key]
            if dimension.contains(own):
                return list(own) if isinstance(own, tuple) else own
            if self._spec.search.sampler == "grid":
                return dimension.value_at(0)
            return suggest(draw, dimension, self._space)

        return self._space.sample(pick, entry)

    def at_random(
        self, trials: Sequence[Trial], left: int, seen: set[str], previous: Mapping[str, Any]
    ) -> tuple[Params, int] | None:
        """Return one of the `left` seeded points still to run, and its number. It is on the loaded base, if any is."""
        used = {trial.draw for trial in trials}
        candidates: dict[str, tuple[Params, int]] = {}
        for draw in (draw for draw in range(len(trials) + 4 * _LOOK_AHEAD) if draw not in used):
            params = self._draw(draw)
            if point(params) not in seen:
                candidates.setdefault(point(params), (params, draw))
            if len(candidates) == min(left, _LOOK_AHEAD) or (previous.keys().isdisjoint(_BASE_KEYS) and candidates):
                break
        for params, draw in candidates.values():
            if all(params.get(key) == previous.get(key) for key in _BASE_KEYS):
                return params, draw
        return next(iter(candidates.values()), None)

    def _draw(self, draw: int) -> Params:
        if draw not in self._draws:
            asked = self._ask_random(draw + 1)
            self._draws[draw] = self._space.sample(lambda dimension: suggest(asked, dimension, self._space))
        return self._draws[draw]

    def _ask_random(self, draw: int) -> optuna.Trial:
        return optuna.create_study(sampler=optuna.samplers.RandomSampler(self._seed(draw, -1))).ask()

    def _seed(self, number: int, attempt: int) -> int:
        return hash((self._spec.seed, number, attempt)) % 2**32
