"""JSON and JSON lines, told apart by their content and read a record at a time.

The standard decoder does the parsing. Streaming parsers give no line numbers, respell numbers and replace lone
surrogates without a word.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engine.data.readers.records import MAX_RECORD_CHARS, TOO_DEEP, TOO_LARGE, BadRecord, Number, Record, text_of
from engine.data.readers.text_files import read_lines
from engine.errors import InputError

WRAPPERS = ("data", "rows", "records", "examples", "items", "instances")
_BLOCK_CHARS = 2**16
_SAMPLE_LINES = 100
_LONGEST_TOKEN = 16  # A number, literal or escape that a block cuts short fails this near to the block's end.
_NO_RECORDS = re.compile(r"\[[ \t]*[^\s{\]]")  # Such as `[1]`, which is one bad line and not a broken list.
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte-order marks.
_WRAPPED_LIST = re.compile(rf'"({"|".join(WRAPPERS)})"\s*:\s*\[\s*\{{')


class _Broken(InputError):
    """One record cannot be parsed."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(f"{where}: {cause}")
        self.record = Record(where, {}, cause)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRecord(f"the key {key!r} appears twice in one object")
    return values


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_int=Number, parse_constant=float)


def nested_json(value: Any, what: str) -> Any:
    """Return a list or object, which may be stored as a string of JSON. Return None for an empty cell."""
    if isinstance(value, list | dict):
        return value
    text = text_of(value).strip()
    if not text:
        return None
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRecord(f"{what} must be JSON, but is {text[:60]!r} ({error.msg})") from None
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None


def read_json(path: Path, encoding: str, every_row: bool = False) -> Iterator[Record]:
    """Read a file's records. With `every_row`, each line of a JSON Lines file gives one, even a broken line."""
    if every_row and _is_json_lines(path, encoding):
        records = _line_records(path, encoding)
    else:
        records = _Scanner(path, encoding).records()
    head = list(islice(records, 2))
    if len(head) == 1 and (inside := _unwrapped(head[0].values)):
        yield from (Record(f"{path}, record {number}", values) for number, values in enumerate(inside, 1))
    else:
        yield from chain(head, records)


def _line_records(path: Path, encoding: str) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        where = f"{path}, line {number}"
        if len(line) > MAX_RECORD_CHARS:
            raise InputError(f"{where}: {TOO_LARGE}")
        text = line.removeprefix("\ufeff").strip().removesuffix(",")
        if not text:
            continue
        try:
            values = nested_json(text, "the line")
        except BadRecord as error:
            yield Record(where, {}, str(error))
            continue
        if isinstance(values, dict):
            yield Record(where, values)
        else:
            yield Record(where, {}, f'expected a JSON object, as in {{"prompt": ...}}, but found {text[:40]!r}')


def _is_json_lines(path: Path, encoding: str) -> bool:
    """Tell JSON Lines by the file's start: each line is an object, or some are and the whole is not valid JSON."""
    lines = (line for line in islice(read_lines(path, encoding), _SAMPLE_LINES) if line.strip())
    whole = [line.startswith("{") and _is_whole(line) for line in lines]
    if all(whole) or not any(whole):
        return any(whole)
    return any(record.problem for record in islice(_Scanner(path, encoding).records(), _SAMPLE_LINES))


def _is_whole(line: str) -> bool:
    try:
        nested_json(line.rstrip().removesuffix(","), "the line")
    except BadRecord:
        return False
    return True


def _unwrapped(whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the records of a file such as `{"version": 1, "data": [...]}`."""
    lists = [whole[key] for key in WRAPPERS if isinstance(whole.get(key), list)]
    if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):
        return lists[0]
    return None


class _Scanner:
    """A window that slides over the file."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._lines = read_lines(path, encoding, _BLOCK_CHARS)
        self._text = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        while self._peek():
            if not _NO_RECORDS.match(self._text, self._at) and self._take("["):
                yield from self._list()
            else:
                yield self._record_or_problem()
                self._take(",")

    def _record_or_problem(self) -> Record:
        """Read the next record outside a list. If it is broken, skip to the next line that opens an object."""
        try:
            return self._record()
        except _Broken as broken:
            while (found := self._text.find("\n{", self._at)) < 0:
                self._advance(max(self._at, len(self._text) - 1))
                if not self._read_more():
                    break
            self._advance(len(self._text) if found < 0 else found)
            return broken.record

    def _list(self) -> Iterator[Record]:
        while not self._take("]"):
            if not self._peek():
                raise self._error("the file ends before the list's closing ']'; it may have been cut short")
            yield self._record()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._error("invalid JSON: expected ',' or ']' after a record")

    def _record(self) -> Record:
        if self._peek() != "{":
            found = self._text[self._at : self._at + 40].partition("\n")[0]
            raise self._error(f'expected a JSON object, as in {{"prompt": ...}}, but found {found!r}')
        values, end = self._decode()
        if end - self._at > MAX_RECORD_CHARS:
            raise self._too_large()
        record = Record(f"{self._path}, line {self._line}", values)
        self._advance(end)
        return record

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_TOKEN
                if cut_short and len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise self._too_large() from None
                if not (cut_short and self._read_more()):
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except BadRecord as error:
                raise self._error(str(error)) from None

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        near = self._text[max(0, error.pos - 25) : error.pos + 15]
        within = f", in the record that starts on line {self._line}" if line != self._line else ""
        return _Broken(f"{self._path}, line {line}", f"invalid JSON: {cause}, near {near!r}{within}")

    def _too_large(self) -> InputError:
        cause = TOO_LARGE
        wrapped = _WRAPPED_LIST.search(self._text, self._at, self._at + _BLOCK_CHARS)
        if wrapped:
            cause = (
                f"the records are in a list under {wrapped[1]!r}, inside one object, and such a file is read whole, "
                f"up to {MAX_RECORD_CHARS // 2**20} MiB. Save the list alone, or as JSON Lines, which may be any size: "
                f"jq -c '.{wrapped[1]}[]' FILE > rows.jsonl"
            )
        return InputError(f"{self._path}, line {self._line}: {cause}")

    def _peek(self) -> str:
        """Return the next character that is not white space, or "" at the end of the file."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double the window, so that a long record is parsed only a few times."""
        parts = [self._text[self._at :]]
        wanted = max(_BLOCK_CHARS, len(parts[0]))
        while wanted > 0 and (line := next(self._lines, "")):
            parts.append(line)
            wanted -= len(line)
        if len(parts) > 1:
            self._text = "".join(parts)
            self._at = 0
        return len(parts) > 1

    def _error(self, cause: str) -> InputError:
        return _Broken(f"{self._path}, line {self._line}", cause)
