"""Reading a file that a sweep was not trained on, and finding what it shares with the one that it was."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

from engine.config import DataConfig, FileSource, HubSource, Sources, each_source
from engine.data.conversation import Conversation, read_conversations
from engine.data.groups import GroupedFile, Overlap, find_overlap
from engine.data.readers.containers import container_of, read_records
from engine.data.readers.records import Tally, fold, json_of, listed
from engine.data.rows import Template
from engine.data.shapes import recognise
from engine.data.sources import locate, locate_training, read_located, read_sources
from engine.data.split import PreparedData, prepare, read_alone, retain_config
from engine.data.templates.formalities import answer_text, references_of
from engine.errors import InputError
from engine.protocol import Answer, DataFile
from orchestrator.base.reporter import Reporter
from orchestrator.metrics.labels import MOST_LABELS
from orchestrator.metrics.table import Metric

_RECORDS_FOR_COLUMNS = 100
_TRAINING_ANSWERS = 5000


@dataclass(frozen=True)
class Sample:
    """Conversations to score, and what reading them showed."""

    name: str
    file: DataFile
    notices: Sequence[str] = ()
    has_bad_answers: bool = False
    cells: Path | None = None
    read_again: Callable[[], Iterable[Conversation]] | None = None
    """Reads the sources that it was drawn from, with their records."""

    @property
    def grouped(self) -> GroupedFile:
        return GroupedFile(Path(self.file.path), self.cells)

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
        """Only conversations are stored, so each is looked for again in the sources."""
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


def reading(
    data: DataConfig, sources: Sources, system_prompt: str | None, answered: bool = True
) -> tuple[DataConfig, list[str]]:
    """Return the settings that read all of `sources`: through the sweep's templates if it has their columns, else with
    a notice.

    Rows with no system prompt get `system_prompt`, the one that all of training had. A file that is not `answered`
    needs no columns for `data.response`.
    """
    first = each_source(sources)[0]
    is_bare = isinstance(first, FileSource) and not (first.templates or first.columns or first.roles)
    is_bare &= not isinstance(sources, tuple)
    if is_bare and isinstance(first, FileSource):
        data = data.model_copy(update=_fitting_templates(first, data, answered))
    texts = data.templates_of(first)
    data = data.model_copy(update=texts)
    fixed = {"system": Template.escape(system_prompt)} if system_prompt else {}
    if not Template.parse(data.system or "", "data.system").columns:
        texts |= fixed
    if isinstance(first, HubSource):
        return read_alone(data, sources, **texts), []
    source = first
    needed = _needed_columns(texts, answered)
    columns = set(map(fold, source.header or _columns(source, needed, data.encoding, answered)))
    if is_bare:
        sources = source = _like_training_file(source, columns, data)
    columns |= {fold(name) for name, theirs in source.columns.items() if fold(theirs) in columns}
    missing = [name for name in needed if fold(name) not in columns]
    of_system = Template.parse(data.system or "", "data.system").columns
    of_prompt = Template.parse(data.prompt or "", "data.prompt").columns
    if fixed and missing and set(missing) <= set(of_system) - set(of_prompt):
        return read_alone(data, sources, **texts | fixed), []  # only the columns of `data.system` are missing
    if missing:
        lacks = f"{Path(source.path).name} lacks the templates' {listed(missing)}"
        if fixed and not answered:
            return read_alone(data, sources, **fixed), [f"{lacks}, so it is read by its own shape"]
        return read_alone(data, sources), [
            f"{lacks}, so it is read by its own shape, without any of the sweep's templates"
        ]
    return read_alone(data, sources, **texts), []


def _needed_columns(texts: Mapping[str, str], answered: bool) -> list[str]:
    templates = (Template.parse(text, f"data.{key}") for key, text in texts.items() if answered or key != "response")
    return list(dict.fromkeys(name for template in templates for name in template.columns))


def _fitting_templates(source: FileSource, data: DataConfig, answered: bool) -> dict[str, str]:
    """Return the own templates of the first training source whose columns this file has."""
    for trained in each_source(data.train):
        if trained.templates:
            needed = _needed_columns(data.templates_of(trained), answered)
            columns = source.header or _columns(source, needed, data.encoding, answered)
            if {*map(fold, needed)} <= {*map(fold, columns)}:
                return trained.templates
    return {}


def _columns(source: FileSource, needed: Sequence[str], encoding: str, answered: bool) -> list[str]:
    """Return the columns of the first rows, bad ones or not. A line of text can fill a prompt that has one column."""
    tally = Tally()
    path = locate(source, tally)[0].files[0]
    if container_of(path) == "text":
        return list(needed) if len(needed) == 1 and not answered else []

    def is_header(cells: Sequence[str]) -> bool:
        return bool(recognise(cells) or (needed and {*map(fold, cells)} >= {*map(fold, needed)}))

    records = islice(read_records(path, source, encoding, is_header, tally), _RECORDS_FOR_COLUMNS)
    return [key for record in records for key in record.values]


def _like_training_file(source: FileSource, columns: set[str], data: DataConfig) -> FileSource:
    """A bare path takes the column names and roles of the training source that it resembles most."""
    given = [s for s in (data.train if isinstance(data.train, tuple) else (data.train,)) if not isinstance(s, str)]

    def fitting(names: dict[str, str]) -> dict[str, str]:
        # `from` and `value` name the keys of a turn, which are no columns.
        return {n: theirs for n, theirs in names.items() if fold(theirs or n) in columns or n in ("from", "value")}

    like = max(given, key=lambda other: len(fitting(other.columns)), default=None)
    if like is None:
        return source
    return source.model_copy(update={"columns": fitting(like.columns), "roles": like.roles})


def _read(name: str, config: DataConfig, keep_bad: bool, cache: Path, reporter: Reporter) -> Sample:
    found = prepare(config, cache, lambda done: reporter.count(f"Reading {name}", done), keep_bad)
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
        found.train_cells,
        partial(read_sources, config, keep_bad=keep_bad),
    )


def read_whole(
    name: str,
    data: DataConfig,
    sources: Sources,
    *,
    system_prompt: str | None,
    keep_bad: bool,
    cache: Path,
    reporter: Reporter,
) -> Sample:
    config, notices = reading(data, sources, system_prompt)
    config = config.model_copy(update={"group_by": data.group_by})
    try:
        sample = _read(name, config, keep_bad, cache, reporter)
    except InputError as error:
        raise InputError("\n".join([*notices, str(error)])) from None
    return replace(sample, notices=[*notices, *sample.notices])


def held_out_sample(file: DataFile, data: DataConfig, prepared: PreparedData | None, keep_bad: bool) -> Sample:
    def read_again() -> Iterator[Conversation]:
        tally = Tally()
        if isinstance(data.eval, float):
            return read_located(locate_training(data, tally), data, tally, keep_bad)
        return read_located(locate(data.eval, tally), data, tally, keep_bad, like=locate_training(data, tally))

    # Text that was cut to fit several tokenizers no longer lines up with its cells.
    cells = prepared.eval_cells if prepared and prepared.eval_digest == file.digest else None
    conversations = read_conversations(Path(file.path), keep_bad=True)
    has_bad_answers = any(conversation.bad or conversation.rejected for conversation in conversations)
    return Sample("the held-out data", file, has_bad_answers=has_bad_answers, cells=cells, read_again=read_again)


def read_retain(data: DataConfig, cache: Path, reporter: Reporter) -> Sample | None:
    if data.retain is None:
        return None
    try:
        return _read("data.retain", retain_config(data), False, cache, reporter)
    except InputError as error:
        raise InputError(f"data.retain, which is read without the templates: {error}") from None


def some_training_answers(data: PreparedData) -> list[str]:
    """Return up to a few thousand, from all parts of the file, since it may be sorted by class."""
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

    @classmethod
    def between(cls, data: PreparedData, sample: Sample, group_by: str | None) -> Self:
        labels = set()
        for conversation in read_conversations(data.unmixed or data.train):
            labels.add(answer_text(conversation.messages[-1]).strip())
            if len(labels) > MOST_LABELS:
                labels.clear()
                break
        return cls(find_overlap(data.training, sample.grouped, data.system_prompt.varies), group_by, labels)

    def notices(self, name: str) -> list[str]:
        return self.overlap.notices(name, "the training data", self.group_by)
