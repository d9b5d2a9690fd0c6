"""Saved views for MLflow's UI, whose own table opens with no metric or param in it."""

import json
from typing import Any

from orchestrator.store.journal import metric_key
from orchestrator.store.records import SweepInfo

_TAG = "mlflow.sharedViewState."
_REMEDY = "tags.`failure.remedy`"
_RANKING, _FAILURES = "finesweep-ranking", "finesweep-failures"


def _columns(kind: str, *keys: str) -> list[str]:
    return [f"{kind}.`{key}`" for key in keys]


def _view(name: str, columns: list[str], **state: Any) -> str:
    # A narrower param would lose its exponent, and show 4.8e-05 as 4.8.
    widths = {column: 190 if column.startswith("params") else 130 for column in columns} | {_REMEDY: 800}
    state |= {"selectedColumns": columns, "columnOrder": columns, "columnWidths": widths}
    return json.dumps({"name": name, "createdAt": 0, "state": json.dumps(state)})


def view_tags(info: SweepInfo) -> dict[str, str]:
    """Experiment tags, in the form that the UI's own `Save view` writes."""
    first = info.objectives[0]
    objectives = [metric_key(objective.name) for objective in info.objectives]
    metrics = _columns("metrics", *dict.fromkeys([*objectives, "eval_loss", "peak_memory_gib", "tokens_per_second"]))
    settings = _columns("params", *info.swept)
    chart = {"uuid": "settings", "metricSectionId": "sweep", "type": "PARALLEL", "deleted": False, "isGenerated": False}
    chart |= {"selectedParams": info.swept, "selectedMetrics": objectives, "showAllRuns": True}
    section = {"uuid": "sweep", "name": "Sweep", "display": True, "isReordered": True, "columns": 1}
    curves = {"uuid": "curves", "name": "Model metrics", "display": True}  # the UI fills a section of this name
    ranking = _view(
        "Ranking",
        [metrics[0], *_columns("tags", "trial.state", "failure.mode"), *settings, *metrics[1:], "tags.`hardware`"],
        # A trial that ended early can be the smallest or the fastest.
        searchFilter="tags.`trial.state` = 'complete'" * (first.name in ("peak_memory_gib", "tokens_per_second")),
        orderByKey=metrics[0],
        orderByAsc=first.direction == "minimize",
        runsHiddenMode="SHOW_ALL",
        **({"compareRunCharts": [chart], "compareRunSections": [section, curves]} if info.swept else {}),
    )
    failures = _view(
        "Failures",
        [*_columns("tags", "failure.mode", "failure.phase", "hardware"), *settings, _REMEDY],
        searchFilter="tags.`failure.mode` != 'none'",
    )
    return {_TAG + _RANKING: ranking, _TAG + _FAILURES: failures}


def page_of(experiment: Any) -> str:
    """Where in the UI a sweep is best opened, from the server's root."""
    view = f"&viewStateShareKey={_RANKING}" * (_TAG + _RANKING in experiment.tags)
    return f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning{view}"
