"""Which reader a file gets, and the containers that Arrow reads: Parquet, Arrow files and Hub data sets."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from engine.config import HubSource
from engine.data.readers.json_files import read_json
from engine.data.readers.records import MAX_RECORD_CHARS, TOO_LARGE, Record, Tally
from engine.data.readers.tables import IsHeader, read_table
from engine.errors import InputError

CONTAINERS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
}
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # Renaming a workbook to .csv does not convert it.
_BATCH_ROWS = 256


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def container_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if suffix_of(path) in _SPREADSHEET_SUFFIXES or start in _SPREADSHEET_STARTS:
        raise InputError(
            f"{path}: this is a spreadsheet or a zip archive. Save the sheet as 'CSV UTF-8', or unpack it."
        )
    if suffix_of(path) not in CONTAINERS:
        raise InputError(f"{path}: the name does not tell the format. It must end in one of {', '.join(CONTAINERS)}.")
    return CONTAINERS[suffix_of(path)]


def read_records(
    path: Path,
    encoding: str,
    is_header: IsHeader,
    tally: Tally,
    header: Sequence[str] | None = None,
    every_row: bool = False,
) -> Iterator[Record]:
    """Return the records of any container but running text. `header` names the columns of a table that does not.

    With `every_row`, each row of the file is exactly one record, even if it is blank or broken.
    """
    container = container_of(path)
    if header and container not in ("csv", "tsv"):
        raise InputError(f"{path}: `header` is for CSV and TSV files. Rename other files' columns with `columns`.")
    if container == "json":
        return read_json(path, encoding, every_row)
    if container in ("csv", "tsv"):
        return read_table(path, encoding, "," if container == "csv" else "\t", is_header, tally, header, every_row)
    return _read_arrow(path, container)


def _read_arrow(path: Path, container: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            if container == "parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
            elif file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                file.seek(0)
                batches = pyarrow.ipc.open_stream(file)
            yield from _batch_records(batches, str(path))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read as {container.title()}: {error}") from None


def _batch_records(batches: Iterable[Any], name: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        if len(set(batch.column_names)) < batch.num_columns:
            raise InputError(f"{name}: two columns have the same name: {', '.join(batch.column_names)}")
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            rows = batch.slice(start, _BATCH_ROWS)
            may_be_large = rows.nbytes > MAX_RECORD_CHARS
            for index, values in enumerate(rows.to_pylist()):
                number += 1
                if may_be_large and rows.slice(index, 1).nbytes > MAX_RECORD_CHARS:
                    raise InputError(f"{name}, row {number}: {TOO_LARGE}")
                yield Record(f"{name}, row {number}", values)


class HubData:
    """One split of a Hub data set, downloaded into the cache of `datasets`."""

    def __init__(self, source: HubSource) -> None:
        import datasets

        self.name = f"{source.hub} ({source.split})"
        try:
            self._dataset = datasets.load_dataset(source.hub, source.config, split=source.split)
        except Exception as error:  # The library has no common base for a wrong name, split, login or network.
            cause = f"{error} {error.__cause__ or ''}".strip() or type(error).__name__
            raise InputError(f"cannot load the data set {self.name}: {cause}") from error
        self.files = [Path(file["filename"]) for file in self._dataset.cache_files]

    def records(self) -> Iterator[Record]:
        return _batch_records(self._dataset.with_format("arrow").iter(_BATCH_ROWS), self.name)
