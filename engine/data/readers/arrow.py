"""The containers that Arrow reads: Parquet, Arrow files and Hub data sets."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.config import HubSource
from engine.data.readers.records import MAX_RECORD_CHARS, TOO_LARGE, Record, fold
from engine.errors import InputError

_BATCH_ROWS = 256
# What is under these keys describes or calls a tool.
_TOOL_KEYS = {"tools", "functions", "toolconfig", "tool_calls", "function_call", "functioncall", "tooluse", "arguments"}


def read_arrow(path: Path, container: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            if container == "parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                schema = table.schema_arrow
                batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
            elif file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                file.seek(0)
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            yield from _batch_records(batches, schema, str(path))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read as {container.title()}: {error}") from None


def _batch_records(batches: Iterable[Any], schema: Any, name: str) -> Iterator[Record]:
    if len(set(schema.names)) < len(schema.names):
        raise InputError(f"{name}: two columns have the same name: {', '.join(schema.names)}")
    classes = _class_names(schema)
    number = 0
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            rows = batch.slice(start, _BATCH_ROWS)
            may_be_large = rows.nbytes > MAX_RECORD_CHARS
            for index, values in enumerate(rows.to_pylist()):
                number += 1
                if may_be_large and rows.slice(index, 1).nbytes > MAX_RECORD_CHARS:
                    raise InputError(f"{name}, row {number}: {TOO_LARGE}")
                values |= {column: _named(values[column], names) for column, names in classes.items()}
                yield Record(f"{name}, row {number}", _without_padding(values))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of the classes of each column that `datasets` saved as a ClassLabel, or a list of them."""
    found = {}
    with suppress(KeyError, ValueError, TypeError, AttributeError):  # not written by `datasets`
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if column in schema.names and isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                found[column] = inner["names"]
    return found


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if value == -1:  # unlabelled
        return None
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else value


def _without_padding(value: Any, in_tool: bool = False) -> Any:
    """Drop the nulls inside tools and calls. Arrow pads every object in a column with the keys of all the others."""
    if isinstance(value, list):
        return [_without_padding(item, in_tool) for item in value]
    if not isinstance(value, dict):
        return value
    in_tool = in_tool or value.get("type") == "tool_use"
    return {
        key: _without_padding(item, in_tool or fold(key) in _TOOL_KEYS) if isinstance(item, list | dict) else item
        for key, item in value.items()
        if item is not None or not in_tool
    }


class HubData:
    """One split of a Hub data set, downloaded into the cache of `datasets`."""

    def __init__(self, source: HubSource) -> None:
        import datasets

        self.name = f"{source.hub} ({source.split})"
        try:
            self._dataset = datasets.load_dataset(
                source.hub, source.config, split=source.split, revision=source.revision
            )
        except Exception as error:  # The library has no common base for a wrong name, split, login or network.
            cause = f"{error} {error.__cause__ or ''}".strip() or type(error).__name__
            raise InputError(f"cannot load the data set {self.name}: {cause}") from error
        self.files = [Path(file["filename"]) for file in self._dataset.cache_files]

    def records(self) -> Iterator[Record]:
        batches = self._dataset.with_format("arrow").iter(_BATCH_ROWS)
        return _batch_records(batches, self._dataset.features.arrow_schema, self.name)
