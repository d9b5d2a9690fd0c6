"""Having a worker score an adapter on a file, and making an `EvalResult` of what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from engine import protocol
from engine.config import TrialConfig
from engine.data.conversation import Conversation, read_conversations
from engine.data.templates.formalities import answer_text
from engine.scores import ExampleScores
from engine.units import counted
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.grouping import Grouping
from orchestrator.evaluation.results import MetricSet, classify, exchanges, worst_first
from orchestrator.evaluation.samples import Sample, TrainOverlap
from orchestrator.metrics.scoring import Score, are_labels, score_answers, score_examples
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


R = TypeVar("R", bound=protocol.Result)


def assess(
    candidate: TrialAdapter,
    kind: Kind,
    sample: Sample,
    wanted: MetricSet,
    seen: TrainOverlap | None,
    reporter: Reporter,
) -> EvalResult:
    conversations = list(read_conversations(Path(sample.file.path)))
    found = _ask(candidate, kind, sample, wanted, len(conversations), reporter)
    notices = [*sample.notices, *(seen.notices(sample.name) if seen else ()), *_left_out(found, wanted, candidate)]
    grouping = Grouping(sample.grouped)
    scores = _example_scores(kind, wanted, found, grouping, notices)

    answered = sorted(found.replies)
    answers = [_answer(conversations[at], found.replies[at]) for at in answered]
    base = []
    if found.base_replies.keys() == found.replies.keys():
        base = [_answer(conversations[at], found.base_replies[at]) for at in answered]
    classification = None
    if wanted.on_answers and answers:
        scores |= score_answers(wanted.on_answers, answers, base, grouping.of_examples(answered), notices)
        if are_labels([answer.reference for answer in answers], wanted.on_answers):
            classification = classify(answers, base, seen.labels if seen else ())
    elif wanted.on_answers or (kind == "retain" and not answers):
        notices.append(f"{sample.name} has no prompts to answer, so it is judged by its loss alone")

    shown = exchanges(answers, base)
    if kind == "retain":
        worst = []
    else:
        worst = worst_first(wanted.on_answers, answers, _last_losses(found.adapter, answered))
    return EvalResult(
        kind=kind,
        trial=candidate.trial.number,
        source=sample.name,
        data_digest=sample.file.digest,
        examples=_count_examples(found.adapter, conversations, with_bad=wanted.preferences),
        metrics=scores,
        classification=classification,
        overlap=seen.overlap.either if seen else None,
        worst=[shown[at] for at in worst],
        answers=shown,
        notices=notices,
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


def _answer(conversation: Conversation, reply: protocol.Reply) -> protocol.Answer:
    *_, question, reference = conversation.messages
    return protocol.Answer(prompt=question["content"], reference=answer_text(reference), answer=reply.text)


def _last_losses(scores: ExampleScores, conversations: Sequence[int]) -> list[float]:
    """Return the loss per token of the last example of each of these conversations."""
    rows = zip(scores.conversations, scores.nats, scores.tokens, strict=True)
    losses = {conversation: nats / tokens for conversation, nats, tokens in rows if tokens}
    return [losses.get(conversation, 0) for conversation in conversations]


def _count_examples(scores: ExampleScores, conversations: Sequence[Conversation], with_bad: bool) -> int:
    """Count the scored conversations. A bad answer counts alone, and so does each window of plain text."""
    counted: set[int | str] = set()
    for example, (conversation, tokens) in enumerate(zip(scores.conversations, scores.tokens, strict=True)):
        if tokens or with_bad:
            stands_alone = conversation < 0 or conversations[conversation].plain
            counted.add(str(example) if stands_alone else conversation)
    return len(counted)


def _ask(
    candidate: TrialAdapter, kind: Kind, sample: Sample, wanted: MetricSet, count: int, reporter: Reporter
) -> protocol.Assessed:
    worker = candidate.worker
    activity = f"Scoring {sample.name}"
    answers: int | None = _RETAIN_ANSWERS if kind == "retain" else 0
    if wanted.on_answers:
        answers = None  # all of them
    total = 2 * (count + (count if answers is None else answers))

    def job(size: int) -> protocol.Assess:
        return protocol.Assess(
            config=worker.put_config(candidate.config),
            adapter=worker.put(candidate.adapter),
            data=worker.put_data(sample.file),
            batch_size=size,
            answers=answers,
            hardest=WORST_SHOWN if answers == 0 else 0,
            preferences=wanted.preferences,
        )

    def listen(message: protocol.Message) -> None:
        if isinstance(message, protocol.Position) and message.done:
            reporter.count(activity, min(count, message.done * count // total), count)

    reporter.status(activity)
    try:
        return ask_in_batches(worker, job, protocol.Assessed, listen)
    finally:
        reporter.status(None)


def _left_out(found: protocol.Assessed, wanted: MetricSet, candidate: TrialAdapter) -> list[str]:
    notices = [f"Skipped {counted(count, 'record')}: {why}" for why, count in found.unrendered.items()]
    if found.counts.cut or found.counts.skipped:
        notices.append(
            f"{counted(found.counts.cut, 'example')} cut and {found.counts.skipped:,} skipped to fit "
            f"{found.cutoff:,} tokens (data.eval_cutoff_len)"
        )
    if wanted.on_answers:
        unended = sum(not reply.ended for reply in found.replies.values())
        if unended:
            notices.append(unended_notice(unended, candidate.config))
    return notices


def unended_notice(count: int, config: TrialConfig) -> str:
    most = config.generation.max_new_tokens
    return f"{counted(count, 'answer')} had not ended after {most:,} tokens (generation.max_new_tokens)"


def ask_in_batches(
    worker: Worker, job: Callable[[int], protocol.Message], kind: type[R], listen: Callable[[protocol.Message], None]
) -> R:
    """`job` is given the size of a batch."""
    size = 64 if worker.ready().backend == "cuda" else 16
    while True:
        try:
            return worker.ask(job(size), kind, listen=listen)
        except OutOfMemoryError:
            size //= 4
            if not size:
                raise
