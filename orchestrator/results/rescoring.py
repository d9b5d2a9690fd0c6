"""Would today's metrics give a sweep's trials the scores that they have? New trials and replays rank beside those."""

import math
from collections.abc import Sequence
from contextlib import suppress

from engine.errors import FinesweepError
from engine.protocol import Answer
from orchestrator.metrics.scoring import MetricError, score_of
from orchestrator.metrics.table import Metric
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.objectives import checkpoint_metric
from orchestrator.store.identity import incomparable
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.store.trial_files import read_answers

_CALLS_TO_SHOW_NOISE = 3


def refuse_other_scores(earlier: SweepInfo, store: Store, metrics: Sequence[Metric]) -> None:
    """Refuse to resume a sweep whose trials these metrics would score differently."""
    difference = scoring_difference(StoredSweep(earlier.name, store), metrics)
    if difference:
        raise incomparable(earlier, [difference])


def scoring_difference(stored: StoredSweep, metrics: Sequence[Metric]) -> str | None:
    """Return why the sweep's scores are not those of these metrics, and how to rank its adapters by them."""
    objectives = {objective.name for objective in stored.objectives}
    for metric in (metric for metric in metrics if metric.name in objectives):
        for trial in stored.trials:
            difference = _difference(stored, trial, metric)
            if difference:
                return f"{difference}. `finesweep evaluate` with --top ranks the old adapters by today's {metric.name}"
    return None


def _difference(stored: StoredSweep, trial: Trial, metric: Metric) -> str | None:
    scored = _scored_answers(stored, trial, metric)
    if not scored:
        return None
    before, answers = scored
    revision = stored.metric_revisions.get(metric.name, "")
    if not metric.function and revision != metric.revision:
        return f"another release made this sweep, and this one scores {metric.name} differently: CHANGELOG.md says how"
    is_edited = revision not in ("", metric.revision)  # before format 4, a function's source was not recorded
    if not answers or metric.needs == "judge" or (metric.takes_rows and answers[0].row is None):
        if is_edited:
            return f"{metric.name} has been edited, and the answers of trial {trial.number} cannot be scored again here"
        return None

    # Even with its source unchanged, a function may read a file or a variable that has changed.
    try:
        now = score_of(metric, answers)
        if is_same_score(now, before) or (not is_edited and _is_noisy(metric, answers, now)):
            return None
        outcome = f"now have {now:.6g}"
    except MetricError as error:
        outcome = f"it now raises {type(error.__cause__).__name__} on them"
    edited = f"{metric.name} has been edited: " if is_edited else ""
    return f"{edited}the answers of trial {trial.number} had {metric.name} {before:.6g}, and {outcome}"


def is_same_score(now: float, before: float) -> bool:
    return math.isclose(now, before, abs_tol=1e-9)


def _is_noisy(metric: Metric, answers: Sequence[Answer], score: float) -> bool:
    """Return whether it scores the same answers differently from call to call, as one that times them does."""
    return any(score_of(metric, answers) != score for _ in range(_CALLS_TO_SHOW_NOISE))


def _scored_answers(stored: StoredSweep, trial: Trial, metric: Metric) -> tuple[float, list[Answer]] | None:
    """Return the score that ranks the trial, if it has one, and its answers where they are kept."""
    answers = []
    if trial.state == "complete" and metric.name in trial.metrics:
        with suppress(FinesweepError):  # a server's files may be out of reach
            answers = stored.answers(trial)
        return trial.metrics[metric.name], answers
    followed = checkpoint_metric(stored.objectives)
    if trial.failure or not (trial.scores and followed and followed.name == metric.name):
        return None
    step = min(trial.scores, key=trial.scores.__getitem__)
    files = stored.files(trial)
    if files:
        answers = read_answers(files.answers_at(step))
    return metric.cost(trial.scores[step]), answers
