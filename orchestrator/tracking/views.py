"""Saved views for MLflow's UI, whose own table opens with no metric or param in it."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from orchestrator.spec.objectives import Objective
from orchestrator.store.journal import metric_key

RANK_TAG = "trial.rank"
VERDICT_TAG = "trial.verdict"
COLOR_TAG = "mlflow.runColor"
RUN_NAME_TAG = "mlflow.runName"
_COLUMNS = ("eval_loss", "peak_memory_gib", "tokens_per_second")
# Each curve, and the metric that comes with it.
_CURVES = {"eval_loss": "eval_loss", "train_loss": "train_loss", "memory_gib": "train_loss"}
USUAL_METRICS = frozenset([*_COLUMNS, *_CURVES.values()])
_TAG = "mlflow.sharedViewState."
_RANKING = "finesweep-ranking"
_FAILURES = "finesweep-failures"
_MACHINES = "finesweep-machines"
_WIDTHS = {
    "tags.`failure.remedy`": 640,
    "tags.`hardware`": 220,
    "tags.`replay.changes`": 260,
    f"tags.`{RANK_TAG}`": 100,
    f"tags.`{VERDICT_TAG}`": 260,
}
_MEASURED_BY_STEP = ("answers", "reported", "preferences")
_TRIALS = "tags.`run.kind` = 'trial'"
# MLflow's own palette repeats, so every trial gets a color, and none is like the winner's.
_WINNERS_COLOR = "#e6007e"
_COLORS = ("#2272b4", "#3caa60", "#de921b", "#04867d", "#8a63bf", "#8ca3b4", "#a6630c", "#4fc1e9")


def place_tags(number: int, *, place: int | None, of: int, mark: str | None, is_first: bool) -> dict[str, str | None]:
    """Return the tags that put a trial's run in the ranking. A run with no place comes last."""
    return {
        RANK_TAG: str(place).zfill(len(str(of))) if place else None,  # the UI sorts tags as text
        VERDICT_TAG: mark,
        COLOR_TAG: _WINNERS_COLOR if is_first else _COLORS[number % len(_COLORS)],
    }


def _columns(kind: str, *keys: str) -> list[str]:
    return [f"{kind}.`{key}`" for key in keys]


def _view(name: str, columns: list[str], **state: Any) -> str:
    # A narrower param would lose its exponent, and show 4.8e-05 as 4.8.
    widths = {column: _WIDTHS.get(column, 190 if column.startswith("params") else 130) for column in columns}
    state |= {"selectedColumns": columns, "columnOrder": columns, "columnWidths": widths}
    return json.dumps({"name": name, "createdAt": 0, "state": json.dumps(state)})


def _charts(objectives: list[str], curves: list[str], swept: Sequence[str]) -> dict[str, Any]:
    """Return the view's charts. The UI draws any other metric in the section `Model metrics`, which starts closed."""

    def chart(name: str, section: str, **fields: Any) -> dict[str, Any]:
        return {"uuid": name, "metricSectionId": section, "deleted": False, "isGenerated": False, **fields}

    line = {"type": "LINE", "xAxisKey": "step", "scaleType": "linear", "xAxisScaleType": "linear", "lineSmoothness": 0}
    # On a linear scale, one trial that diverges flattens all the others.
    logarithmic = line | {"scaleType": "log"}
    charts = [chart(key, "curves", metricKey=key, **(logarithmic if "loss" in key else line)) for key in curves]
    charts.append(chart("lr", "others", metricKey="lr", deleted=True, **line))  # the schedule would read as the setting
    sections = [{"uuid": "curves", "name": "Curves", "display": True, "isReordered": True}]
    if swept:
        chosen = {"selectedParams": list(swept), "selectedMetrics": objectives, "showAllRuns": False}
        charts.append(chart("settings", "sweep", type="PARALLEL", **chosen))
        sections.append({"uuid": "sweep", "name": "Settings", "display": True, "isReordered": True, "columns": 1})
    sections.append({"uuid": "others", "name": "Model metrics", "display": False, "isReordered": True})
    return {"compareRunCharts": charts, "compareRunSections": sections, "isAccordionReordered": True}


def view_tags(objectives: Sequence[Objective], swept: Sequence[str], measured: Collection[str]) -> dict[str, str]:
    """Return experiment tags, in the form that the UI's own `Save view` writes.

    The ranking goes by `place_tags`, since by a metric a trial that ended early could come first.
    Besides the objectives, only what the trials have `measured` gets a column or a chart.
    """
    names = [metric_key(objective.name) for objective in objectives]
    metrics = _columns("metrics", *dict.fromkeys([*names, *(name for name in _COLUMNS if name in measured)]))
    settings = _columns("params", *swept)
    (rank, verdict) = _columns("tags", RANK_TAG, VERDICT_TAG)
    order = {"searchFilter": _TRIALS, "orderByKey": rank, "orderByAsc": True}
    rest = [*_columns("tags", "trial.state", "failure.mode"), *metrics[1:], "tags.`hardware`"]
    columns = [verdict, metrics[0], *settings, *rest, rank]
    followed = [metric_key(one.name) for one in objectives if one.metric.source in _MEASURED_BY_STEP]
    curves = list(dict.fromkeys([*followed, *(curve for curve, figure in _CURVES.items() if figure in measured)]))
    ranking = _view("Ranking", columns, runsHiddenMode="SHOW_ALL", **order, **_charts(names, curves, swept))
    failures = _view(
        "Failures",
        [
            *_columns("tags", "failure.mode", "failure.remedy"),
            *settings,
            *_columns("tags", "failure.phase", "hardware"),
        ],
        searchFilter="tags.`failure.mode` != 'none'",
    )
    details = _columns("tags", "trial.state", "failure.mode", "hardware.memory", "version.torch")
    machines = _view(
        "Machines",
        [*_columns("tags", "hardware", "replay.changes"), *metrics, *details],
        orderByKey="tags.`trial.number`",
        orderByAsc=True,
    )
    return {_TAG + _RANKING: ranking, _TAG + _FAILURES: failures, _TAG + _MACHINES: machines}


def page_of(experiment: Any) -> str:
    """Return where in the UI a sweep is best opened, from the server's root."""
    view = f"&viewStateShareKey={_RANKING}" if _TAG + _RANKING in experiment.tags else ""
    return f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning{view}"
