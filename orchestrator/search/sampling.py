"""Proposing the next trial's params.

The sampler works on a study in memory that is rebuilt from the trials' records in today's space, so old trials inform
it after the space has changed. It is seeded from the trial's number, so a resumed sweep goes on as an unbroken one.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.trial import TrialState

from engine.scores import tie_break
from orchestrator.search.risk import failure_risk
from orchestrator.spec.distributions import suggest, translate
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial, costs

_TRIES_FOR_A_NEW_POINT = 8
_TOLERATED_RISK = 0.25
_LOOK_AHEAD = 64
_BASE_KEYS = ("model.name", "model.precision", "model.quantization")


@dataclass(frozen=True)
class Proposal:
    params: dict[str, Any]
    start_with: bool = False
    draw: int | None = None


def _point(params: Mapping[str, Any]) -> str:
    return json.dumps(params, sort_keys=True)


class Sampler:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._space = spec, spec.space
        self._objectives = spec.search.objectives
        self._study = optuna.create_study(directions=["minimize"] * len(self._objectives))
        self._running: dict[int, int] = {}
        self._settings: dict[int, dict[str, Any]] = {}
        self._draws: dict[int, dict[str, Any]] = {}
        self._grid = self._space.grid()

    def _values(self, trial: Trial) -> dict[str, Any]:
        """Its params, and what it was fixed at for keys that have been swept since."""
        if trial.number not in self._settings:
            self._settings[trial.number] = trial.config.flat() | trial.params
        return self._settings[trial.number]

    def tell(self, trial: Trial) -> None:
        if trial.number in self._running:  # that entry only held the place; the record follows
            self._study.tell(self._running.pop(trial.number), state=TrialState.FAIL)
        params, distributions = translate(self._values(trial), self._space)
        complete = trial.state == "complete"
        # TPE ranks pruned trials by their last value. They stop at different steps, so we give their best at one step.
        pruned = trial.state == "pruned" and len(self._objectives) == 1
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if complete else TrialState.PRUNED,
                values=self._costs(trial) if complete else None,
                params=params,
                distributions=distributions,
                intermediate_values={1: min(trial.evaluations.values())} if pruned else None,
                constraints={"failed": float(trial.state == "failed")},
            )
        )

    def _costs(self, trial: Trial) -> list[float]:
        """Many trials can win the same number of pairs."""
        named = zip(costs(trial, self._objectives), self._objectives, strict=True)
        return [value + tie_break(trial.metrics) * (o.name == "preference_accuracy") for value, o in named]

    def propose(self, trials: Sequence[Trial], previous: Mapping[str, Any]) -> Proposal | None:
        """None when a grid is done. `previous` is this worker's last trial, whose base it still holds."""
        search, number = self._spec.search, len(trials)
        started = [trial.params for trial in trials if trial.start_with]
        for entry in search.start_with:
            match = next((p for p in started if all(p.get(key) == value for key, value in entry.items())), None)
            if match is None:
                return Proposal(self._complete(entry), start_with=True)
            started.remove(match)
        seen = {_point(self._as_sampled(trial)) for trial in trials}
        if search.sampler == "grid" or not self._space:
            return next((Proposal(point) for point in self._grid if _point(point) not in seen), None)

        total = self._spec.trial_count
        random_trials = total if search.sampler == "random" else min(total, max(4, min(10, total // 3)))
        if number < random_trials:
            return self._random(trials, random_trials - number, seen, previous)
        return self._informed(trials, seen) or self._random(trials, 1, seen, previous)

    def _informed(self, trials: Sequence[Trial], seen: set[str]) -> Proposal | None:
        """TPE's first new point that is unlikely to fail, else its least risky one."""
        ended = [trial for trial in trials if trial.finished]
        risk = failure_risk([self._values(t) for t in ended], [t.state == "failed" for t in ended], self._space)
        candidates = []
        for attempt in range(_TRIES_FOR_A_NEW_POINT):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                self._study.sampler = optuna.samplers.TPESampler(
                    seed=self._seed(len(trials), attempt), n_startup_trials=2, multivariate=True, group=True
                )
                asked = self._study.ask()
                params = self._space.sample(lambda dimension: suggest(asked, dimension, self._space))  # noqa: B023
            self._study.tell(asked, state=TrialState.FAIL)  # which TPE ignores
            if _point(params) not in seen:
                candidates.append((risk(params), attempt, params))
                if candidates[-1][0] <= _TOLERATED_RISK:
                    break
        if not candidates:
            return None
        params = min(candidates)[2]
        # While it runs, parallel workers keep away from it.
        values, distributions = translate(self._space.settings | params, self._space)
        self._study.add_trial(
            optuna.trial.create_trial(state=TrialState.RUNNING, params=values, distributions=distributions)
        )
        self._running[len(trials)] = len(self._study.get_trials(deepcopy=False)) - 1
        return Proposal(params)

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

    def _random(self, trials: Sequence[Trial], left: int, seen: set[str], previous: Mapping[str, Any]) -> Proposal:
        """Of the `left` seeded points still to run, one on the base that is loaded, if there is one."""
        used = {trial.draw for trial in trials}
        exhausted = (size := self._space.size) is not None and len(seen) >= size
        candidates: dict[str, int] = {}
        unused = [draw for draw in range(len(trials) + 4 * _LOOK_AHEAD) if draw not in used]
        for draw in unused:
            if (point := _point(self._draw(draw))) not in seen:
                candidates.setdefault(point, draw)
            if exhausted or len(candidates) == min(left, _LOOK_AHEAD):
                break
        draws = list(candidates.values()) or unused[:1]
        same_base = (d for d in draws if all(self._draw(d).get(key) == previous.get(key) for key in _BASE_KEYS))
        draw = next(same_base, draws[0])
        return Proposal(self._draw(draw), draw=draw)

    def _draw(self, draw: int) -> dict[str, Any]:
        if draw not in self._draws:
            asked = self._ask_random(draw + 1)
            self._draws[draw] = self._space.sample(lambda dimension: suggest(asked, dimension, self._space))
        return self._draws[draw]

    def _ask_random(self, draw: int) -> optuna.Trial:
        return optuna.create_study(sampler=optuna.samplers.RandomSampler(self._seed(draw, -1))).ask()

    def _seed(self, number: int, attempt: int) -> int:
        return hash((self._spec.seed, number, attempt)) % 2**32
