"""What a sweep's MLflow experiment says about it as a whole: its progress, its ranking, its verdict and its report."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.store.records import SweepInfo
from orchestrator.store.status import SweepStatus
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.runs import SWEEP_TAG, active_runs
from orchestrator.tracking.views import RANK_TAG, RUN_NAME_TAG, VERDICT_TAG, page_of

REPORT = "report.html"
_REPORT_TAG = "finesweep.report"
_DESCRIPTION_TAG = "mlflow.note.content"
_OUR_DESCRIPTION_TAG = "finesweep.description"
_STATUS_TAG = "finesweep.status"
_STAR = "★ "


def _own_experiment(tracking: Tracking, name: str, sweep_id: str) -> Any:
    """Return the experiment, unless it is gone. On a team's server, a newer sweep may also have taken it over."""
    found = tracking.find(name)
    if found and found.lifecycle_stage == "active" and sweep_id in found.tags.get(SWEEP_TAG, ""):
        return found
    return None


def rename_experiment(tracking: Tracking, info: SweepInfo) -> None:
    with tracking.errors():
        found = _own_experiment(tracking, info.name, info.id)
        if found:
            tracking.rename(found, info.name, info.aside)


def ui_pages(tracking: Tracking, names: Sequence[str]) -> dict[str, str]:
    """Return where in MLflow's UI each of these sweeps is best opened."""
    with tracking.errors():
        found = {name: tracking.find(name) for name in names}
        return {name: page_of(experiment) for name, experiment in found.items() if experiment}


def report_holder(tracking: Tracking, name: str) -> str | None:
    """Return the id of the run that has the sweep's report."""
    with tracking.errors():
        return _holder(tracking.find(name))


def _holder(experiment: Any) -> str | None:
    uri = experiment.tags.get(_REPORT_TAG, "") if experiment else ""
    return uri.removeprefix("runs:/").removesuffix(f"/{REPORT}") or None


def attach_report(tracking: Tracking, run_id: str, page: str) -> None:
    """Give a trial's run the report. An experiment cannot hold files, and a run of its own would look like a trial."""
    with tracking.errors():
        client = tracking.client
        client.log_text(run_id, page, REPORT)
        experiment = client.get_run(run_id).info.experiment_id
        client.set_experiment_tag(experiment, _REPORT_TAG, f"runs:/{run_id}/{REPORT}")


@dataclass(frozen=True)
class Announcement:
    run_tags: Mapping[str | None, Mapping[str, str | None]]
    """By run id, its tags. None removes one."""
    views: dict[str, str]
    headline: str
    """Plain text, which the list of experiments shows."""
    details: str
    """Markdown."""
    adapter_run: str | None = None
    """The run that has the winner's adapter."""
    status: SweepStatus | None = None
    """How far the sweep is. A verdict has none."""


def announce(tracking: Tracking, name: str, sweep_id: str, announcement: Announcement) -> None:
    """Put the ranking where MLflow's UI shows it."""
    with tracking.errors():
        experiment = _own_experiment(tracking, name, sweep_id)
        if not experiment:
            return
        for run in list(active_runs(tracking, name)):
            tag_run(tracking, run, announcement.run_tags.get(run.info.run_id, {}))
        describe(tracking, experiment, sweep_id, announcement)


def describe(tracking: Tracking, experiment: Any, sweep_id: str, announcement: Announcement) -> bool:
    """Set the experiment's own tags, and return whether the server took the views.

    Leave alone a description that someone has edited, and an experiment that a newer sweep has taken over.
    """
    if sweep_id not in experiment.tags.get(SWEEP_TAG, ""):
        return True

    def set_tag(key: str, text: str) -> bool:
        if text != experiment.tags.get(key):
            if not tracking.decorate(experiment.experiment_id, key, text):
                return False
            experiment.tags[key] = text
        return True

    has_views = all(set_tag(key, text) for key, text in announcement.views.items())
    if announcement.status:
        set_tag(_STATUS_TAG, f"{sweep_id} {announcement.status.model_dump_json()}")
    before = experiment.tags.get(_DESCRIPTION_TAG, "")
    if not before or _digest(before) in experiment.tags.get(_OUR_DESCRIPTION_TAG, "").split():
        text = f"{announcement.headline}. {_links(experiment, announcement)}\n\n{announcement.details}"
        if text != before:
            # Both are ours, so that a crash between these two requests does not pass for someone's edit.
            set_tag(_OUR_DESCRIPTION_TAG, f"{_digest(text)} {_digest(before)}")
            set_tag(_DESCRIPTION_TAG, text)
    return has_views


def status_of(tracking: Tracking, name: str, sweep_id: str) -> SweepStatus | None:
    """Return what MLflow last heard from the sweep's owner. An earlier release said nothing."""
    with tracking.errors():
        experiment = _own_experiment(tracking, name, sweep_id)
    owner, _, status = (experiment.tags.get(_STATUS_TAG, "") if experiment else "").partition(" ")
    with suppress(ValueError):  # anyone can edit a tag
        return SweepStatus.model_validate_json(status) if owner == sweep_id else None
    return None


def close_abandoned_runs(tracking: Tracking, name: str, sweep_id: str) -> None:
    """End the runs of the trials that a killed owner left. The next `run` sends their journals again."""
    with tracking.errors():
        for run in list(active_runs(tracking, name)):
            tags = run.data.tags
            if run.info.status == "RUNNING" and (tags.get("sweep.id"), tags.get("run.kind")) == (sweep_id, "trial"):
                tracking.client.set_tag(run.info.run_id, "trial.state", "interrupted")
                tracking.client.set_terminated(run.info.run_id, "KILLED")


def _links(experiment: Any, announcement: Announcement) -> str:
    runs = f"#/experiments/{experiment.experiment_id}/runs"
    links = [f"[Open the ranking]({page_of(experiment).removeprefix('/')})"]
    holder = _holder(experiment)
    if holder and not announcement.status:  # by then it would be of an earlier run
        links.append(f"[Read the report]({runs}/{holder}/artifacts/{REPORT})")
    if announcement.adapter_run:
        links.append(f"[Get the adapter]({runs}/{announcement.adapter_run}/artifacts/adapter)")
    return " · ".join(links)


def tag_run(tracking: Tracking, run: Any, wanted: Mapping[str, str | None]) -> None:
    tags = run.data.tags
    if "sweep.id" not in tags:  # someone else's run
        return
    unmarked = {RANK_TAG: None, VERDICT_TAG: None, RUN_NAME_TAG: tags.get(RUN_NAME_TAG, "").removeprefix(_STAR)}
    for key, value in (unmarked | dict(wanted)).items():
        if key == RUN_NAME_TAG and not re.fullmatch(rf"({_STAR})?\d+( \S+=.*)?", tags.get(key, ""), re.DOTALL):
            continue  # someone has renamed it
        if value and value != tags.get(key):
            tracking.client.set_tag(run.info.run_id, key, value)
        elif not value and key in tags:
            tracking.client.delete_tag(run.info.run_id, key)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
