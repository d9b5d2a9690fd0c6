"""Finding and removing what a sweep no longer needs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from orchestrator.records import SweepInfo, Trial, pareto_front, ranked
from orchestrator.search.ledger import delete_study
from orchestrator.tracking import runs
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.store import Store

Removals = dict[str, list[Path]]
"""Files and folders, by what they are."""


def _run_files(store: Store, run_id: str | None) -> list[Path]:
    """Without `exports`, which registered models point to."""
    return [path for path in store.artifacts.glob(f"{run_id}/artifacts/*") if path.name != "exports"]


def removals(store: Store, info: SweepInfo, trials: Sequence[Trial], keep: int | None, everything: bool) -> Removals:
    """By default the best adapter stays, or with several objectives the Pareto front."""
    journals = {trial.number: Journal(store.trial(info.name, trial.number)) for trial in trials}
    in_store = store.mlflow_db.exists() and not info.tracking_uri
    logged = [trial for _, trial in runs.read_runs(Tracking(store), info.name)] if in_store else []
    found: Removals = {}
    if everything:
        files = [path for trial in logged for path in _run_files(store, trial.run_id)]
        files.append(store.replays(info.name))
        found[f"the whole sweep, with its {len(trials)} trials and their adapters"] = [store.sweep(info.name), *files]
    else:
        best = ranked(trials, info.objectives)
        front = pareto_front(trials, info.objectives) if len(info.objectives) > 1 else best[:1]
        kept = front if keep is None else best[:keep]
        spare = sorted(t.number for t in best if t not in kept and journals[t.number].adapter.exists())

        def copies(these: Sequence[Trial]) -> list[Path]:
            return [store.artifacts / str(trial.run_id) / "artifacts" / "adapter" for trial in these]

        adapters = [journals[number].adapter for number in spare] + copies([t for t in best if t not in kept])
        found[f"the adapters of trials {', '.join(map(str, spare))}"] = adapters
        found["the adapters of replays"] = copies([trial for trial in logged if trial.replay is not None])
        found["checkpoints; interrupted trials will start over"] = [j.checkpoint for j in journals.values()]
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


def forget(store: Store, info: SweepInfo) -> None:
    """Drops a sweep from the store's databases. A team's server keeps its copy."""
    delete_study(store, info.name)
    if store.mlflow_db.exists():
        tracking = Tracking(store)
        with tracking.errors():
            found = tracking.client.get_experiment_by_name(info.name)
            if found and found.lifecycle_stage == "active":
                # A deleted experiment would still hold its name.
                tracking.client.rename_experiment(found.experiment_id, f"{info.name[:150]}-{info.id[:6]}")
                tracking.client.delete_experiment(found.experiment_id)
