"""From each candidate's rows to its scores, the tested leads, and the rows that changed."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.data.conversation import Conversation
from engine.data.readers.records import json_of
from engine.errors import InputError
from engine.protocol import Answer
from engine.scores import ExampleScores, Statistic
from orchestrator.evaluation.results import MetricSet
from orchestrator.inference.common_rows import RowId
from orchestrator.inference.row_results import RowResult, joined
from orchestrator.metrics.bootstrap import Interval
from orchestrator.metrics.scoring import answer_metrics
from orchestrator.metrics.table import METRICS, RESOURCES, Metric
from orchestrator.results.between_sweeps import Comparison, Entry, Kind
from orchestrator.results.changes import find_changes
from orchestrator.results.significance import FEWEST_GROUPS, Lead, Run, leads_on_rows
from orchestrator.spec.space import distinct
from orchestrator.store.records import CORE_METRICS, Trial

# Two tokenizers may count a space or a part of a character differently. More than that is a cut answer.
_SAME_SIZE = {"rel_tol": 0.1, "abs_tol": 2}


@dataclass(frozen=True)
class Scored:
    name: str
    kind: Kind
    trial: Trial | None
    rows: Mapping[RowId, tuple[Conversation, RowResult]]
    """Each row in this candidate's own prompt, with its result."""
    trained_on: int | None
    lacking: int
    """How many rows were not asked of anyone, because this candidate lacks them."""


@dataclass(frozen=True)
class _Paired:
    """What all candidates have. Each list has an entry for each candidate."""

    rows: list[RowId]
    """The row of each unit that is resampled: of each answer, or of each row's examples."""
    unanswered: list[int]
    answers: list[list[Answer]]
    losses: list[ExampleScores]
    """Empty unless all have them."""


def compare_rows(
    scored: Sequence[Scored],
    groups: Mapping[RowId, str],
    wanted: MetricSet,
    *,
    source: str,
    tried: int,
    is_asked_for: bool,
) -> Comparison:
    """Rank the candidates, and test the leads. Rows of one group are resampled together.

    Fixed and broken rows are those of the first candidate, against each of the others.
    """
    assert wanted.first
    notices = []
    metric = next((one for one in wanted.on_answers if one.name == wanted.first), None) or METRICS[wanted.first]
    paired = _pair(scored, list(groups), metric, wanted)
    if not paired.rows:
        raise InputError(
            f"no row of {source} could be scored for all candidates. --set data.eval_cutoff_len=N may help"
        )
    have_the_same_tokens = all(one.tokens == paired.losses[0].tokens for one in paired.losses)
    if metric.name == "eval_loss" and not have_the_same_tokens:
        why = "the candidates' tokens differ, so their eval_loss, which is a loss per token, cannot be compared"
        if is_asked_for:
            raise InputError(f"--metric: {why}. Ask for eval_bits_per_byte")
        metric = METRICS["eval_bits_per_byte"]
        notices.append(f"They are ranked by {metric.name}, since {why}.")

    figures = [_figures(paired, at, wanted) for at in range(len(scored))]
    for one, own in zip(scored, figures, strict=True):
        if not math.isfinite(own.get(metric.name, math.nan)):
            raise InputError(f"{one.name} has no finite {metric.name} on these rows")
    order = sorted(range(len(scored)), key=lambda at: metric.cost(figures[at][metric.name]))
    units = [groups[row] for row in paired.rows]
    runs = [Run(figures[at][metric.name], _statistic(paired, at, metric), units) for at in order]
    leads, intervals = _tested(runs, metric, tried, notices)
    # Only a trial could be trained again under another seed, so a lead over anything else has no seed margin.
    leads = [
        lead if scored[order[0]].trial and scored[at].trial else replace(lead, seed_margin=0.0)
        for lead, at in zip(leads, order[1:], strict=True)
    ]
    entries = [
        _entry(scored[at], figures[at], interval, paired.unanswered[at])
        for at, interval in zip(order, intervals, strict=True)
    ]
    shown = [metric.name, *(one.name for one in (*wanted.on_answers, *wanted.on_examples) if not one.is_detail)]
    shown = [name for name in distinct(shown) if all(name in own for own in figures)]
    on_answers = next(iter([metric] if metric.is_generated else wanted.on_answers), None)
    changes = [
        find_changes(on_answers, scored[0].name, paired.answers[0], other.name, answers)
        for other, answers in zip(scored[1:], paired.answers[1:], strict=True)
        if on_answers and answers
    ]
    return Comparison(
        entries=entries,
        shown=[name for name in shown if name != "eval_loss" or have_the_same_tokens],
        source=source,
        leads=leads,
        changes=changes,
        rows=len(set(paired.rows)),
        notices=notices,
    )


def _tested(
    runs: Sequence[Run], metric: Metric, tried: int, notices: list[str]
) -> tuple[list[Lead], list[Interval | None]]:
    if len(set(runs[0].groups)) < FEWEST_GROUPS:
        notices.append(f"Fewer than {FEWEST_GROUPS} different rows are too few to test a lead.")
    try:
        return leads_on_rows(runs, metric, tried)
    except Exception as error:  # a user's function may need what a resample lacks, such as both classes
        if not metric.function:
            raise
        notices.append(f"No lead is tested, since on a resample {metric.name} raised {type(error).__name__}.")
        return leads_on_rows([Run(run.score) for run in runs], metric, tried)


def _pair(scored: Sequence[Scored], rows: Sequence[RowId], metric: Metric, wanted: MetricSet) -> _Paired:
    takes_rows = any(one.takes_rows for one in wanted.on_answers)
    turns = [{row: _by_turn(*one.rows[row], takes_rows) for row in rows} for one in scored]
    if metric.is_generated:
        has = [{row for row in rows if own[row]} for own in turns]
    else:
        has = _rows_with_losses(scored, rows)
    kept = [row for row in rows if all(row in own for own in has)]
    answered = [(row, turn) for row in kept for turn in turns[0][row] if all(turn in own[row] for own in turns)]
    if not wanted.on_answers:
        answered = []
    units = [row for row, _ in answered] if metric.is_generated else kept
    each = [[one.rows[row][1].scores for row in dict.fromkeys(units)] for one in scored]
    return _Paired(
        rows=units,
        unanswered=[one.lacking + len(rows) - len(own) for one, own in zip(scored, has, strict=True)],
        answers=[[own[row][turn] for row, turn in answered] for own in turns],
        losses=[joined(list(filter(None, own))) for own in each] if all(map(all, each)) else [],
    )


def _rows_with_losses(scored: Sequence[Scored], rows: Sequence[RowId]) -> list[set[RowId]]:
    """Return for each candidate the rows in which it was scored on as much of the answer as any other."""
    has: list[set[RowId]] = [set() for _ in scored]
    for row in rows:
        found = [one.rows[row][1].scores for one in scored]
        longest = max(sum(scores.sizes) for scores in found if scores)
        for own, scores in zip(has, found, strict=True):
            if scores and scores.nats and math.isclose(sum(scores.sizes), longest, **_SAME_SIZE):
                own.add(row)
    return has


def _by_turn(conversation: Conversation, result: RowResult, takes_rows: bool) -> dict[int, Answer]:
    """Return the answers by their turn, counted from the last. A turn that does not fit the model has none."""
    answers = list(result.answers or ())
    if takes_rows:
        record = json.loads(json_of(conversation.record))
        answers = [answer.model_copy(update={"row": record}) for answer in answers]
    found = {}
    for turn, question in enumerate(reversed(conversation.questions)):
        if answers and answers[-1].prompt == question.messages[-2]["content"]:
            found[turn] = answers.pop()
    return dict(reversed(found.items()))


def _figures(paired: _Paired, at: int, wanted: MetricSet) -> dict[str, float]:
    figures = paired.losses[at].summary() if paired.losses and paired.losses[at].nats else {}
    if paired.answers[at]:
        figures |= answer_metrics(wanted.on_answers, paired.answers[at])
    return figures


def _statistic(paired: _Paired, at: int, metric: Metric) -> Statistic:
    if not metric.of_examples:
        return metric.statistic(paired.answers[at])
    of_examples = metric.of_examples(paired.losses[at])
    row_of = np.array(paired.losses[at].conversations)
    return lambda weights: of_examples(weights[row_of])


def _entry(scored: Scored, figures: Mapping[str, float], interval: Interval | None, unanswered: int) -> Entry:
    """Return a candidate's entry. A trial keeps only its steps and costs, since its other metrics are of other rows."""
    metrics: dict[str, float | None] = dict.fromkeys(CORE_METRICS)
    if scored.trial:
        metrics |= {name: scored.trial.public_metrics()[name] for name in ("steps", *RESOURCES)}
    return Entry(
        scored.name, scored.kind, metrics | dict(figures), scored.trial, interval, scored.trained_on, unanswered
    )
