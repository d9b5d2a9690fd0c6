"""Having a worker score an adapter on a file, and making a judgement of what comes back."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from engine import protocol
from engine.config import TrialConfig
from engine.data.chat import answer_text
from engine.data.conversation import Conversation, read_conversations
from engine.data.readers.records import counted
from orchestrator.judge import scores
from orchestrator.judge.batching import ask_in_batches
from orchestrator.judge.files import Sample, Seen
from orchestrator.judge.grouping import Grouping
from orchestrator.judge.scores import Wanted
from orchestrator.report.progress import Progress
from orchestrator.search.labels import are_labels
from orchestrator.store.judgements import WORST_SHOWN, Exchange, Judgement, Kind, Score
from orchestrator.workers.interface import Worker

_RETAIN_ANSWERS = 4


@dataclass(frozen=True)
class Candidate:
    """An adapter, and a worker to try it on."""

    trial: int
    config: TrialConfig
    adapter: Path
    worker: Worker


def assess(
    candidate: Candidate, kind: Kind, sample: Sample, wanted: Wanted, seen: Seen | None, progress: Progress
) -> Judgement:
    conversations = list(read_conversations(Path(sample.file.path)))
    found = _ask(candidate, kind, sample, wanted, len(conversations), progress)
    notices = [*sample.notices, *(seen.notices(sample.name) if seen else ()), *_left_out(found, wanted, candidate)]
    grouping = Grouping(sample.grouped)
    rows = [_row(loss.conversation, at, conversations) for at, loss in enumerate(found.losses)]
    groups = grouping.of_examples([loss.conversation for loss in found.losses])
    metrics = _measured(kind, wanted, found.losses, groups, notices)

    exchanges = {at: _exchange(conversations[at], found, at) for at in sorted(found.replies)}
    answered = list(exchanges.values())
    if wanted.on_answers and answered:
        metrics |= scores.answer_scores(wanted, answered, grouping.of_examples(list(exchanges)), notices)
    elif wanted.on_answers or (kind == "retain" and not answered):
        notices.append(f"{sample.name} has no prompts to answer, so it is judged by its loss alone")
    classifying = wanted.on_answers and answered and are_labels([e.reference for e in answered], wanted.on_answers)
    hardness = _hardness(found.losses)
    return Judgement(
        kind=kind,
        trial=candidate.trial,
        source=sample.name,
        data_digest=sample.file.digest,
        examples=len({row for row, loss in zip(rows, found.losses, strict=True) if loss.tokens or wanted.preferences}),
        metrics=metrics,
        classification=scores.classify(answered, seen.labels if seen else ()) if classifying else None,
        overlap=seen.overlap.either if seen else None,
        worst=[] if kind == "retain" else scores.worst(wanted, answered, [hardness.get(at, 0) for at in exchanges]),
        answers=answered,
        notices=notices,
    )


def _ask(
    candidate: Candidate, kind: Kind, sample: Sample, wanted: Wanted, count: int, progress: Progress
) -> protocol.Assessed:
    worker, activity = candidate.worker, f"Scoring {sample.name}"
    answers = None if wanted.on_answers else _RETAIN_ANSWERS * (kind == "retain")
    total = 2 * (count + (count if answers is None else answers))

    def job(size: int) -> protocol.Assess:
        return protocol.Assess(
            config=worker.put_config(candidate.config),
            adapter=worker.put(candidate.adapter),
            data=worker.put_data(sample.file),
            batch_size=size,
            answers=answers,
            hardest=WORST_SHOWN * (answers == 0),
            preferences=wanted.preferences,
        )

    def listen(message: protocol.Message) -> None:
        if isinstance(message, protocol.Position) and message.done:
            progress.count(activity, min(count, message.done * count // total), count)

    progress.status(activity)
    try:
        return ask_in_batches(worker, job, protocol.Assessed, listen)
    finally:
        progress.status(None)


def _row(conversation: int, example: int, conversations: Sequence[Conversation]) -> int | str:
    """The conversation of an example. A bad answer stands alone, and so does a window of plain text."""
    return str(example) if conversation < 0 or conversations[conversation].plain else conversation


def _measured(
    kind: Kind, wanted: Wanted, losses: Sequence[protocol.ExampleLoss], groups: Sequence[Hashable], notices: list[str]
) -> dict[str, Score]:
    names = ["retain_loss"] if kind == "retain" else ["eval_loss", *["eval_bits_per_byte"] * wanted.bits_per_byte]
    metrics = {name: scores.loss_score(name, losses, groups) for name in names}
    if any(loss.bad_reward is not None for loss in losses):
        metrics["preference_accuracy"] = scores.preference_score(losses, groups)
    elif wanted.preferences:
        notices.append("There is no preference_accuracy, since no example has a rejected or bad answer")
    return metrics


def _exchange(conversation: Conversation, found: protocol.Assessed, at: int) -> Exchange:
    *_, question, answer = conversation.messages
    base = found.base_replies[at].text if at in found.base_replies else None
    return Exchange(prompt=question["content"], reference=answer_text(answer), answer=found.replies[at].text, base=base)


def _hardness(losses: Sequence[protocol.ExampleLoss]) -> Mapping[int, float]:
    """The loss a token of each conversation's last example."""
    return {loss.conversation: loss.adapter / loss.tokens for loss in losses if loss.tokens}


def _left_out(found: protocol.Assessed, wanted: Wanted, candidate: Candidate) -> list[str]:
    notices = [f"Skipped {counted(count, 'record')}: {why}" for why, count in found.unrendered.items()]
    if found.counts.cut or found.counts.skipped:
        notices.append(
            f"{counted(found.counts.cut, 'example')} cut and {found.counts.skipped:,} skipped to fit "
            f"{found.cutoff:,} tokens (data.eval_cutoff_len)"
        )
    if wanted.on_answers and (unended := sum(not reply.ended for reply in found.replies.values())):
        notices.append(unended_notice(unended, candidate.config))
    return notices


def unended_notice(count: int, config: TrialConfig) -> str:
    most = config.generation.max_new_tokens
    return f"{counted(count, 'answer')} had not ended after {most:,} tokens (generation.max_new_tokens)"
