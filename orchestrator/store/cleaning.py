"""Finding and removing what a sweep no longer needs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from engine.errors import InputError
from orchestrator.store.inputs import inputs_in, use_of
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles

Removals = dict[str, list[Path]]
"""Files and folders, by what they are."""


def _run_files(store: Store, run_id: str | None) -> list[Path]:
    """Without `exports`, which registered models point to."""
    return [path for path in store.artifacts.glob(f"{run_id}/artifacts/*") if path.name != "exports"]


def removals(
    store: Store, info: SweepInfo, trials: Sequence[Trial], logged: Sequence[Trial], kept: Sequence[Trial] | None
) -> Removals:
    """`logged` are the runs in the store's MLflow. The adapters of `kept` stay. With None, the whole sweep goes."""
    folders = {trial.number: TrialFiles(store.trial(info.name, trial.number)) for trial in trials}
    found: Removals = {}
    if kept is None:
        files = [path for trial in logged for path in _run_files(store, trial.run_id)]
        files = [store.sweep(info.name), *files, store.replays(info.name)]
        others = list(inputs_in(store, apart_from=info.name))
        for path in files:
            if use := use_of(path, others):
                raise InputError(f"--all would remove {use}, which is in {path}. Remove that sweep first")
        found[f"the whole sweep, with its {len(trials)} trials and their adapters"] = files
    else:
        inputs = list(inputs_in(store))

        def spare_copies(trial: Trial) -> list[Path]:
            copies = [store.artifacts / str(trial.run_id) / "artifacts" / "adapter"]
            if trial.replay is None:
                copies.append(folders[trial.number].adapter)
            if trial in kept or any(use_of(path, inputs) for path in copies):
                return []
            return [path for path in copies if path.exists()]

        spare = {trial.number: spare_copies(trial) for trial in trials if trial.state == "complete"}
        numbers = ", ".join(str(number) for number, copies in spare.items() if copies)
        replays = [trial for trial in logged if trial.replay is not None]
        found[f"the adapters of trials {numbers}"] = [path for copies in spare.values() for path in copies]
        found["the adapters of replays"] = [path for replay in replays for path in spare_copies(replay)]
        found["checkpoints; interrupted and paused trials will start over"] = [f.checkpoint for f in folders.values()]
    found["workers' leftover files"] = [store.scratch(info.name)]
    if not store.is_in_use(apart_from=info.name):
        found["the cache of read and tokenized data, which is rebuilt when needed"] = [store.cache]
    found = {what: [path for path in paths if path.exists()] for what, paths in found.items()}
    return {what: paths for what, paths in found.items() if paths}


def remove(found: Removals) -> None:
    for path in (path for paths in found.values() for path in paths):
        if path.is_dir():
            # Renamed first, so that being interrupted leaves no half of an adapter or of a cache entry.
            doomed = path.with_name(f".{path.name}.partial")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(path.rename(doomed))
        else:
            path.unlink()
