"""From what a spec names (files, folders, globs, Hub data sets) to a stream of conversations."""

import filecmp
import glob
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from engine.config import DataConfig, FileSource, HubSource, Sources, each_source
from engine.data.conversation import Conversation, read_conversations
from engine.data.converter import Converter
from engine.data.labels import Spellings
from engine.data.readers.arrow import HubData
from engine.data.readers.containers import CONTAINERS, container_of, read_records, suffix_of
from engine.data.readers.records import BadRecord, Record, Tally, listed, suggestion
from engine.data.readers.tables import IsHeader
from engine.data.readers.text_files import read_lines, read_passages, without_last_empty
from engine.data.shapes import recognise
from engine.data.whole_file import Records
from engine.errors import InputError

# Files that sit beside data in a folder, under a data file's suffix.
_NOT_DATA = {"readme.txt", "license.txt", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HIDDEN = (".", "~$")


@dataclass(frozen=True)
class Located:
    """A source, and the files that hold it now."""

    source: FileSource | HubSource
    files: list[Path]
    hub: HubData | None = None


def read_sources(
    config: DataConfig, sources: Sources | None = None, tally: Tally | None = None, keep_bad: bool = False
) -> Iterator[Conversation]:
    """Stream `sources`, by default `config.train`, through the config's templates. `tally` counts what is skipped.

    Answers that are marked as bad are among what is skipped, unless `keep_bad`, which is for a preference loss.
    That also reads the rejected answer beside a response template.
    """
    tally = tally or Tally()
    return read_located(locate(config.train if sources is None else sources, tally), config, tally, keep_bad)


def read_prompts(
    config: DataConfig, sources: Sources, tally: Tally | None = None
) -> Iterator[tuple[Record, Conversation | BadRecord]]:
    """Yield every row, with the turns to answer or the reason that it has none.

    Each line of a `.txt` file is a prompt.
    """
    tally = tally or Tally()
    for place in locate(sources, tally):
        converter = Converter(config, place.source, tally)
        for path in [None] if place.hub else place.files:
            if path and container_of(path) == "text":
                records = _lines(path, config.encoding, converter.layouts.only_prompt_column())
            else:
                records = _opener(place, path, config.encoding, converter.layouts.is_prompt_header, every_row=True)(
                    tally
                )
            for record in records:
                try:
                    yield record, converter.prompt(record)
                except BadRecord as error:
                    yield record, error


def _lines(path: Path, encoding: str, column: str) -> Iterator[Record]:
    numbered = enumerate(read_lines(path, encoding), 1)
    for where, text in without_last_empty((f"{path}, line {at}", line.removesuffix("\n")) for at, line in numbered):
        yield Record(where, {column: text}, None if text.strip() else "the line is empty")


def source_records(source: FileSource, encoding: str) -> Iterator[Record]:
    """Yield the records of a source whose columns are not yet known. Running text has none."""
    tally = Tally()
    for file in _files(source.path, tally):
        if container_of(file) != "text":
            for record in read_records(file, source, encoding, lambda cells: recognise(cells) is not None, tally):
                if record.problem:
                    raise InputError(f"{record.where}: {record.problem}")
                yield record


def locate(sources: Sources, tally: Tally) -> list[Located]:
    located = []
    for source in each_source(sources):
        if isinstance(source, HubSource):
            hub = HubData(source)
            located.append(Located(source, hub.files, hub))
        else:
            located.append(Located(source, _files(source.path, tally)))
    return located


def files_of(sources: Sources | float | None) -> list[Path]:
    """Return the local files that a `data` setting names, as far as they are there."""
    files = []
    for pattern in _patterns(sources):
        with suppress(InputError):
            files += _files(pattern, Tally())
    return files


def _patterns(sources: Sources | float | None) -> Iterator[str]:
    for source in sources if isinstance(sources, tuple) else (sources,):
        if isinstance(source, FileSource):
            yield source.path
        elif isinstance(source, str) and source != "none":
            yield source


def would_read(sources: Sources | float | None, file: Path) -> bool:
    """Return whether this file is one of the sources', or would become one if it were written."""
    if file.exists():
        return any(map(file.samefile, files_of(sources)))
    if suffix_of(file) not in CONTAINERS or file.name.startswith(_HIDDEN):
        return False
    return any(_would_match(Path(pattern), file.resolve()) for pattern in _patterns(sources))


def _would_match(pattern: Path, file: Path) -> bool:
    if pattern.is_dir():
        pattern /= "*"
    root = _existing_folder(pattern)
    if not file.is_relative_to(root.resolve()):
        return False
    return _fits(file.relative_to(root.resolve()).parts, pattern.relative_to(root).parts)


def _fits(names: Sequence[str], globs: Sequence[str]) -> bool:
    if not names or not globs:
        return not names and not globs
    if globs[0] == "**":
        return len(globs) == 1 or _fits(names, globs[1:]) or _fits(names[1:], globs)
    return fnmatch(names[0], globs[0]) and _fits(names[1:], globs[1:])


def locate_training(config: DataConfig, tally: Tally) -> list[Located]:
    """Locate `data.train`. A folder or glob there leaves out the files that are scored, and copies of them."""
    scored = {f"data.{key}": files_of(getattr(config, key)) for key in ("eval", "test", "retain")}

    def is_scored(file: Path) -> bool:
        for key, others in scored.items():
            if any(filecmp.cmp(file, other, shallow=False) for other in others):
                tally.remark(f"Not trained on: {file}, since {key} names it")
                return True
        return False

    located = []
    for place in locate(config.train, tally):
        if isinstance(place.source, FileSource) and not os.path.isfile(place.source.path):
            place = Located(place.source, [file for file in place.files if not is_scored(file)])
            if not place.files:
                raise InputError("\n".join(["data.train: no file is left to train on", *tally.notices()]))
        located.append(place)
    return located


def read_located(
    located: Sequence[Located],
    config: DataConfig,
    tally: Tally,
    keep_bad: bool = False,
    like: Sequence[Located] | Path = (),
) -> Iterator[Conversation]:
    """Yield the sources' conversations, with one spelling for each class label.

    The spelling in `like` wins where that has the class. `like` is other sources, or a file of conversations.
    """
    spellings = Spellings()
    with suppress(InputError):  # the real reading reports it, after the records that come before it
        if isinstance(like, Path):
            spellings.learn(read_conversations(like))
        else:
            spellings.learn(_as_written(like, config, Tally(), keep_bad))
        spellings.learn(_as_written(located, config, Tally(), keep_bad))
    for conversation in _as_written(located, config, tally, keep_bad):
        yield spellings.unified(conversation, tally)


def _as_written(located: Iterable[Located], config: DataConfig, tally: Tally, keep_bad: bool) -> Iterator[Conversation]:
    for place in located:
        name = place.source.hub if isinstance(place.source, HubSource) else place.source.path
        converter = Converter(config, place.source, tally, keep_bad)
        found = False
        for conversation in _read(place, config, converter, tally):
            found = True
            yield conversation
        if not found:
            raise InputError("\n".join([f"{name}: there are no records to train on", *tally.notices()]))
        for theirs in converter.layouts.unmatched.values():
            tally.remark(f"`columns` names {theirs!r}, which no record of {name} has")


def _read(place: Located, config: DataConfig, converter: Converter, tally: Tally) -> Iterator[Conversation]:
    for path in [None] if place.hub else place.files:
        if path and container_of(path) == "text":
            yield from _read_text(path, config.templates_of(place.source), config.encoding, tally)
        else:
            yield from converter.conversations(_opener(place, path, config.encoding, converter.layouts.is_header))


def _opener(place: Located, path: Path | None, encoding: str, is_header: IsHeader, every_row: bool = False) -> Records:
    """Return the opener of one file of a source, or of the whole of a Hub data set."""
    hub = place.hub
    if hub:
        return lambda _: hub.records()
    assert path and isinstance(place.source, FileSource)
    return partial(read_records, path, place.source, encoding, is_header, every_row=every_row)


def _read_text(path: Path, templates: Collection[str], encoding: str, tally: Tally) -> Iterator[Conversation]:
    if "prompt" in templates or "response" in templates:
        raise InputError(
            f"{path}: a .txt file is running text, with no columns for data.prompt or data.response. "
            "If it holds records, name it .csv, .tsv or .jsonl."
        )
    if "system" in templates:
        tally.remark(f"data.system does not apply to the running text of {path}")
    return read_passages(path, encoding)


def _files(pattern: str, tally: Tally) -> list[Path]:
    path = Path(pattern)
    try:
        if path.is_file():  # Before globbing, as a name may hold brackets.
            container_of(path)
            return [path]
        entries = list(path.iterdir()) if path.is_dir() else _matches(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    entries = sorted(entry for entry in entries if not entry.name.startswith(_HIDDEN))
    files = [
        entry
        for entry in entries
        if entry.is_file() and suffix_of(entry) in CONTAINERS and entry.name.lower() not in _NOT_DATA
    ]
    # A workbook beside its own export would be trained on twice.
    exported = {file.with_suffix("") for file in files if CONTAINERS[suffix_of(file)] != "workbook"}
    files = [
        file for file in files if CONTAINERS[suffix_of(file)] != "workbook" or file.with_suffix("") not in exported
    ]
    others = listed(entry.name for entry in sorted(set(entries) - set(files)))
    if not files:
        raise InputError(f"{path}: no data files ({', '.join(CONTAINERS)}) here" + (others and f", only {others}"))
    if others:
        tally.remark(f"Not read from {path}: {others}")
    for file in files:
        container_of(file)
    return files


def _existing_folder(pattern: Path) -> Path:
    """Return the pattern's deepest folder that exists. It is not globbed, since its name may be like `run [2]`."""
    return next((parent for parent in pattern.parents if parent.is_dir()), Path())


def _matches(pattern: Path) -> list[Path]:
    root = _existing_folder(pattern)
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    if matches:
        return [root / match for match in matches]
    if pattern.exists():
        raise InputError(f"{pattern}: this is not a regular file. Save the data to one first.")
    hint = suggestion(pattern.name, os.listdir(root)) if root == pattern.parent else ""
    raise InputError(f"{pattern}: no such file or folder.{hint}")
