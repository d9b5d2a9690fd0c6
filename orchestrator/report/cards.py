"""The figures on a report's first screen."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.report.comparison import loss_metric
from orchestrator.report.text import figure
from orchestrator.report.verdict import Verdict
from orchestrator.spec.schema import Objective
from orchestrator.store.judgements import Judgement, Score
from orchestrator.store.records import Trial


class Card(NamedTuple):
    title: str
    value: str
    detail: str


def change(trial: Trial, loss: str) -> float | None:
    """Against the trial's own base, which differs between models and quantizations."""
    own, base = trial.metrics.get(loss), trial.metrics.get(f"base_{loss}")
    return own / base - 1 if own is not None and base else None


def _loss(title: str, best: Trial, name: str) -> Iterator[Card]:
    if (share := change(best, name)) is not None:
        before, after = (figure(name, best.metrics[key]) for key in (f"base_{name}", name))
        yield Card(title, f"{share:+z.1%}", f"{name} {before} → {after}")


def _beside(value: float | None, name: str, rival: str) -> list[str]:
    return [] if value is None else [f"{rival} {figure(name, value)}"]


def _rivals(score: Score, name: str) -> list[str]:
    return [*_beside(score.base, name, "base"), *_beside(score.majority, name, "majority")]


def cards(
    best: Trial, objectives: Sequence[Objective], verdict: Verdict | None, judgements: Sequence[Judgement]
) -> Iterator[Card]:
    metrics, loss = best.metrics, loss_metric(objectives)
    for name in (o.name for o in objectives if o.generated and o.name in metrics):
        rivals = [text for who in ("base", "majority") for text in _beside(metrics.get(f"{who}_{name}"), name, who)]
        yield Card(name, figure(name, metrics[name]), ", ".join(rivals))
    # A classifier that was ranked by its loss.
    for scores in (judgement.metrics for judgement in judgements if judgement.kind == "held_out"):
        if (score := scores.get("accuracy")) and "accuracy" not in metrics:
            yield Card("accuracy", figure("accuracy", score.adapter), ", ".join(_rivals(score, "accuracy")))
    if "preference_accuracy" in metrics:
        yield Card("Prefers the better answer", f"{metrics['preference_accuracy']:.1%}", "chance is 50%")
    yield from _loss("Against the base model", best, loss)
    for lead in verdict.leads[:1] if verdict else ():
        noise = {"clear": "more than noise", "tied": "within noise", "unconfirmed": "not yet confirmed"}[lead.standing]
        detail = f"{objectives[0].name}, {noise}" if lead.size >= 0 else f"{objectives[0].name}: it is behind"
        yield Card(f"Lead over trial {lead.rival}", f"{lead.size:.3g}", detail)
    for judgement in (judgement for judgement in judgements if judgement.kind == "test" and judgement.metrics):
        name = objectives[0].name if objectives[0].name in judgement.metrics else next(iter(judgement.metrics))
        score = judgement.metrics[name]
        yield Card("On the test data", figure(name, score.adapter), ", ".join([name, *_rivals(score, name)]))
    yield from _loss("Forgetting", best, "retain_loss")
    if objectives[0].name == "tokens_per_second":
        yield Card("Speed", figure("tokens_per_second", metrics["tokens_per_second"]), "tokens a second")
    if "peak_memory_gib" in metrics:
        yield Card("Peak memory", f"{figure('peak_memory_gib', metrics['peak_memory_gib'])} GiB", f"on {best.hardware}")
