"""What a sweep's MLflow experiment says about it as a whole: its ranking, its verdict and its report."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.store.records import SweepInfo
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.runs import SWEEP_TAG, active_runs
from orchestrator.tracking.views import RANK_TAG, RUN_NAME_TAG, VERDICT_TAG, page_of

REPORT = "report.html"
_REPORT_TAG = "finesweep.report"
_DESCRIPTION_TAG = "mlflow.note.content"
_OUR_DESCRIPTION_TAG = "finesweep.description"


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
    adapter_run: str | None
    """The run that has the winner's adapter."""


def announce(tracking: Tracking, name: str, sweep_id: str, announcement: Announcement) -> None:
    """Put the ranking where MLflow's UI shows it. Leave alone a description that someone has edited."""
    with tracking.errors():
        experiment = _own_experiment(tracking, name, sweep_id)
        if not experiment:
            return
        for run in list(active_runs(tracking, name)):
            _tag_run(tracking, run, announcement.run_tags.get(run.info.run_id, {}))
        tags = dict(announcement.views)
        before = experiment.tags.get(_DESCRIPTION_TAG)
        if not before or _digest(before) == experiment.tags.get(_OUR_DESCRIPTION_TAG):
            text = f"{announcement.headline}. {_links(experiment, announcement.adapter_run)}\n\n{announcement.details}"
            tags |= {_DESCRIPTION_TAG: text, _OUR_DESCRIPTION_TAG: _digest(text)}
        for key, text in tags.items():
            if text != experiment.tags.get(key):
                tracking.decorate(experiment.experiment_id, key, text)


def _links(experiment: Any, adapter_run: str | None) -> str:
    runs = f"#/experiments/{experiment.experiment_id}/runs"
    links = [f"[Open the ranking]({page_of(experiment).removeprefix('/')})"]
    holder = _holder(experiment)
    if holder:
        links.append(f"[Read the report]({runs}/{holder}/artifacts/{REPORT})")
    if adapter_run:
        links.append(f"[Get the adapter]({runs}/{adapter_run}/artifacts/adapter)")
    return " · ".join(links)


def _tag_run(tracking: Tracking, run: Any, wanted: Mapping[str, str | None]) -> None:
    tags = run.data.tags
    if "sweep.id" not in tags:  # someone else's run
        return
    for key, value in ({RANK_TAG: None, VERDICT_TAG: None} | dict(wanted)).items():
        if key == RUN_NAME_TAG and not re.fullmatch(r"(★ )?\d+( \S+=.*)?", tags.get(key, ""), re.DOTALL):
            continue  # someone has renamed it
        if value and value != tags.get(key):
            tracking.client.set_tag(run.info.run_id, key, value)
        elif not value and key in tags:
            tracking.client.delete_tag(run.info.run_id, key)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
