"""Reading a sweep back from MLflow alone, as a colleague's machine does."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from engine.data.wording import Wording
from engine.errors import InputError
from orchestrator.spec.objectives import Objective
from orchestrator.spec.problems import suggestion
from orchestrator.spec.schema import FinalOf
from orchestrator.store.older_formats import MadeInFormat
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import FORMAT
from orchestrator.store.tags import trial_of
from orchestrator.tracking.connection import NAME_TAG, Tracking

SWEEP_TAG = "finesweep.sweep"


class SweepTag(BaseModel):
    """An experiment's newest sweep. Several stores may write to one experiment on a team's server."""

    format: int = FORMAT
    id: str
    objectives: tuple[Objective, ...]
    made_in_format: MadeInFormat = 1
    final_of: FinalOf | None = None
    held_out_digest: str | None = None
    reworded_digests: dict[str, str] = {}
    split_wordings: tuple[Wording, ...] = ()
    held_out_overlap: int = 0
    held_out_is_capped: bool = False
    held_out_recalled: int = 0
    metric_revisions: dict[str, str] = {}
    parent: str | None = None
    retain_digest: str | None = None
    revisions: dict[str, str | None] = {}
    """Every model of the sweep: with these, a replay can cut the held-out text as the sweep did."""


def experiment_tags(info: SweepInfo) -> dict[str, str]:
    identity = {SWEEP_TAG: SweepTag.model_validate(info, from_attributes=True).model_dump_json()}
    if info.experiment:
        identity[NAME_TAG] = info.name
    return identity


def sweep_names(tracking: Tracking) -> list[str]:
    with tracking.errors():
        return sorted({found.tags.get(NAME_TAG, found.name) for found in tracking.experiments_with(SWEEP_TAG)})


def read_sweep_tag(tracking: Tracking, name: str) -> SweepTag:
    with tracking.errors():
        found = tracking.find(name)
    if not found or found.lifecycle_stage != "active" or SWEEP_TAG not in found.tags:
        names = sweep_names(tracking)
        hint = suggestion(name, names) if names else "it has none yet"
        raise InputError(f"there is no sweep {name!r} at {tracking.address or tracking.store.root}; {hint}")
    if json.loads(found.tags[SWEEP_TAG])["format"] > FORMAT:
        raise InputError(f"the sweep {name!r} was written by a newer finesweep; upgrade to read it")
    return SweepTag.model_validate_json(found.tags[SWEEP_TAG])


def active_runs(tracking: Tracking, name: str) -> Iterator[Any]:
    client = tracking.client
    token = None
    experiment = tracking.find(name)
    while experiment:
        page = client.search_runs([experiment.experiment_id], order_by=["start_time ASC"], page_token=token)
        yield from page
        token = page.token
        if not token:
            return


def read_runs(tracking: Tracking, name: str) -> list[tuple[str, Trial]]:
    """Return every trial and replay in the experiment, oldest first, each with its sweep's id."""
    with tracking.errors():
        return [
            (run.data.tags["sweep.id"], trial_of(run.data.tags, run.info.run_id))
            for run in active_runs(tracking, name)
            if _is_ours(run)
        ]


def _is_ours(run: Any) -> bool:
    return "sweep.id" in run.data.tags and "trial.config.0" in run.data.tags


def has_artifact(tracking: Tracking, run_id: str, artifact: str) -> bool:
    with tracking.errors():
        return artifact in [
            found.path for found in tracking.client.list_artifacts(run_id, artifact.rpartition("/")[0] or None)
        ]


def download(tracking: Tracking, run_id: str, artifact: str, folder: Path) -> Path | None:
    if not has_artifact(tracking, run_id, artifact):
        return None
    with tracking.errors():
        return Path(tracking.client.download_artifacts(run_id, artifact, str(folder)))


def delete_artifact(tracking: Tracking, run_id: str, artifact: str) -> None:
    with tracking.errors():
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        get_artifact_repository(tracking.client.get_run(run_id).info.artifact_uri).delete_artifacts(artifact)


def metric_history(tracking: Tracking, run_id: str, metric: str) -> list[tuple[int, float]]:
    with tracking.errors():
        return sorted((point.step, point.value) for point in tracking.client.get_metric_history(run_id, metric))
