"""Finding and removing what a sweep no longer needs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from orchestrator.store.records import SweepInfo, Trial, pareto_front, ranked
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles

Removals = dict[str, list[Path]]
"""Files and folders, by what they are."""


def _run_files(store: Store, run_id: str | None) -> list[Path]:
    """Without `exports`, which registered models point to."""
    return [path for path in store.artifacts.glob(f"{run_id}/artifacts/*") if path.name != "exports"]


def removals(
    store: Store, info: SweepInfo, trials: Sequence[Trial], logged: Sequence[Trial], keep: int | None, everything: bool
) -> Removals:
    """By default the best adapter stays, or the Pareto front. `logged` are the runs in the store's MLflow."""
    folders = {trial.number: TrialFiles(store.trial(info.name, trial.number)) for trial in trials}
    found: Removals = {}
    if everything:
        files = [path for trial in logged for path in _run_files(store, trial.run_id)]
        files.append(store.replays(info.name))
        found[f"the whole sweep, with its {len(trials)} trials and their adapters"] = [store.sweep(info.name), *files]
    else:
        best = ranked(trials, info.objectives)
        front = pareto_front(trials, info.objectives) if len(info.objectives) > 1 else best[:1]
        kept = front if keep is None else best[:keep]
        spare = sorted(t.number for t in best if t not in kept and folders[t.number].adapter.exists())

        def copies(these: Sequence[Trial]) -> list[Path]:
            return [store.artifacts / str(trial.run_id) / "artifacts" / "adapter" for trial in these]

        adapters = [folders[number].adapter for number in spare] + copies([t for t in best if t not in kept])
        found[f"the adapters of trials {', '.join(map(str, spare))}"] = adapters
        found["the adapters of replays"] = copies([trial for trial in logged if trial.replay is not None])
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
