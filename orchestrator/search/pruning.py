"""Stopping trials that will not win. Trials are compared at equal percentages of their length."""

from collections.abc import Callable, Sequence
from functools import partial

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
# A trial is judged once this share of its length has passed since its warm-up ended.
_SETTLING = 0.05
# How many times the leader's remaining gain a trial is assumed to have left. High learning rates gain most as
# they decay: at 1, recorded SmolLM2 curves lost their winner in four orders of ten.
_OPTIMISM = 1.5
# How far luck alone may set a trial back, for each objective that `auto` prunes on. An accuracy moves in steps of one
# pair: this is its standard error on a hundred.
_LUCK = {"eval_loss": 0.0, "eval_bits_per_byte": 0.0, "preference_accuracy": 0.05}


def _curve(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """The best loss so far, or the least share of pairs lost, against the share of the trial that is done."""
    steps = sorted(trial.evaluations)
    return np.array(steps) / trial.total_steps, np.minimum.accumulate([trial.evaluations[step] for step in steps])


def cannot_catch_up(trial: Trial, trials: Sequence[Trial], luck: float = 0.0) -> bool:
    """True when even an optimistic guess at the trial's last loss is worse than the best finished one's."""
    finished = [other for other in trials if other.state == "complete" and other.evaluations]
    shares, losses = _curve(trial)
    done, loss = shares[-1], losses[-1]
    if not finished or round(done - trial.config.optimizer.warmup, 6) < _SETTLING:
        return False
    leader_shares, leader_losses = _curve(min(finished, key=lambda other: min(other.evaluations.values())))
    if done < leader_shares[0] - _SETTLING:
        return False
    gain = _OPTIMISM * (np.interp(done, leader_shares, leader_losses) - leader_losses[-1])
    if len(losses) > 1:  # a slow starter shows itself by still falling fast: follow its line in log time
        gain = max(gain, (losses[-2] - loss) * np.log(1 / done) / np.log(done / shares[-2]))
    return bool(loss - gain - luck > leader_losses[-1])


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
        """Tells the pruner the loss at each 5% that the trial has passed."""
        if not trial.evaluations:
            return False
        mirror, (shares, losses) = self._mirrors[trial.number], _curve(trial)
        first, last = (int(share * 100 + 1e-6) // _MARK * _MARK for share in (shares[0], shares[-1]))
        prune = False
        for mark in range(max(first, self._reported.get(trial.number, 0) + _MARK), last + 1, _MARK):
            mirror.report(float(np.interp(mark / 100, shares, losses)), mark)
            self._reported[trial.number] = mark
            prune = mirror.should_prune()
        return prune


def choose_pruner(spec: Spec) -> Pruner | None:
    kind, objectives = spec.search.pruner, spec.search.objectives
    if kind in _OPTUNA_PRUNERS:
        return _OptunaPruner(spec.name, kind)
    # The loss curve says little about any other objective.
    if kind == "auto" and len(objectives) == 1 and objectives[0].name in _LUCK:
        return partial(cannot_catch_up, luck=_LUCK[objectives[0].name])
    return None
