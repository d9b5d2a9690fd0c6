"""The sweep's Optuna study, which holds every trial's params and outcome."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.trial import TrialState

from engine.errors import InputError
from engine.scores import cost
from orchestrator.spec.distributions import translate
from orchestrator.spec.objectives import Objective, monitor_metric
from orchestrator.spec.space import Space
from orchestrator.store.databases import Schema
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from orchestrator.store.tags import trial_of
from orchestrator.store.trial_files import TrialFiles

# A failed trial is PRUNED: samplers never see one that is FAIL, and so walk into it again.
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
    "running": TrialState.RUNNING,
    "paused": TrialState.WAITING,
    "interrupted": TrialState.WAITING,
}
_RECORD = "finesweep"


def _build(uri: str) -> None:
    optuna.storages.RDBStorage(uri).engine.dispose()


def _upgrade(uri: str) -> None:
    storage = optuna.storages.RDBStorage(uri, skip_compatibility_check=True, skip_table_creation=True)
    storage.upgrade()
    storage.engine.dispose()


_SCHEMA = Schema("Optuna", Path(optuna.storages.__file__).parent / "_rdb" / "alembic", _build, _upgrade)


def open_storage(store: Store) -> optuna.storages.RDBStorage:
    uri = store.database(store.optuna_db, _SCHEMA)
    return optuna.storages.RDBStorage(uri, engine_kwargs={"connect_args": {"timeout": 60}})


def read_trials(store: Store, name: str) -> list[Trial]:
    """Return the sweep's trials. This works for any process, while the sweep runs or not."""
    running = store.is_running(name)
    rows = []
    if store.optuna_db.exists() and name in optuna.get_all_study_names(storage := open_storage(store)):
        rows = storage.get_all_trials(storage.get_study_id_from_name(name), deepcopy=False)
    trials = _records(rows) if running else with_journals(_records(rows), store, name)
    for trial in trials:
        trial.run_id = TrialFiles(store.trial(name, trial.number)).cursor().run_id
        if trial.state == "running" and not running:
            trial.move("interrupt")
    return trials


def _records(rows: Sequence[optuna.trial.FrozenTrial]) -> list[Trial]:
    return [Trial.model_validate(row.user_attrs[_RECORD]) for row in rows]


def delete_study(store: Store, name: str) -> None:
    storage = open_storage(store)
    if name in optuna.get_all_study_names(storage):
        optuna.delete_study(study_name=name, storage=storage)


def copy_study(store: Store, name: str, new_name: str) -> None:
    storage = open_storage(store)
    if name in optuna.get_all_study_names(storage):
        delete_study(store, new_name)  # a copy that was cut short
        optuna.copy_study(from_study_name=name, from_storage=storage, to_storage=storage, to_study_name=new_name)


class Ledger:
    """Writes trials to the study. Only the process that owns the sweep may use it."""

    def __init__(self, store: Store, name: str, objectives: Sequence[Objective], space: Space) -> None:
        self._storage = open_storage(store)
        self._objectives = objectives
        self._space = space
        directions = [objective.direction for objective in objectives]
        optuna.create_study(storage=self._storage, study_name=name, directions=directions, load_if_exists=True)
        self._study = self._storage.get_study_id_from_name(name)
        rows = self._storage.get_all_trials(self._study, deepcopy=False)
        found = with_journals(_records(rows), store, name)
        lost = [number for number, trial in enumerate(found) if trial.number != number]
        if lost:
            raise InputError(
                f"neither {store.optuna_db} nor a journal has trial {lost[0]} of {name!r}, so the sweep cannot go on. "
                "Restore either from a copy, or pass --restart, which sets the sweep aside"
            )
        self.trials = found[: len(rows)]
        self.rebuilt = found[len(rows) :]
        """Trials that the study had lost."""
        self._states = {row.number: row.state for row in rows}
        self._distributions = {name: found for row in rows for name, found in row.distributions.items()}
        for trial in self.rebuilt:
            self.add(trial)
        for trial in self.trials:
            if trial.finished and not self._states[trial.number].is_finished():
                self.save(trial)

    def add(self, trial: Trial) -> None:
        """Add a trial in one transaction, so that no trial is ever without its record."""
        params, distributions = translate(trial.params, self._space)
        names = {name: self._stored_name(name, distribution) for name, distribution in distributions.items()}
        row = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={names[name]: value for name, value in params.items()},
            distributions={names[name]: distribution for name, distribution in distributions.items()},
            user_attrs={_RECORD: trial.model_dump(mode="json")},
        )
        self._storage.create_new_trial(self._study, row)
        self._states[trial.number] = TrialState.RUNNING
        self.trials.append(trial)

    def _stored_name(self, name: str, distribution: BaseDistribution) -> str:
        """Return the parameter's name in the study, with a suffix if its choices changed, which Optuna would refuse."""
        try:
            check_distribution_compatibility(self._distributions.setdefault(name, distribution), distribution)
        except ValueError:
            return f"{name} ({zlib.crc32(repr(distribution).encode()):08x})"
        return name

    def save(self, trial: Trial) -> None:
        """Save the trial's record, then Optuna's own state. After a crash between the two, the next start sets that."""
        row = self._storage.get_trial_id_from_study_id_trial_number(self._study, trial.number)
        self._storage.set_trial_user_attr(row, _RECORD, trial.model_dump(mode="json"))
        state = _STATES[trial.state]
        if state != self._states[trial.number]:
            worst = {"minimize": float("inf"), "maximize": float("-inf")}
            values = [trial.metrics.get(objective.name, worst[objective.direction]) for objective in self._objectives]
            self._storage.set_trial_state_values(row, state, values if state == TrialState.COMPLETE else None)
            self._states[trial.number] = state


def with_journals(known: list[Trial], store: Store, name: str) -> list[Trial]:
    """Return the trials with those that only the journals know, in trial order.

    A journal ends after the ledger has been told, so one that is ahead of it is right.
    """
    trials = {trial.number: trial for trial in known}
    info = store.find(name)
    for folder in store.sweep(name).glob("trials/[0-9]*"):
        own = trials.get(int(folder.name)) if folder.name.isdigit() else None
        if own and own.finished:
            continue
        found = _from_journal(TrialFiles(folder), info.objectives if info else ())
        if found and (found.finished or not own or len(found.rungs) > len(own.rungs)):
            trials[found.number] = found
    return [trials[number] for number in sorted(trials)]


def _from_journal(files: TrialFiles, objectives: Sequence[Objective]) -> Trial | None:
    events = [event for event, _ in files.journal.events()]
    tags = {key: value for event in events for key, value in event.tags.items()}
    if not tags:
        return None
    trial = trial_of(tags)
    if objectives and not trial.config.known_loss:  # then the objective is the only curve that it is sure to have
        metric = objectives[0].metric
        trial.evaluations = {e.step: metric.cost(e.metrics[metric.name]) for e in events if metric.name in e.metrics}
        return trial
    curve = monitor_metric(objectives, [trial.config.train.loss])
    trial.evaluations = {e.step: cost(e.metrics, curve) for e in events if curve in e.metrics and not e.status}
    return trial
