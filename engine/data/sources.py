"""From what a spec names (files, folders, globs, Hub data sets) to a stream of conversations."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from engine.config import DataConfig, FileSource, HubSource, Sources
from engine.data.conversation import Conversation
from engine.data.readers.containers import CONTAINERS, HubData, container_of, read_records, suffix_of
from engine.data.readers.records import Tally, listed, suggestion
from engine.data.readers.text_files import read_passages
from engine.data.shapes import Converter, recognise
from engine.errors import InputError

# Files that sit beside data in a folder, under a data file's suffix.
_NOT_DATA = {"readme.txt", "license.txt", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_RECORDS_FOR_COLUMNS = 100


@dataclass(frozen=True)
class Located:
    """A source, and the files that hold it now."""

    source: FileSource | HubSource
    files: list[Path]
    hub: HubData | None = None


def read_sources(
    config: DataConfig, sources: Sources | None = None, tally: Tally | None = None
) -> Iterator[Conversation]:
    """Streams `sources`, by default `config.train`, through the config's templates. `tally` counts what is skipped."""
    tally = tally or Tally()
    return read_located(locate(config.train if sources is None else sources, tally), config, tally)


def columns_of(path: Path, encoding: str = "utf-8") -> list[str]:
    """The columns in the first records of a file, or of the first file of a folder or glob."""
    tally = Tally()
    file = _files(str(path), tally)[0]
    if container_of(file) == "text":
        return ["text"]
    records = read_records(file, encoding, lambda cells: recognise(cells) is not None, tally)
    columns = {key: None for record in islice(records, _RECORDS_FOR_COLUMNS) for key in record.values}
    if not columns:
        raise InputError(f"{file}: there are no records in it")
    return list(columns)


def locate(sources: Sources, tally: Tally) -> list[Located]:
    located = []
    for source in sources if isinstance(sources, tuple) else (sources,):
        if isinstance(source, HubSource):
            hub = HubData(source)
            located.append(Located(source, hub.files, hub))
        else:
            source = FileSource(path=source) if isinstance(source, str) else source
            located.append(Located(source, _files(source.path, tally)))
    return located


def read_located(located: Iterable[Located], config: DataConfig, tally: Tally) -> Iterator[Conversation]:
    for place in located:
        name = place.source.hub if isinstance(place.source, HubSource) else place.source.path
        converter = Converter(config, place.source, tally)
        found = False
        for conversation in filter(None, _read(place, config, converter, tally)):
            found = True
            yield conversation
        if not found:
            raise InputError("\n".join([f"{name}: there are no records to train on", *tally.notices()]))
        for theirs in converter.unmatched.values():
            tally.remark(f"`columns` names {theirs!r}, which no record of {name} has")


def _read(place: Located, config: DataConfig, converter: Converter, tally: Tally) -> Iterator[Conversation | None]:
    if place.hub:
        yield from map(converter.convert, place.hub.records())
        return
    for path in place.files:
        if container_of(path) == "text":
            yield from _read_text(path, config, tally)
        else:
            yield from map(converter.convert, read_records(path, config.encoding, converter.is_header, tally))


def _read_text(path: Path, config: DataConfig, tally: Tally) -> Iterator[Conversation]:
    if config.prompt is not None or config.response is not None:
        raise InputError(
            f"{path}: a .txt file is running text, with no columns for data.prompt or data.response. "
            "If it holds records, name it .csv, .tsv or .jsonl."
        )
    if config.system is not None:
        tally.remark(f"data.system does not apply to the running text of {path}")
    return read_passages(path, config.encoding)


def _files(pattern: str, tally: Tally) -> list[Path]:
    path = Path(pattern)
    try:
        if path.is_file():  # Before globbing, as a name may hold brackets.
            container_of(path)
            return [path]
        entries = list(path.iterdir()) if path.is_dir() else _matches(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    entries = sorted(entry for entry in entries if not entry.name.startswith((".", "~$")))
    files = [
        entry
        for entry in entries
        if entry.is_file() and suffix_of(entry) in CONTAINERS and entry.name.lower() not in _NOT_DATA
    ]
    others = listed(entry.name for entry in sorted(set(entries) - set(files)))
    if not files:
        raise InputError(f"{path}: no data files ({', '.join(CONTAINERS)}) here" + (others and f", only {others}"))
    if others:
        tally.remark(f"Not read from {path}: {others}")
    for file in files:
        container_of(file)
    return files


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken as they are written: the spec may sit in one named `run [2]`.
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    if matches := glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True):
        return [root / match for match in matches]
    if pattern.exists():
        raise InputError(f"{pattern}: this is not a regular file. Save the data to one first.")
    hint = suggestion(pattern.name, os.listdir(root)) if root == pattern.parent else ""
    raise InputError(f"{pattern}: no such file or folder.{hint}")
