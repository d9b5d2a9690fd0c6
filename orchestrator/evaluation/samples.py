"""Reading a file that a sweep was not trained on, and finding what it shares with the one that it was."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from engine.config import DataConfig, Sources
from engine.data.conversation import Conversation, read_conversations
from engine.data.groups import ORIGIN, GroupedFile, Overlap, find_overlap, origin_of
from engine.data.other_files import held_out_sources, reading, with_system_prompt
from engine.data.readers.records import Tally, json_of
from engine.data.seen import Seen
from engine.data.sources import locate, locate_training, read_located
from engine.data.split import PreparedData, prepare, retain_config
from engine.data.templates.formalities import answer_text, references_of
from engine.errors import InputError
from engine.files import file_digest
from engine.protocol import Answer, DataFile
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.training_data import UNKNOWN_START
from orchestrator.metrics.labels import MOST_LABELS
from orchestrator.metrics.table import Metric

_TRAINING_ANSWERS = 5000


@dataclass(frozen=True)
class Sample:
    """Conversations to score, and what reading them showed."""

    name: str
    file: DataFile
    notices: Sequence[str] = ()
    has_bad_answers: bool = False
    origins: Path | None = None
    read_again: Callable[[], Iterable[Conversation]] | None = None
    """Reads the sources that it was drawn from, with their records."""

    @property
    def grouped(self) -> GroupedFile:
        return GroupedFile(Path(self.file.path), self.origins)

    def references(self) -> list[str]:
        return references_of(read_conversations(Path(self.file.path)))

    def right_answers(self, metrics: Sequence[Metric], conversations: int | None = None) -> list[Answer]:
        """Return the references of the first so many conversations, or of all, as if they had been generated."""
        chats = ((number, one) for number, one in enumerate(read_conversations(Path(self.file.path))) if one.questions)
        answers = []
        for number, conversation in islice(chats, conversations):
            for question in conversation.questions:
                text = answer_text(question.messages[-1])
                prompt = question.messages[-2]["content"]
                answers.append(Answer(prompt=prompt, reference=text, answer=text, conversation=number))
        return self.with_rows(answers, metrics)

    def with_rows(self, answers: Sequence[Answer], metrics: Sequence[Metric]) -> list[Answer]:
        """Return the answers with their records, if one of the metrics takes those."""
        if not any(metric.takes_rows for metric in metrics):
            return list(answers)
        return [answer.model_copy(update={"row": self._records[answer.conversation or 0]}) for answer in answers]

    @cached_property
    def _records(self) -> dict[int, dict[str, Any]]:
        """Each conversation's record, by number. Records are not stored, so they are found again in the sources."""
        waiting: dict[str, list[int]] = {}
        for number, conversation in enumerate(read_conversations(Path(self.file.path))):
            if conversation.questions:
                waiting.setdefault(conversation.to_json(), []).append(number)
        records = {}
        for conversation in self.read_again() if self.read_again else ():
            numbers = waiting.get(conversation.to_json())
            if numbers:
                records[numbers.pop(0)] = json.loads(json_of(conversation.record))
        if any(waiting.values()):
            raise InputError(
                f"a metric takes `rows`, but not all of {self.name} can be traced to its records: the file has "
                "changed, or its text was cut to fit several tokenizers"
            )
        return records


def _read(
    name: str, config: DataConfig, keep_bad: bool, cache: Path, reporter: Reporter, like: Path | None = None
) -> Sample:
    found = prepare(config, cache, lambda done: reporter.count(f"Reading {name}", done), keep_bad, like=like)
    reporter.status(None)
    file = DataFile(path=str(found.train), digest=found.train_digest)
    notices = list(found.notices)
    examples = sum(found.train_kinds.values())
    if examples > found.train_count:
        notices.append(f"{found.train_count:,} of {examples:,} are scored; a larger data.max_eval_examples raises that")
    return Sample(
        name,
        file,
        notices,
        examples > found.train_kinds.get("good", 0),
        found.train_origins,
        lambda: read_located(locate(config.train, Tally()), config, Tally(), keep_bad, like=like or ()),
    )


def read_whole(
    name: str,
    data: DataConfig,
    sources: Sources,
    *,
    system_prompt: str | None,
    trained: PreparedData | None,
    keep_bad: bool,
    cache: Path,
    reporter: Reporter,
) -> Sample:
    """Read a file as `data.eval` would be: with the system prompt of training, and its spelling of class labels."""
    like = (trained.unmixed or trained.train) if trained else None
    config, notices = reading(data, sources, system_prompt)
    config = config.model_copy(update={"group_by": data.group_by})
    try:
        sample = _read(name, config, keep_bad, cache, reporter, like)
    except InputError as error:
        raise InputError("\n".join([*notices, str(error)])) from None
    return replace(sample, notices=[*notices, *sample.notices])


def stream_whole(
    data: DataConfig, sources: Sources, *, system_prompt: str | None, trained: PreparedData | None, keep_bad: bool
) -> tuple[Iterator[Conversation], list[str]]:
    """Return what `read_whole` reads, with the records, and the notices on how it is read."""
    like = (trained.unmixed or trained.train) if trained else ()
    config, notices = reading(data, sources, system_prompt)
    config = config.model_copy(update={"group_by": data.group_by})
    return read_located(locate(config.train, Tally()), config, Tally(), keep_bad, like=like), notices


def sample_of_these(name: str, conversations: Sequence[Conversation], group_by: str | None, path: Path) -> Sample:
    """Write conversations that have their records to `path`, and return them as a sample."""
    path.write_bytes("".join(f"{one.to_json()}\n" for one in conversations).encode())
    origins = path.with_suffix(".origins")
    np.array([origin_of(one, group_by) for one in conversations], ORIGIN).tofile(origins)
    return Sample(
        name,
        DataFile(path=str(path), digest=file_digest(path)),
        has_bad_answers=any(one.bad or one.rejected for one in conversations),
        origins=origins,
        read_again=lambda: conversations,
    )


def held_out_sample(file: DataFile, data: DataConfig, prepared: PreparedData | None, keep_bad: bool) -> Sample:
    is_as_prepared = prepared and prepared.eval_digest == file.digest

    def read_again() -> Iterator[Conversation]:
        tally = Tally()
        train = locate_training(data, tally)
        if isinstance(data.eval, float):
            yield from read_located(train, data, tally, keep_bad)
            return
        if prepared:
            config = with_system_prompt(data, prepared.system_prompt.text)
            yield from read_located(locate(held_out_sources(data), tally), config, tally, keep_bad, like=train)
        if not is_as_prepared:  # an earlier release read the file without what it takes over from training
            yield from read_located(locate(data.eval, tally), data, tally, keep_bad, like=train)

    # Text that was cut to fit several tokenizers no longer lines up with its origins.
    origins = prepared.eval_origins if prepared and is_as_prepared else None
    conversations = read_conversations(Path(file.path), keep_bad=True)
    has_bad_answers = any(conversation.bad or conversation.rejected for conversation in conversations)
    return Sample("the held-out data", file, has_bad_answers=has_bad_answers, origins=origins, read_again=read_again)


def read_retain(data: DataConfig, cache: Path, reporter: Reporter) -> Sample | None:
    if data.retain is None:
        return None
    try:
        return _read("data.retain", retain_config(data), False, cache, reporter)
    except InputError as error:
        raise InputError(f"data.retain, which is read without the templates: {error}") from None


def some_training_answers(data: PreparedData) -> list[str]:
    """Return up to a few thousand training answers, from all parts of the file, since it may be sorted by class."""
    every = math.ceil(data.train_count / _TRAINING_ANSWERS)
    with (data.unmixed or data.train).open(encoding="utf-8", newline="\n") as lines:
        spread = (Conversation(**json.loads(line)) for line in islice(lines, 0, None, every))
        return references_of(conversation for conversation in spread if not conversation.bad)


@dataclass(frozen=True)
class TrainOverlap:
    """What training has seen of a file."""

    overlap: Overlap
    group_by: str | None
    labels: set[str]
    """The training answers, if they are few enough to be labels."""
    is_complete: bool
    """All that `adapter.init_from` was trained on is known."""

    @property
    def count(self) -> int | None:
        """The examples that were trained on, or None where finding none proves nothing."""
        if self.overlap.either or self.is_complete:
            return self.overlap.either
        return None

    @classmethod
    def between(cls, data: PreparedData, start: Seen, sample: Sample, group_by: str | None) -> Self:
        """Find what `sample` shares with the training data, and with `start`: what `adapter.init_from` has seen."""
        labels = set()
        for conversation in read_conversations(data.unmixed or data.train):
            labels.add(answer_text(conversation.messages[-1]).strip())
            if len(labels) > MOST_LABELS:
                labels.clear()
                break
        overlap = find_overlap(data.training, sample.grouped, data.system_prompt.varies, start.among(sample.grouped))
        return cls(overlap, group_by, labels, is_complete=start.is_complete)

    def notices(self, name: str) -> list[str]:
        notices = self.overlap.notices(name, "the training data", self.group_by)
        if not self.is_complete:
            notices.append(f"{UNKNOWN_START}, so it may have seen examples of {name}")
        return notices
