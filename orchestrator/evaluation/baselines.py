"""Choosing the examples of the few-shot baseline, and scoring what the baselines answered."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from heapq import heappush, heappushpop

from engine.data.conversation import Conversation, Turn
from engine.protocol import Answer
from engine.scores import ExampleScores
from orchestrator.metrics.labels import MOST_LABELS
from orchestrator.metrics.scoring import MetricError, answered_with, constant_answers, score_of
from orchestrator.metrics.table import Metric
from orchestrator.store.baselines import BaselineName, Scores, keep_baseline_answers
from orchestrator.store.trial_files import TrialFiles

DEFAULT_SHOTS = 4


def choose_shots(
    training: Iterable[Conversation],
    held_out: Iterable[Conversation],
    *,
    count: int | None,
    are_labels: bool,
    seed: int,
    system_varies: bool = False,
) -> list[list[Turn]]:
    """Return a random few training examples as turns, none with a held-out prompt. Those to keep longest come first.

    Classes take turns, so that each has an example before any has two. With no `count`, each class gets one.
    """
    wanted = DEFAULT_SHOTS if count is None else count
    if not wanted:
        return []
    asked = {_prompt_of(_as_turns(one, system_varies)) for one in held_out if one.questions}
    draw = random.Random(seed)
    drawn: dict[str, list[tuple[float, int, list[Turn]]]] = {}
    for number, conversation in enumerate(training):
        turns = _as_turns(conversation, system_varies) if conversation.questions else []
        if len(turns) < 2 or _prompt_of(turns) in asked:
            continue
        label = turns[-1]["content"].strip() if are_labels else ""
        if label in drawn or len(drawn) < MOST_LABELS:
            kept = drawn.setdefault(label, [])
            keep = heappush if len(kept) < wanted else heappushpop
            keep(kept, (draw.random(), number, turns))
    if count is None:
        wanted = max(wanted, len(drawn))
    places = [(place, -lot, turns) for kept in drawn.values() for place, (lot, _, turns) in enumerate(sorted(kept))]
    return [turns for *_, turns in sorted(places, key=lambda entry: entry[:2])[:wanted]]


def _prompt_of(turns: Sequence[Turn]) -> str:
    return repr([turn["content"] for turn in turns[:-1]])


def _as_turns(conversation: Conversation, system_varies: bool) -> list[Turn]:
    """Return its first exchange. A chat has one system prompt, so one that belongs to the example joins its prompt."""
    turns = conversation.questions[0].messages
    if conversation.system_prompt is None:
        return turns
    first, *others = turns[1:]
    if system_varies and others:
        first = first | {"content": f"{conversation.system_prompt}\n\n{first['content']}"}
    return [first, *others]


def scores_of(
    answers: Mapping[str, Sequence[Answer]], metrics: Sequence[Metric], rows: ExampleScores | None = None
) -> Scores:
    """Score the `answers` that are given for each metric's name, and the losses in `rows`."""
    figures = {name: value for name, value in rows.summary().items() if math.isfinite(value)} if rows else {}
    if rows and not rows.sizes:
        figures.pop("eval_bits_per_byte", None)
    values = {}
    for metric in metrics:
        own = answers.get(metric.name)
        if not own:
            continue
        with suppress(MetricError):  # a user's function may take only answers of the trained form
            figures[metric.name] = score_of(metric, own)
            if metric.of_answers and not metric.is_detail:
                values[metric.name] = metric.of_answers(own)
    return Scores(metrics=figures, held_out=rows, answer_values=values)


def score_baselines(
    files: TrialFiles,
    metrics: Sequence[Metric],
    tuned: Sequence[Answer],
    answers: Mapping[BaselineName, Sequence[Answer]],
    rows: Mapping[BaselineName, ExampleScores],
) -> dict[BaselineName, Scores]:
    """Score the models' answers to the questions of the `tuned` one, add `constant`, and keep the answers."""
    by_metric: dict[BaselineName, dict[str, list[Answer]]] = {name: {} for name in rows}
    for name, given in answers.items():
        if given and [one.reference for one in given] == [one.reference for one in tuned]:
            with_records = answered_with(tuned, (one.answer for one in given))
            by_metric[name] = {metric.name: with_records for metric in metrics}
            keep_baseline_answers(files, name, with_records)
    by_metric["constant"] = constant_answers(metrics, tuned)
    found = {name: scores_of(given, metrics, rows.get(name)) for name, given in by_metric.items()}
    return {name: scores for name, scores in found.items() if scores.metrics}
