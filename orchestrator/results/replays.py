"""A sweep's replays under new seeds. MLflow keeps them, and the store has a copy, since they can decide the winner."""

import json
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from engine.errors import FinesweepError
from engine.files import write_whole
from orchestrator.results.ranking import SeedGroup
from orchestrator.spec.objectives import Objective
from orchestrator.store.identity import may_change
from orchestrator.store.records import Trial
from orchestrator.tracking.connection import Tracking

_COPY = "seed_replays.json"


@dataclass(frozen=True)
class SeedReplays:
    runs: Sequence[Trial] = ()
    """The finished ones, oldest first."""
    notice: str | None = None
    """If MLflow could not be read, what that means for the winner. The runs are then from the store's copy."""

    def of(self, group: SeedGroup, objective: Objective) -> list[Trial]:
        """Return the newest replay under each seed. Memory and speed compare only on the hardware that ranked it."""
        digests = {trial.config_digest for trial in group}
        own = [run for run in self.runs if run.replay_of in digests]
        if objective.metric.is_resource:
            own = [run for run in own if run.hardware == group[0].hardware and len(run.replay or ()) == 1]
        return list({run.config.seed: run for run in own}.values())


def read_seed_replays(tracking: Tracking, read_runs: Callable[[], Sequence[Trial]], folder: Path | None) -> SeedReplays:
    """Read the replays from MLflow, or failing that from the store's copy.

    `read_runs` asks MLflow for the sweep's runs. `folder` is the sweep's own, if it is in the store.
    """
    if not may_have_replays(tracking):
        return SeedReplays(_read_copy(folder))
    try:
        runs = [run for run in read_runs() if run.finished and _changes_only_the_seed(run)]
    except FinesweepError as error:
        notice = (
            "MLflow could not be read, so the winner is chosen without any replays that this store has not seen yet. "
            f"{error}"
        )
        return SeedReplays(_read_copy(folder), notice)
    if folder:
        _keep_copy(runs, folder / _COPY)
    return SeedReplays(runs)


def _changes_only_the_seed(run: Trial) -> bool:
    return [key for key in run.replay or () if not may_change(key)] == ["seed"]


def may_have_replays(tracking: Tracking) -> bool:
    """Return False if there are surely no replays. This reads SQLite directly, since importing MLflow takes seconds."""
    if tracking.address:
        return True
    database = tracking.store.mlflow_db
    if not database.exists():
        return False
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            return bool(connection.execute("SELECT 1 FROM tags WHERE key = 'replay.of' LIMIT 1").fetchone())
    except sqlite3.DatabaseError:  # MLflow will say what is wrong with it
        return True


def _read_copy(folder: Path | None) -> list[Trial]:
    if folder:
        with suppress(OSError, ValueError):
            return [Trial.model_validate(record) for record in json.loads((folder / _COPY).read_bytes())]
    return []


def _keep_copy(runs: Sequence[Trial], path: Path) -> None:
    text = json.dumps([run.model_dump(mode="json") for run in runs])
    with suppress(OSError):  # the store may be read-only
        before = path.read_text(encoding="utf-8") if path.exists() else "[]"
        if text != before:
            write_whole(path, text)
