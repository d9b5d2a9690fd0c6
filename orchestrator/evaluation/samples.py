"""Reading a file that a sweep was not trained on, and finding what it shares with the one that it was."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from engine.config import DataConfig, FileSource, HubSource, Sources
from engine.data.conversation import read_conversations
from engine.data.groups import HELD_OUT_CAP, GroupedFile, Overlap, find_overlap
from engine.data.readers.containers import container_of, read_records
from engine.data.readers.records import Tally, fold, listed
from engine.data.rows import Template
from engine.data.shapes import recognise
from engine.data.sources import locate
from engine.data.split import PreparedData, prepare
from engine.data.templates.formalities import answer_text
from engine.errors import InputError
from engine.protocol import DataFile
from orchestrator.base.reporter import Reporter
from orchestrator.metrics.labels import MOST_LABELS

_RECORDS_FOR_COLUMNS = 100


@dataclass(frozen=True)
class Sample:
    """Conversations to score, and what reading them showed."""

    name: str
    file: DataFile
    notices: Sequence[str] = ()
    has_bad_answers: bool = False
    cells: Path | None = None

    @property
    def grouped(self) -> GroupedFile:
        return GroupedFile(Path(self.file.path), self.cells)

    def references(self) -> list[str]:
        return [answer_text(c.messages[-1]) for c in read_conversations(Path(self.file.path)) if len(c.messages) > 1]


def reading(
    data: DataConfig, sources: Sources, system_prompt: str | None, answered: bool = True
) -> tuple[DataConfig, list[str]]:
    """Return the settings that read all of `sources`: through the sweep's templates if it has their columns, else with
    a notice.

    Rows with no system prompt get `system_prompt`, the one that all of training had. A file that is not `answered`
    needs no columns for `data.response`.
    """
    texts = {key: text for key in ("prompt", "response", "system") if (text := getattr(data, key)) is not None}
    fixed = {"system": Template.escape(system_prompt)} if system_prompt else {}
    if not Template.parse(data.system or "", "data.system").columns:
        texts |= fixed
    first = sources[0] if isinstance(sources, tuple) else sources
    if isinstance(first, HubSource):
        return _whole(data, sources, **texts), []
    source = FileSource(path=first) if isinstance(first, str) else first
    templates = (Template.parse(text, f"data.{key}") for key, text in texts.items() if answered or key != "response")
    needed = list(dict.fromkeys(name for template in templates for name in template.columns))
    columns = set(map(fold, source.header or _columns(source, needed, data.encoding, answered)))
    if isinstance(sources, str):
        sources = source = _like_training_file(source, columns, data)
    columns |= {fold(name) for name, theirs in source.columns.items() if fold(theirs) in columns}
    missing = [name for name in needed if fold(name) not in columns]
    of_system = Template.parse(data.system or "", "data.system").columns
    of_prompt = Template.parse(data.prompt or "", "data.prompt").columns
    if fixed and missing and set(missing) <= set(of_system) - set(of_prompt):
        return _whole(data, sources, **texts | fixed), []  # only the columns of `data.system` are missing
    if missing:
        lacks = f"{Path(source.path).name} lacks the templates' {listed(missing)}"
        if fixed and not answered:
            return _whole(data, sources, **fixed), [f"{lacks}, so it is read by its own shape"]
        return _whole(data, sources), [f"{lacks}, so it is read by its own shape, without any of the sweep's templates"]
    return _whole(data, sources, **texts), []


def _columns(source: FileSource, needed: Sequence[str], encoding: str, answered: bool) -> list[str]:
    """Return the columns of the first rows, bad ones or not. A line of text can fill a prompt that has one column."""
    tally = Tally()
    path = locate(source, tally)[0].files[0]
    if container_of(path) == "text":
        return list(needed) if len(needed) == 1 and not answered else []

    def is_header(cells: Sequence[str]) -> bool:
        return bool(recognise(cells) or (needed and {*map(fold, cells)} >= {*map(fold, needed)}))

    records = islice(read_records(path, encoding, is_header, tally), _RECORDS_FOR_COLUMNS)
    return [key for record in records for key in record.values]


def _whole(data: DataConfig, sources: Sources, **templates: str) -> DataConfig:
    return DataConfig.model_validate({"train": sources, "eval": "none", "encoding": data.encoding} | templates)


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
    return Sample(name, file, notices, examples > found.train_kinds.get("good", 0), found.train_cells)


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


def read_retain(data: DataConfig, cache: Path, reporter: Reporter) -> Sample | None:
    """Every trial scores it, so it is capped as a held-out share is."""
    if data.retain is None:
        return None
    sampling = {"max_train_examples": max(HELD_OUT_CAP, data.max_eval_examples or 0), "seed": data.seed}
    try:
        return _read("data.retain", _whole(data, data.retain).model_copy(update=sampling), False, cache, reporter)
    except InputError as error:
        raise InputError(f"data.retain, which is read without the templates: {error}") from None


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
        for conversation in read_conversations(data.train):
            labels.add(answer_text(conversation.messages[-1]).strip())
            if len(labels) > MOST_LABELS:
                labels.clear()
                break
        return cls(find_overlap(data.training, sample.grouped, data.system_prompt.varies), group_by, labels)

    def notices(self, name: str) -> list[str]:
        return self.overlap.notices(name, "the training data", self.group_by)
