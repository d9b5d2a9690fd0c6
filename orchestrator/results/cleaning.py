"""`clean`: freeing a sweep's disk space."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.units import format_bytes
from orchestrator.base.reporter import Reporter
from orchestrator.results.ranking import pareto_front, ranked
from orchestrator.results.stored import StoredSweep
from orchestrator.results.verdict import verdict_of
from orchestrator.store.inputs import inputs_in, use_of
from orchestrator.store.ledger import delete_study
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store, size_of
from orchestrator.store.trial_files import TrialFiles
from orchestrator.tracking.connection import Tracking

Removals = dict[str, list[Path]]
"""Files and folders, by what they are."""


def _run_files(store: Store, run_id: str | None) -> list[Path]:
    """Return a run's files, without `exports`, which registered models point to."""
    return [path for path in store.artifacts.glob(f"{run_id}/artifacts/*") if path.name != "exports"]


def removals(
    store: Store, info: SweepInfo, trials: Sequence[Trial], logged: Sequence[Trial], kept: Sequence[Trial] | None
) -> Removals:
    """Return what to remove. The adapters of `kept` stay, and if that is None the whole sweep goes.

    `logged` are the runs in the store's MLflow.
    """
    folders = {trial.number: TrialFiles(store.trial(info.name, trial.number)) for trial in trials}
    found: Removals = {}
    if kept is None:
        files = [path for trial in logged for path in _run_files(store, trial.run_id)]
        files = [store.sweep(info.name), *files, store.replays(info.name)]
        others = list(inputs_in(store, apart_from=info.name))
        for path in files:
            use = use_of(path, others)
            if use:
                raise InputError(f"--all would remove {use}, which is in {path}. Remove that sweep first")
        found[f"the whole sweep, with its {len(trials)} trials and their adapters"] = files
    else:
        inputs = list(inputs_in(store))

        def spare_copies(trial: Trial) -> list[Path]:
            copies = [store.artifacts / str(trial.run_id) / "artifacts" / "adapter"]
            if trial.replay is None:
                copies += [folders[trial.number].adapter, folders[trial.number].written]
            if trial in kept or any(use_of(path, inputs) for path in copies):
                return []
            return [path for path in copies if path.exists()]

        spare = {trial.number: spare_copies(trial) for trial in trials if trial.state == "complete"}
        numbers = ", ".join(str(number) for number, copies in spare.items() if copies)
        replays = [trial for trial in logged if trial.replay is not None]
        found[f"the adapters of trials {numbers}"] = [path for copies in spare.values() for path in copies]
        found["the adapters of replays"] = [path for replay in replays for path in spare_copies(replay)]
        found["checkpoints; interrupted and paused trials will start over"] = [
            path for files in folders.values() for path in (files.checkpoint, files.program_files)
        ]
    found["workers' leftover files"] = [store.scratch(info.name)]
    if not store.is_in_use(apart_from=info.name):
        found["the cache of read and tokenized data, which is rebuilt when needed"] = [store.cache]
    found = {what: [path for path in paths if path.exists()] for what, paths in found.items()}
    return {what: paths for what, paths in found.items() if paths}


def remove_all(found: Removals) -> None:
    for path in (path for paths in found.values() for path in paths):
        if path.is_dir():
            # Renamed first, so that being interrupted leaves no half of an adapter or of a cache entry.
            doomed = path.with_name(f".{path.name}.partial")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(path.rename(doomed))
        else:
            path.unlink()


def clean_sweep(
    stored: StoredSweep, reporter: Reporter, *, keep: int | None, everything: bool, may_remove: Callable[[], bool]
) -> dict[str, Any]:
    """Say what will go, and remove it if `may_remove` then agrees. Return the bytes of each kind of thing."""
    if everything and keep is not None:
        raise InputError("--all keeps nothing, so it cannot go with --keep")
    store = stored.store
    info = store.info(stored.name)
    with store.own(info.name), store.own(info.name, "replay"):
        logged = []
        if store.mlflow_db.exists() and not info.tracking_uri:
            logged = [trial for _, trial in stored.runs]
        kept = None if everything else worth_keeping(stored, keep)
        if kept and stored.seed_replays.notice:
            reporter.notify(stored.seed_replays.notice)
        found = removals(store, info, stored.trials, logged, kept)
        sizes = {what: size_of(*paths) for what, paths in found.items()}
        reporter.say("This will go:" if found else "There is nothing to clean.")
        for what, size in sizes.items():
            reporter.say(f"  {format_bytes(size):>10}  {what}")
        if not found or not may_remove():
            return {"bytes": sizes, "removed": False}
        remove_all(found)
        if everything:
            delete_study(store, info.name)
            if store.mlflow_db.exists():  # a team's server keeps its copy
                Tracking(store, None, info.experiment).retire(info.name, info.aside)
        reporter.say(f"Freed {format_bytes(sum(sizes.values()))}.")
    return {"bytes": sizes, "removed": True}


def worth_keeping(stored: StoredSweep, most: int | None) -> list[Trial]:
    """Return the trials and replays whose adapters `clean` keeps: the best `most`, or all that may be the best."""
    best = ranked(stored.trials, stored.objectives)
    if not best:
        return []
    winner = stored.winner()
    if most is not None:
        return [winner, *(trial for trial in best if trial.number != winner.number)][:most]
    wanted = [winner, *map(stored.trial, verdict_of(stored).rivals("tied"))]
    if len(stored.objectives) > 1:
        wanted += pareto_front(stored.trials, stored.objectives)
    return [found for found in map(stored.with_adapter, wanted) if found]
