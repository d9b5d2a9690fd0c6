"""The figures on a report's first screen."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.metrics.scoring import Score
from orchestrator.metrics.table import METRICS, Metric, format_score
from orchestrator.report.ranking import is_measured
from orchestrator.report.words import BETTER
from orchestrator.results.baselines import Baselines
from orchestrator.results.verdict import Verdict
from orchestrator.spec.objectives import Objective, loss_metric
from orchestrator.store.eval_results import EvalResult
from orchestrator.store.records import Trial


class Card(NamedTuple):
    title: str
    value: str
    detail: str


def change(trial: Trial, loss: str) -> str:
    """Return the change in the loss against the trial's own base, which differs between models and quantizations."""
    own = trial.metrics.get(loss)
    base = trial.metrics.get(f"base_{loss}")
    if own is None or not base:
        return ""
    return f"{abs(own / base - 1):.1%} {'lower' if own <= base else 'higher'}"


def _loss(title: str, best: Trial, name: str) -> Iterator[Card]:
    if change(best, name):
        before, after = (format_score(name, best.metrics[key]) for key in (f"base_{name}", name))
        yield Card(title, change(best, name), f"{name} {before} before, {after} after; lower is better")


def _beside(name: str, value: float | None, rival: str) -> list[str]:
    return [] if value is None else [f"{format_score(name, value)} {rival}"]


def _rivals(score: Score, name: str) -> list[str]:
    return [*_beside(name, score.base, "before tuning"), *_beside(name, score.constant, "for a constant answer")]


def _score(metric: Metric, value: float, baselines: Baselines) -> Card:
    details = [BETTER[metric.direction]]
    best = baselines.best_in(metric)
    if best:
        details += _beside(metric.name, baselines.scores[best][metric.name], f"for {baselines.title(best)}")
    return Card(metric.name, format_score(metric.name, value), "; ".join(details))


def _gain(baselines: Baselines) -> Iterator[Card]:
    gain = baselines.gain
    # The loss's own card has its change from the base model.
    if gain and not (gain.metric.is_loss and baselines.best == "base"):
        detail = f"{gain.metric.name}, over {baselines.rival}; {gain.interval_text}"
        yield Card("Gain from tuning", f"{gain.size:+.4f}", detail)


def cards(
    best: Trial, objectives: Sequence[Objective], verdict: Verdict | None, eval_results: Sequence[EvalResult]
) -> Iterator[Card]:
    metrics = best.metrics
    loss = loss_metric(objectives)
    baselines = verdict.baselines if verdict else Baselines()
    for metric in (objective.metric for objective in objectives):
        has_own_card = metric.name == loss and change(best, loss)
        if metric.source in ("answers", "reported", "held_out") and metric.name in metrics and not has_own_card:
            yield _score(metric, metrics[metric.name], baselines)
    # A classifier that was ranked by its loss.
    for scores in (result.metrics for result in eval_results if result.kind == "held_out"):
        score = scores.get("accuracy")
        if score and "accuracy" not in metrics:
            if "accuracy" in baselines.tuned:
                yield _score(METRICS["accuracy"], score.adapter, baselines)
            else:
                yield Card("accuracy", format_score("accuracy", score.adapter), "; ".join(_rivals(score, "accuracy")))
    yield from _gain(baselines)
    if "preference_accuracy" in metrics:
        yield Card("Prefers the better answer", f"{metrics['preference_accuracy']:.1%}", "chance is 50%")
    yield from _loss("Loss on held-out examples", best, loss)
    for lead in verdict.deciding[:1] if verdict else ():
        noise = {"clear": "more than luck", "tied": "may be luck", "unconfirmed": "not yet confirmed"}[lead.standing]
        if lead.standing == "clear" and lead.is_reported:
            noise = "more than luck with the seeds"
        if not lead.size:
            detail = f"both have the same {objectives[0].name}"
        elif lead.size > 0:
            detail = f"{objectives[0].name}, {noise}"
        else:
            detail = f"{objectives[0].name}: it is behind"
        yield Card(f"Lead over trial {lead.rival}", f"{lead.size:.3g}", detail)
    for result in (result for result in eval_results if result.kind == "test" and result.metrics):
        if objectives[0].name in result.metrics:
            name = objectives[0].name
        else:
            name = next(iter(result.metrics))
        score = result.metrics[name]
        yield Card("On the test data", format_score(name, score.adapter), "; ".join([name, *_rivals(score, name)]))
    yield from _loss("Forgetting: loss on data.retain", best, "retain_loss")
    if objectives[0].name == "tokens_per_second":
        yield Card("Speed", format_score("tokens_per_second", metrics["tokens_per_second"]), "tokens a second")
    if is_measured("peak_memory_gib", metrics):
        yield Card(
            "Peak memory in training",
            f"{format_score('peak_memory_gib', metrics['peak_memory_gib'])} GiB",
            f"on {best.hardware}",
        )
