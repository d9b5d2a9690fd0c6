"""The rows that candidates are compared on. A row is a record of a source, whatever prompt it is put into."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engine.config import DataConfig, FileSource, HubSource, each_source
from engine.data.conversation import Conversation
from engine.data.groups import origin_of
from engine.data.other_files import held_out_sources
from engine.data.sources import files_of
from engine.data.split import PreparedData
from engine.errors import InputError
from engine.files import file_digest
from orchestrator.evaluation.samples import stream_whole
from orchestrator.evaluation.training_data import UNKNOWN_SPLIT

RowId = tuple[int, int]
"""The key of a record, and how many equal ones come before it."""
Source = FileSource | HubSource


@dataclass(frozen=True, eq=False)
class Reader:
    """How one sweep puts a record into a prompt."""

    name: str
    data: DataConfig
    """With today's paths."""
    system_prompt: str | None = None
    trained: PreparedData | None = None
    knows_split: bool = True

    def own_form_of(self, source: Source) -> Source:
        """Return the source as this sweep gives it, with its own templates and column names."""
        named = (self.data.test, self.data.eval, self.data.train)
        own = (one for sources in named if sources and not isinstance(sources, float) for one in each_source(sources))
        return next((one for one in own if _place(one) == _place(source)), source)


@dataclass(frozen=True)
class Selection:
    name: str
    sources: Sequence[Source]
    records: set[int] | None = None
    """The keys of the records to take, if not all."""

    @property
    def is_held_out(self) -> bool:
        return self.records is not None


def _place(source: Source) -> object:
    if isinstance(source, HubSource):
        return source.hub, source.config, source.split, source.revision
    return source.path, source.sheet


def file_selection(source: FileSource) -> Selection:
    return Selection(Path(source.path).name + (f" ({source.sheet})" if source.sheet else ""), [source])


def shared_test(configs: Sequence[DataConfig]) -> Selection | None:
    """Return `data.test`, if it has the same content in all of these sweeps."""
    contents = []
    for data in configs:
        if data.test is None:
            return None
        on_the_hub = [_place(source) for source in each_source(data.test) if isinstance(source, HubSource)]
        contents.append([*on_the_hub, *map(file_digest, files_of(data.test))])
    test = configs[0].test
    if test is None or any(content != contents[0] for content in contents):
        return None
    return Selection("data.test", each_source(test))


def held_out_selection(readers: Sequence[Reader]) -> Selection:
    """Return the records that any of these sweeps held out."""
    sources: dict[object, Source] = {}
    records: set[int] = set()
    reasons = []
    for reader in readers:
        data = reader.data
        if data.eval == "none":
            reasons.append(f"{reader.name} held nothing out")
        elif not reader.knows_split and isinstance(data.eval, float):
            reasons.append(f"in {reader.name}, {UNKNOWN_SPLIT}")
        elif not reader.trained:
            reasons.append(f"the data of {reader.name} is not here as it was")
        else:
            own = each_source(data.train if isinstance(data.eval, float) else held_out_sources(data))
            sources = {_place(source): source for source in own} | sources
            if reader.trained.held_out:
                records.update(reader.trained.held_out.origin_keys()["row"].tolist())
            else:  # a program is known by the whole of its training data
                records.update(key for key, _ in read_rows(Selection("", own), reader, keep_bad=True)[0])
    if not records:
        raise InputError(f"there are no held-out rows to compare on, since {'; '.join(reasons)}. Give --data FILE")
    return Selection("the held-out data", list(sources.values()), records)


def read_rows(selection: Selection, reader: Reader, keep_bad: bool) -> tuple[dict[RowId, Conversation], list[str]]:
    """Return the selected records in this reader's prompt, and the notices on how they were read."""
    rows = {}
    notices = []
    earlier: Counter[int] = Counter()
    for source in selection.sources:
        # Two sweeps may have held out the same record from two versions of a file.
        taken = set(earlier) if selection.is_held_out else set()
        conversations, own_notices = stream_whole(
            reader.data,
            reader.own_form_of(source),
            system_prompt=reader.system_prompt,
            trained=reader.trained,
            keep_bad=keep_bad,
        )
        notices += own_notices
        try:
            for conversation in conversations:
                key = origin_of(conversation, None)[0]
                if key not in taken and (selection.records is None or key in selection.records):
                    rows[key, earlier[key]] = _standing_alone(conversation)
                    earlier[key] += 1
        except InputError as error:
            raise InputError("\n".join([*own_notices, str(error)])) from None
    return rows, notices


def _standing_alone(conversation: Conversation) -> Conversation:
    """Make plain text a document, since a passage would run on into the next row, which may be left out."""
    return replace(conversation, plain="document") if conversation.plain else conversation
