"""Which reader a file gets."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from engine.config import FileSource
from engine.data.readers.arrow import read_arrow
from engine.data.readers.json_files import read_json
from engine.data.readers.records import Record, Tally
from engine.data.readers.tables import IsHeader, is_tab_separated, read_table
from engine.errors import InputError

CONTAINERS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
}
_OTHER_SPREADSHEETS = (".xlsb", ".xls", ".ods", ".numbers")
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # Renaming a workbook to .csv does not convert it.
_START_BYTES = 2**16


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def container_of(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            start = file.read(_START_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    container = CONTAINERS.get(suffix_of(path))
    if container in ("workbook", "parquet", "arrow") or suffix_of(path) in _OTHER_SPREADSHEETS:
        _refuse_misnamed_text(path, start)
    if suffix_of(path) in _OTHER_SPREADSHEETS or (start.startswith(_SPREADSHEET_STARTS) and container != "workbook"):
        raise InputError(
            f"{path}: this is a spreadsheet or a zip archive. Save the sheet as .xlsx or 'CSV UTF-8', or unpack it."
        )
    if container is None:
        raise InputError(f"{path}: the name does not tell the format. It must end in one of {', '.join(CONTAINERS)}.")
    if container == "text" and is_tab_separated(start if len(start) == _START_BYTES else start + b"\n"):
        return "tsv"
    return container


def _refuse_misnamed_text(path: Path, start: bytes) -> None:
    """Many programs export a table as text, and name it as a workbook."""
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not start.strip() or (b"\0" in start and not is_utf16) or start.startswith((*_SPREADSHEET_STARTS, b"PAR1")):
        return
    text = start.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").lstrip()
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path}: this is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if text.startswith("<"):
        raise InputError(f"{path}: this is HTML or XML. Open it in a spreadsheet, and save it as .xlsx or .csv.")
    suffix = ".jsonl" if text.startswith(("{", "[")) else ".csv"
    raise InputError(f"{path}: despite its name, this is a text file. Rename it to {path.stem}{suffix}.")


def read_records(
    path: Path, source: FileSource, encoding: str, is_header: IsHeader, tally: Tally, every_row: bool = False
) -> Iterator[Record]:
    """Return the records of one file of a source, in any container but running text.

    With `every_row`, each row of the file is exactly one record, even if it is blank or broken.
    """
    container = container_of(path)
    if source.header and container not in ("csv", "tsv", "workbook"):
        raise InputError(f"{path}: `header` is for CSV and TSV files, and sheets. Rename other columns with `columns`.")
    if source.sheet is not None and container != "workbook" and Path(source.path).is_file():
        raise InputError(f"{path}: `sheet` is for Excel workbooks")
    if container == "json":
        return read_json(path, encoding, every_row)
    if container == "workbook":
        from engine.data.readers.workbooks import read_workbook

        return read_workbook(path, source.sheet, is_header, tally, source.header, every_row)
    if container in ("csv", "tsv"):
        if suffix_of(path) == ".txt":
            tally.remark(f"{path} is read as a .tsv table, since all of its lines have the same tabs")
        delimiter = "," if container == "csv" else "\t"
        return read_table(path, encoding, delimiter, is_header, tally, source.header, every_row)
    return read_arrow(path, container)
