"""A sweep as one HTML page that needs no script and no network."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import jinja2

from engine.planning.applicability import idle_settings
from engine.protocol import Answer
from orchestrator.metrics.table import format_score, header_of
from orchestrator.report import baselines, charts, evaluation, layout, words
from orchestrator.report.cards import cards, change
from orchestrator.report.evaluation import cautions
from orchestrator.report.ranking import by_mean, front_numbers, shortfalls, shown_metrics
from orchestrator.report.terminal import printable
from orchestrator.results import comparison, importance
from orchestrator.results.failures import group_failures, remedy_among
from orchestrator.results.ranking import in_rank_order, ranked
from orchestrator.results.verdict import Verdict
from orchestrator.spec.objectives import Objective, loss_metric
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import as_text, short
from orchestrator.store.eval_results import EvalResult, Exchange
from orchestrator.store.records import Trial
from orchestrator.store.status import SweepStatus

_MOST_CURVES = 30
_MOST_FAILED_CURVES = 6
_MOST_ANSWERS = 8
_ROWS_SHOWN = 16


@dataclass(frozen=True)
class Contents:
    name: str
    objectives: Sequence[Objective]
    trials: Sequence[Trial]
    curve: Callable[[Trial, str], charts.Curve]
    """Called only for the trials that are drawn, since each may be a request to a server."""
    answers: Sequence[Answer | Exchange]
    """The best trial's."""
    runs: Sequence[tuple[str, Trial]] | None
    """Trials and replays; None if MLflow, which alone knows the replays, could not be read."""
    verdict: Verdict | None = None
    eval_results: Sequence[EvalResult] = ()
    """The best trial's."""
    status: SweepStatus | None = None

    @property
    def progress(self) -> SweepStatus:
        """The status, or for a sweep of an earlier release, what its trials show of that."""
        if self.status:
            return self.status
        if any(trial.state == "running" for trial in self.trials):
            return SweepStatus(state="running")
        return SweepStatus(state="ended" if all(trial.finished for trial in self.trials) else "interrupted")

    @property
    def winner(self) -> Trial | None:
        if self.verdict:
            return self.verdict.winner
        return next(iter(ranked(self.trials, self.objectives)), None)


def _shared_base(trials: Sequence[Trial], metric: str) -> float | None:
    bases = [base for trial in trials if math.isfinite(base := trial.metrics.get(f"base_{metric}", math.nan))]
    if bases and math.isclose(min(bases), max(bases), rel_tol=1e-4):
        return bases[0]
    return None


def _curves(contents: Contents, loss: str, colours: dict[int, str]) -> dict[str, Any]:
    ordered = in_rank_order(contents.trials, contents.objectives, contents.winner)
    failed = [trial for trial in ordered if trial.failure and trial.failure.step][:_MOST_FAILED_CURVES]
    chosen = [trial for trial in ordered if not trial.failure][: _MOST_CURVES - len(failed)] + failed
    prefers = any("preference_accuracy" in trial.metrics for trial in chosen)
    panels: dict[str, list[tuple[Trial, charts.Curve]]] = {}
    metrics = ["preference_accuracy", loss, "train_loss"] if prefers else [loss, "train_loss"]
    followed = [one.name for one in contents.objectives if one.metric.source in ("answers", "reported")]
    metrics = distinct([*followed, *metrics])
    for metric in metrics:
        for trial in chosen:
            at_rungs = contents.curve(trial, f"rung_{metric}")
            points = [point for point in sorted([*contents.curve(trial, metric), *at_rungs]) if math.isfinite(point[1])]
            if points:
                base = trial.metrics.get(f"base_{metric}")
                panels.setdefault(metric, []).append((trial, [(0, base), *points] if base else points))
    base = _shared_base(contents.trials, loss)
    return {
        "charts": [
            charts.loss_curves(name, drawn, colours, base if name == loss else None) for name, drawn in panels.items()
        ],
        "legend": {f"trial {number}": colour for number, colour in colours.items()}
        | ({"others": charts.GREY} if len(chosen) > len(colours) + len(failed) else {})
        | ({"failed": charts.RED} if failed else {}),
        "count": len({trial.number for lines in panels.values() for trial, _ in lines}),
    }


def _trade_offs(best: Sequence[Trial], objectives: Sequence[Objective], loss: str) -> list[str]:
    pairs = [(Objective(name="peak_memory_gib"), Objective(name=loss))]
    pairs += [(o, objectives[0]) for o in objectives[1:] if {o.name, objectives[0].name} != {"peak_memory_gib", loss}]
    drawn: list[str] = []
    for across, up in pairs:
        measured = [trial for trial in best if {across.name, up.name} <= trial.metrics.keys()]
        if len(measured) > 1:
            drawn.append(charts.trade_off(measured, across, up))
    return drawn


def _keys(trials: Sequence[Trial]) -> list[str]:
    return distinct(key for trial in trials for key in trial.params)


def _one_a_prompt(answers: Sequence[Answer | Exchange]) -> list[Answer | Exchange]:
    """Keep each prompt's first answer. Data often has several references for a prompt, in neighbouring rows."""
    first: dict[str, Answer | Exchange] = {}
    for answer in answers:
        first.setdefault(answer.prompt, answer)
    return list(first.values())


def _ranking(trials: Sequence[Trial], objectives: Sequence[Objective], loss: str) -> dict[str, Any]:
    """Return the cells that follow a trial's number and outcome: the objectives, then the settings, then the rest."""
    columns: dict[str, list[str]] = {}
    named = {objective.name for objective in objectives}
    metrics = shown_metrics(trials, objectives)
    for name in (name for name in metrics if name in named or name == loss):
        columns[header_of(name)] = [format_score(name, trial.metrics.get(name)) for trial in trials]
        if name == loss and any(f"base_{loss}" in trial.metrics for trial in trials):
            if not _shared_base(trials, loss):
                columns["base"] = [format_score(loss, trial.metrics.get(f"base_{loss}")) for trial in trials]
            columns["loss against base"] = [change(trial, loss) for trial in trials]
    for key in _keys(trials):
        columns[key] = [short(trial.params[key]) if key in trial.params else "" for trial in trials]
    for name in metrics:
        columns.setdefault(header_of(name), [format_score(name, trial.metrics.get(name)) for trial in trials])
    rows = [[cells[at] for cells in columns.values()] for at in range(len(trials))]
    width = layout.width_needed(["trial", "outcome", *columns], [["start_with", "oom_device", *row] for row in rows])
    base = {header_of(name): format_score(name, _shared_base(trials, name)) for name in metrics}
    return {"headers": list(columns), "rows": rows, "base": base, "width": width, "shown": _ROWS_SHOWN}


def _importance(trials: Sequence[Trial], objectives: Sequence[Objective]) -> dict[str, Any]:
    first = objectives[0].name
    scored = [trial for trial in trials if trial.state in ("complete", "pruned") and first in trial.metrics]
    return {
        "shares": {o.name: shares for o in objectives if (shares := importance.importances(trials, o))},
        "charts": [charts.scores_by_setting(scored, key, first) for key in _keys(scored) if len(scored) > 1],
        "is_too_few": sum(trial.finished for trial in trials) < importance.FEWEST_TRIALS
        or sum(trial.state == "complete" for trial in trials) < importance.FEWEST_COMPLETE,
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
    filled = [at for at in range(len(headers)) if any(row[at] not in ("", "0.00") for row in rows)]
    return {
        "headers": [headers[at] for at in filled],
        "rows": [[row[at] for at in filled] for row in rows],
        "repeated": bool(repeated),
        "labels": Counter(run.hardware for _, run in runs if run.hardware),
        "remarks": comparison.notices(compared),
        "whole": contents.runs is not None,
    }


def _settings_in_effect(trial: Trial) -> dict[str, Any]:
    config = trial.config
    idle = idle_settings(config, config.model.quantization)
    settings = {key: value for key, value in config.in_effect().items() if key not in idle}
    if config.generation.examples == 0:
        settings = {key: value for key, value in settings.items() if not key.startswith("generation.")}
    return {key: value for key, value in settings.items() if value not in (None, [], {})}


def _fixed_settings(trials: Sequence[Trial]) -> list[tuple[str, str]]:
    first, *others = [_settings_in_effect(trial) for trial in trials] or [{}]
    return [(key, as_text(value)) for key, value in first.items() if all(one.get(key) == value for one in others)]


def _cautions(contents: Contents) -> list[str]:
    found = list(cautions(contents.eval_results, contents.objectives))
    if contents.verdict:  # which speaks of the first objective itself
        return [*shortfalls(contents.objectives[1:], contents.verdict.baselines), *found]
    return found


def fill(template: str, /, **values: Any) -> str:
    """Return the page that one of this folder's templates makes of these values."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": short, "breakable": layout.breakable, "one_a_prompt": _one_a_prompt}
    modules = {"layout": layout, "evaluation": evaluation, "tables": baselines, "words": words}
    body = environment.get_template(template, globals={"format_score": format_score, **modules}).render(**values)
    # A log can hold control codes, which a browser drops, and half a surrogate pair, which UTF-8 cannot hold.
    text = printable(body.replace("\r\n", "\n")).encode(errors="backslashreplace").decode()
    return f"{layout.SIGNATURE}\n{text}\n"


def render(contents: Contents) -> str:
    trials = contents.trials
    objectives = contents.objectives
    winner = contents.winner
    verdict = contents.verdict
    ordered = in_rank_order(trials, objectives, winner)
    best = [trial for trial in ordered if trial.state == "complete"]
    loss = loss_metric(objectives)
    finished = [trial for trial in trials if trial.finished]
    colours = dict(zip((trial.number for trial in best), charts.LEADERS, strict=False))
    groups = group_failures(trials)
    scored = any(objectives[0].name in trial.metrics for trial in best)
    return fill(
        "page.html.jinja",
        name=contents.name,
        written=datetime.now(UTC),
        status=contents.progress,
        objectives=objectives,
        loss=loss,
        trials=ordered,
        ranking=_ranking(ordered, objectives, loss),
        verdict=verdict,
        cards=list(cards(winner, objectives, verdict, contents.eval_results)) if winner and scored else [],
        cautions=_cautions(contents) if winner and scored else [],
        by_mean=by_mean(trials, objectives, winner) if winner and scored else None,
        eval_results=contents.eval_results,
        states=Counter(trial.state for trial in trials),
        best=winner,
        scored=scored,
        base=_shared_base(trials, loss),
        keys=_keys(trials),
        front=front_numbers(trials, objectives),
        colours=colours,
        curves=_curves(contents, loss, colours),
        data_curve=charts.data_curve(verdict.data_curve) if verdict and verdict.data_curve else None,
        trade_offs=_trade_offs(best, objectives, loss),
        importance=_importance(trials, objectives),
        groups=groups,
        remedies={trial.number: remedy_among(trial, trials) for trial in trials if trial.failure},
        failure_maps=[charts.failure_map(finished, key) for key in _keys(finished) if groups],
        hardware=_hardware(contents),
        answers=_one_a_prompt(contents.answers)[:_MOST_ANSWERS],
        answer_count=len(_one_a_prompt(contents.answers)),
        fixed=_fixed_settings(trials),
    )
