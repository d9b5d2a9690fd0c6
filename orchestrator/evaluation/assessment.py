"""Having a worker score an adapter on a file, and making an `EvalResult` of what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from engine import protocol
from engine.config import TrialConfig
from engine.data.conversation import Conversation, read_conversations
from engine.scores import ExampleScores
from engine.units import counted
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.grouping import Grouping
from orchestrator.evaluation.results import MetricSet, with_answers
from orchestrator.evaluation.samples import Sample, TrainOverlap
from orchestrator.metrics.scoring import Score, score_examples
from orchestrator.metrics.table import METRICS
from orchestrator.store.eval_results import WORST_SHOWN, EvalResult, Kind
from orchestrator.store.records import Trial
from orchestrator.workers.interface import OutOfMemoryError, Worker

_RETAIN_ANSWERS = 4


@dataclass(frozen=True)
class TrialAdapter:
    """A trial's adapter on this machine, and a worker to run it on."""

    trial: Trial
    config: TrialConfig
    """The trial's settings, with today's paths and the user's changes."""
    adapter: Path
    worker: Worker


@dataclass(frozen=True)
class AnyModel:
    """A model from anywhere, with or without an adapter, and a worker to run it on."""

    config: TrialConfig
    adapter: Path | None
    worker: Worker


R = TypeVar("R", bound=protocol.Result)


def assess(
    candidate: TrialAdapter,
    kind: Kind,
    sample: Sample,
    wanted: MetricSet,
    seen: TrainOverlap | None,
    reporter: Reporter,
    *,
    fits_limit: bool = False,
    base_answers: dict[str, list[protocol.Answer]] | None = None,
) -> EvalResult:
    """Score the adapter and its base model on a sample.

    With `fits_limit`, the limit on new tokens is raised to suit this file. `base_answers` caches the base model's
    answers from call to call.
    """
    conversations = list(read_conversations(Path(sample.file.path)))
    config = candidate.config
    known = {} if base_answers is None else base_answers
    base_key = repr((config.model, config.generation))
    how_many: int | None = _RETAIN_ANSWERS if kind == "retain" else 0
    if wanted.on_answers:
        how_many = None
    found = ask_about(
        candidate,
        sample,
        reporter,
        answers=how_many,
        hardest=WORST_SHOWN if how_many == 0 else 0,
        preferences=wanted.preferences,
        base_answers=base_key not in known,
        fits_limit=fits_limit,
    )
    base = known.setdefault(base_key, found.base_answers)

    notices = [*sample.notices, *(seen.notices(sample.name) if seen else ()), *_left_out(found, wanted, config)]
    if not found.answers and (wanted.on_answers or kind == "retain"):
        notices.append(f"{sample.name} has no prompts to answer, so it is judged by its loss alone")
    grouping = Grouping(sample.grouped)
    scores = _example_scores(kind, wanted, found, grouping, notices)
    result = EvalResult(
        kind=kind,
        trial=candidate.trial.number,
        source=sample.name,
        data_digest=sample.file.digest,
        examples=_count_examples(found.adapter, conversations, with_bad=wanted.preferences),
        metrics=scores,
        overlap=seen.count if seen else None,
        notices=notices,
    )
    return with_answers(
        result,
        wanted.on_answers,
        answers=sample.with_rows(found.answers, wanted.on_answers),
        base=sample.with_rows(base, wanted.on_answers),
        groups=grouping.of_answers(found.answers),
        losses=_losses(found.adapter, found.answers),
        known_labels=seen.labels if seen else (),
    )


def _example_scores(
    kind: Kind, wanted: MetricSet, found: protocol.Assessed, grouping: Grouping, notices: list[str]
) -> dict[str, Score]:
    metrics = [METRICS["retain_loss" if kind == "retain" else "eval_loss"], *wanted.on_examples]
    if wanted.preferences and not found.adapter.rewards:
        notices.append("There is no preference_accuracy, since no example has a rejected or bad answer")
        metrics = [metric for metric in metrics if metric.source != "preferences"]
    groups = grouping.of_examples(found.adapter.conversations)
    return {metric.name: score_examples(metric, found.adapter, found.base, groups) for metric in dict.fromkeys(metrics)}


def _losses(scores: ExampleScores, answers: Sequence[protocol.Answer]) -> list[float]:
    """Return the loss per token of the last example of each answer's conversation."""
    rows = zip(scores.conversations, scores.nats, scores.tokens, strict=True)
    losses = {conversation: nats / tokens for conversation, nats, tokens in rows if tokens}
    return [losses.get(answer.conversation or 0, 0) for answer in answers]


def _count_examples(scores: ExampleScores, conversations: Sequence[Conversation], with_bad: bool) -> int:
    """Count the scored conversations. A bad answer counts alone, and so does each window of plain text."""
    counted: set[int | str] = set()
    for example, (conversation, tokens) in enumerate(zip(scores.conversations, scores.tokens, strict=True)):
        if tokens or with_bad:
            stands_alone = conversation < 0 or conversations[conversation].plain
            counted.add(str(example) if stands_alone else conversation)
    return len(counted)


def ask_about(
    candidate: TrialAdapter | AnyModel,
    sample: Sample,
    reporter: Reporter,
    *,
    answers: int | None,
    hardest: int = 0,
    preferences: bool = False,
    base_answers: bool = True,
    fits_limit: bool = False,
) -> protocol.Assessed:
    """Have the worker do a `protocol.Assess`."""
    worker = candidate.worker
    activity = f"Scoring {sample.name}"
    count = sum(1 for _ in read_conversations(Path(sample.file.path)))
    generated = len(sample.references()) if answers is None else answers
    total = 2 * count + (2 * generated if base_answers else generated)

    def job(size: int) -> protocol.Assess:
        return protocol.Assess(
            config=worker.put_config(candidate.config),
            adapter=worker.put(candidate.adapter) if candidate.adapter else None,
            data=worker.put_data(sample.file),
            batch_size=size,
            answers=answers,
            base_answers=base_answers,
            fits_limit=fits_limit,
            hardest=hardest,
            preferences=preferences,
        )

    def listen(message: protocol.Message) -> None:
        if isinstance(message, protocol.Position) and message.done:
            reporter.count(activity, min(count, message.done * count // total), count)

    reporter.status(activity)
    try:
        return ask_in_batches(worker, job, protocol.Assessed, listen)
    finally:
        reporter.status(None)


def _left_out(found: protocol.Assessed, wanted: MetricSet, config: TrialConfig) -> list[str]:
    notices = [f"Skipped {counted(count, 'record')}: {why}" for why, count in found.unrendered.items()]
    if found.counts.cut or found.counts.skipped:
        notices.append(
            f"{counted(found.counts.cut, 'example')} cut and {found.counts.skipped:,} skipped to fit "
            f"{found.cutoff:,} tokens (data.eval_cutoff_len)"
        )
    if wanted.on_answers:
        if found.max_new_tokens > config.generation.limit:
            notices.append(f"generation.max_new_tokens is {found.max_new_tokens:,} here, to fit these references")
        unended = sum(not answer.ended for answer in found.answers)
        if unended:
            notices.append(unended_notice(unended, found.max_new_tokens))
    return notices


def unended_notice(count: int, limit: int) -> str:
    return f"{counted(count, 'answer')} had not ended after {limit:,} tokens (generation.max_new_tokens)"


def ask_in_batches(
    worker: Worker, job: Callable[[int], protocol.Message], kind: type[R], listen: Callable[[protocol.Message], None]
) -> R:
    """Have the worker run `job(batch_size)`, with smaller batches each time that it runs out of memory."""
    size = 64 if worker.ready().backend == "cuda" else 16
    while True:
        try:
            return worker.ask(job(size), kind, listen=listen)
        except OutOfMemoryError:
            size //= 4
            if not size:
                raise
