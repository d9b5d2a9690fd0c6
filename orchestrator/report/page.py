"""A sweep as one HTML page that needs no script and no network."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import jinja2

from engine.protocol import Answer
from orchestrator.report import charts, comparison, importance
from orchestrator.report.failures import group_failures
from orchestrator.report.ranking import HEADERS, in_rank_order, shown_metrics
from orchestrator.report.text import figure, printable
from orchestrator.spec.schema import Objective
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import as_text, short
from orchestrator.store.records import Trial, pareto_front, ranked

SIGNATURE = "<!DOCTYPE html><!-- finesweep report -->"
"""How every report begins."""

_MOST_CURVES = 30
_MOST_FAILED_CURVES = 6
_MOST_ANSWERS = 8


@dataclass(frozen=True)
class Contents:
    name: str
    objectives: Sequence[Objective]
    trials: Sequence[Trial]
    curve: Callable[[Trial, str], charts.Curve]
    """Called only for the trials that are drawn, since each may be a request to a server."""
    answers: Sequence[Answer]
    """The best trial's."""
    runs: Sequence[tuple[str, Trial]] | None
    """Trials and replays; None if MLflow, which alone knows the replays, could not be read."""


def _change(trial: Trial, loss: str) -> float | None:
    """Against the trial's own base, which differs between models and quantizations."""
    own, base = trial.metrics.get(loss), trial.metrics.get(f"base_{loss}")
    return own / base - 1 if own is not None and base else None


def _shared_base(trials: Sequence[Trial], loss: str) -> float | None:
    bases = [base for trial in trials if math.isfinite(base := trial.metrics.get(f"base_{loss}", math.nan))]
    return bases[0] if bases and math.isclose(min(bases), max(bases), rel_tol=1e-4) else None


def _curves(contents: Contents, loss: str, colours: dict[int, str]) -> dict[str, Any]:
    ordered = in_rank_order(contents.trials, contents.objectives)
    failed = [trial for trial in ordered if trial.failure and trial.failure.step][:_MOST_FAILED_CURVES]
    chosen = [trial for trial in ordered if not trial.failure][: _MOST_CURVES - len(failed)] + failed
    prefers = any("preference_accuracy" in trial.metrics for trial in chosen)
    panels: dict[str, list[tuple[Trial, charts.Curve]]] = {}
    for metric in ("train_loss", loss, *["preference_accuracy"] * prefers):
        for trial in chosen:
            if points := [point for point in contents.curve(trial, metric) if math.isfinite(point[1])]:
                base = trial.metrics.get(f"base_{metric}")
                panels.setdefault(metric, []).append((trial, [(0, base), *points] if base else points))
    base = _shared_base(contents.trials, loss)
    return {
        "chart": charts.loss_curves(panels, colours, {loss: base} if base else {}) if panels else None,
        "count": len({trial.number for lines in panels.values() for trial, _ in lines}),
    }


def _trade_offs(best: Sequence[Trial], objectives: Sequence[Objective], loss: str) -> list[str]:
    pairs = [(Objective(name="peak_memory_gib"), Objective(name=loss))]
    pairs += [(o, objectives[0]) for o in objectives[1:] if {o.name, objectives[0].name} != {"peak_memory_gib", loss}]
    drawn: list[str] = []
    for across, up in pairs:
        if len(measured := [trial for trial in best if {across.name, up.name} <= trial.metrics.keys()]) > 1:
            drawn.append(charts.trade_off(measured, across, up))
    return drawn


def _importance(trials: Sequence[Trial], objectives: Sequence[Objective]) -> dict[str, Any]:
    first = objectives[0].name
    scored = [trial for trial in trials if trial.state in ("complete", "pruned") and first in trial.metrics]
    return {
        "shares": {o.name: shares for o in objectives if (shares := importance.importances(trials, o))},
        "chart": charts.scores_by_setting(scored, first) if sum(bool(t.params) for t in scored) > 1 else None,
        "fewest": importance.FEWEST_TRIALS,
        "fewest_complete": importance.FEWEST_COMPLETE,
    }


def _hardware(contents: Contents) -> dict[str, Any]:
    runs = contents.runs or [("", trial) for trial in contents.trials]
    compared = comparison.configurations(runs)
    # Most configurations ran once, and the ranking has said all there is about those.
    originals = {one.original.digest for one in compared if one.original}
    repeated = [one for one in compared if len(one.results) > 1 or one.original or one.digest in originals]
    headers, rows = comparison.table(repeated or compared, contents.objectives)
    return {
        "headers": headers,
        "rows": rows,
        "repeated": bool(repeated),
        "labels": Counter(run.hardware for _, run in runs if run.hardware),
        "remarks": comparison.remarks(compared),
        "whole": contents.runs is not None,
    }


def _fixed_settings(trials: Sequence[Trial]) -> dict[str, Any]:
    first, *others = [trial.config.flat() for trial in trials] or [{}]
    return {key: v for key, v in first.items() if v is not None and all(other[key] == v for other in others)}


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": short, "as_text": as_text}
    return environment.get_template("page.html.jinja", globals={"figure": figure, "change": _change})


def render(contents: Contents) -> str:
    trials, objectives = contents.trials, contents.objectives
    best, loss = ranked(trials, objectives), comparison.loss_metric(objectives)
    finished = [trial for trial in trials if trial.finished]
    colours = dict(zip((trial.number for trial in best), charts.LEADERS, strict=False))
    groups = group_failures(trials)
    body = _template().render(
        name=contents.name,
        written=datetime.now(UTC),
        objectives=objectives,
        loss=loss,
        trials=in_rank_order(trials, objectives),
        states=Counter(trial.state for trial in trials),
        best=best[0] if best else None,
        scored=any(objectives[0].name in trial.metrics for trial in best),
        has_loss=any(loss in trial.metrics or f"base_{loss}" in trial.metrics for trial in trials),
        base=_shared_base(trials, loss),
        keys=distinct(key for trial in trials for key in trial.params),
        metrics={name: HEADERS.get(name, name) for name in shown_metrics(trials, objectives) if name != loss},
        front={trial.number for trial in pareto_front(trials, objectives)} if len(objectives) > 1 else set(),
        colours=colours,
        curves=_curves(contents, loss, colours),
        trade_offs=_trade_offs(best, objectives, loss),
        importance=_importance(trials, objectives),
        groups=groups,
        failure_map=charts.failure_map(finished) if groups and any(trial.params for trial in finished) else None,
        hardware=_hardware(contents),
        answers=contents.answers[:_MOST_ANSWERS],
        answer_count=len(contents.answers),
        fixed=_fixed_settings(trials),
    )
    # A log can hold control codes, which a browser drops, and half a surrogate pair, which UTF-8 cannot hold.
    text = printable(body.replace("\r\n", "\n")).encode(errors="backslashreplace").decode()
    return f"{SIGNATURE}\n{text}\n"
