"""The file that `predict` writes: each row of the input with its answer, in a form that shows how far it got."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from engine.data.readers.records import BadRecord, json_of, text_of
from engine.errors import InputError
from orchestrator.report.terminal import spreadsheet_text

ANSWER = "answer"
Values = dict[str, Any]


class Format(Protocol):
    header: bytes

    def opening(self, values: Values) -> bytes:
        """Return a row, up to its answer."""

    def ending(self, answer: str | None, problem: str | None) -> bytes: ...

    def rows(self, file: BinaryIO) -> Iterator[bytes]:
        """Return the whole rows that follow."""


def free_name(name: str, columns: Sequence[str], prefix: str) -> str:
    while name in columns:
        name = prefix + name
    return name


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half a character, in a row that is reported for it


class JsonLines:
    header = b""

    def __init__(self, columns: Sequence[str]) -> None:
        self._given = free_name(ANSWER, columns, "given_")
        self._error = free_name("error", columns, "answer_")

    def opening(self, values: Values) -> bytes:
        cells = (f"{json_of(self._given if key == ANSWER else key)}: {_json(value)}, " for key, value in values.items())
        return _bytes(f'{{{"".join(cells)}"{ANSWER}": ')

    def ending(self, answer: str | None, problem: str | None) -> bytes:
        error = f", {json_of(self._error)}: {json_of(problem)}" if problem else ""
        return _bytes(f"{json_of(answer)}{error}}}\n".translate(_LINE_BREAKS))

    def rows(self, file: BinaryIO) -> Iterator[bytes]:
        return (line for line in file if line.endswith(b"\n"))


# JSON allows these inside a string, but many programs split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _json(value: Any) -> str:
    """Return strict JSON, with numbers as they were written. Null for what JSON cannot hold."""
    try:
        text = json_of(value)
    except BadRecord:
        return "null"
    if re.search("NaN|Infinity", text) and not isinstance(value, str):
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text.translate(_LINE_BREAKS)


class Table:
    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        names = [free_name(ANSWER, columns, "given_") if name == ANSWER else name for name in columns]
        self.header = _line([*names, ANSWER])

    def opening(self, values: Values) -> bytes:
        return _line([*(values.get(name) for name in self._columns), ""]).removesuffix(b'""\r\n')

    def ending(self, answer: str | None, problem: str | None) -> bytes:
        return _line([answer])

    def rows(self, file: BinaryIO) -> Iterator[bytes]:
        row = b""
        for line in file:
            row += line
            if row.endswith(b'"\r\n') and row.count(b'"') % 2 == 0:
                yield row
                row = b""


def _cell(value: Any) -> str:
    try:
        text = value if isinstance(value, str) else text_of(value)
    except BadRecord:
        return ""
    # A negative number is no formula, and may well be a label.
    if re.fullmatch(r"-\d*\.?\d+([eE][-+]?\d+)?", text):
        return text
    return spreadsheet_text(text)


def _line(cells: Sequence[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(map(_cell, cells))
    return _bytes(text.getvalue())


def format_of(out: Path) -> type[JsonLines] | type[Table]:
    if out.suffix.lower() not in (".jsonl", ".ndjson", ".csv"):
        raise InputError(f"--out: {out.name} must end in .jsonl or .csv")
    return Table if out.suffix.lower() == ".csv" else JsonLines
