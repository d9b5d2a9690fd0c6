"""The tables of a verdict's baselines, models and data curve, for a terminal and a page alike."""

from orchestrator.metrics.table import RESOURCES, format_score, header_of
from orchestrator.report.evaluation import span
from orchestrator.report.words import STANDINGS
from orchestrator.results.baselines import Baselines
from orchestrator.results.data_curve import DataCurve
from orchestrator.results.models import ModelResult, Models
from orchestrator.spec.space import distinct

Table = tuple[list[str], list[list[str]]]


def baseline_table(baselines: Baselines, trial: int) -> Table | None:
    """Return None unless there are several baselines, since a sentence says all about one."""
    if not baselines.gain:
        return None
    first = baselines.gain.metric
    names = [first.name, *first.beside]
    scored = {name: scores for name, scores in baselines.scores.items() if first.name in scores}
    if len(scored) < 2:
        return None
    names = [name for name in names if any(name in scores for scores in scored.values())]
    answerers = {f"trial {trial}": baselines.tuned} | {baselines.title(name): one for name, one in scored.items()}
    rows = [[who, *(format_score(name, scores.get(name)) for name in names)] for who, scores in answerers.items()]
    return ["on the same held-out examples", *names], rows


def _model_row(result: ModelResult, metric: str) -> dict[str, str]:
    scores = result.trial.metrics
    gain = result.baselines.gain
    row = {
        "model": result.name,
        "parameters": result.size,
        "best trial": str(result.trial.number),
        metric: format_score(metric, scores.get(metric)),
        "against the winner": STANDINGS[result.lead.standing] if result.lead else "the winner",
    }
    if gain:
        row["its best baseline"] = f"{gain.metric.name} {format_score(gain.metric.name, gain.other)}"
        row["gain"] = f"{gain.size:+.4f}"
        row["interval"] = span(gain.interval, "+")
    return row | {f"training {header_of(name)}": format_score(name, scores.get(name)) for name in RESOURCES}


def model_table(models: Models) -> Table | None:
    if len(models.results) < 2:
        return None
    rows = [_model_row(result, models.metric) for result in models.results]
    headers = distinct(header for row in rows for header in row if any(other.get(header) for other in rows))
    return headers, [[row.get(header, "") for header in headers] for row in rows]


def data_curve_table(curve: DataCurve) -> Table:
    name = curve.last_gain.metric.name
    rows = [[f"{point.examples:,}", format_score(name, point.score), span(point.interval)] for point in curve.points]
    return ["training examples", name, "95% interval"], rows
