"""Stopping a trial for good at one of its evaluations. Trials are compared at equal percentages of their length."""

from collections.abc import Callable, Sequence

import numpy as np
import optuna

from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial

Pruner = Callable[[Trial, Sequence[Trial]], bool]
"""Given a trial that has just been evaluated, and all of the sweep's trials."""

_MARK = 5
_OPTUNA_PRUNERS: dict[str, Callable[[], optuna.pruners.BasePruner]] = {
    "median": lambda: optuna.pruners.MedianPruner(n_startup_trials=2),
    "halving": lambda: optuna.pruners.SuccessiveHalvingPruner(min_resource=25, reduction_factor=2),
    "hyperband": lambda: optuna.pruners.HyperbandPruner(min_resource=25, max_resource=100, reduction_factor=2),
}


def _curve(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """Return the best loss so far, or the least share of pairs lost, against the share of the trial that is done."""
    steps = sorted(trial.evaluations)
    return np.array(steps) / trial.total_steps, np.minimum.accumulate([trial.evaluations[step] for step in steps])


class _OptunaPruner:
    def __init__(self, name: str, kind: str) -> None:
        self._study = optuna.create_study(study_name=name, pruner=_OPTUNA_PRUNERS[kind]())
        self._mirrors: dict[int, optuna.Trial] = {}
        self._reported: dict[int, int] = {}
        self._told: set[int] = set()

    def __call__(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        for other in trials:
            if other.number not in self._mirrors:
                self._mirrors[other.number] = self._study.ask()
            if other.finished and other.number not in self._told:
                self._report(other)
                value = min(other.evaluations.values()) if other.state == "complete" else None
                state = optuna.trial.TrialState.PRUNED if value is None else None
                self._study.tell(self._mirrors[other.number], value, state)
                self._told.add(other.number)
        return self._report(trial)

    def _report(self, trial: Trial) -> bool:
        """Tell the pruner the loss at each 5% that the trial has passed."""
        if not trial.evaluations:
            return False
        mirror = self._mirrors[trial.number]
        (shares, losses) = _curve(trial)
        first, last = (int(share * 100 + 1e-6) // _MARK * _MARK for share in (shares[0], shares[-1]))
        prune = False
        for mark in range(max(first, self._reported.get(trial.number, 0) + _MARK), last + 1, _MARK):
            mirror.report(float(np.interp(mark / 100, shares, losses)), mark)
            self._reported[trial.number] = mark
            prune = mirror.should_prune()
        return prune


def choose_pruner(spec: Spec) -> Pruner | None:
    if spec.search.pruner in _OPTUNA_PRUNERS:
        return _OptunaPruner(spec.name, spec.search.pruner)
    return None
