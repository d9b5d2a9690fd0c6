"""What the readers of all containers share: records, their limits, and the count of what was left out."""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

from engine.units import counted

MAX_RECORD_CHARS = 16 * 2**20  # An example of a million tokens takes about a quarter of this.
MAX_DEPTH = 64
_MOST_NAMES = 30
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_CHARS // 2**20} MiB"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"


class Record(NamedTuple):
    where: str
    """Such as `train.csv, line 7`."""
    values: dict[str, Any]
    problem: str | None = None
    """Why it cannot be read, when the records after it still can. `values` is then what there is of it."""


class BadRecord(Exception):
    """The cause of an error. Whoever knows the file and line turns it into an `InputError`."""


class Number(str):
    """A JSON number as it was written, so that `1.10` does not become `1.1`."""


class ErrorValue(str):
    """What a spreadsheet shows where a formula has failed, such as `#N/A`."""


class Tally:
    """Counts the rows that were skipped or read in a way worth telling, and remembers the first of each kind."""

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()
        self._noted: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._remarks: dict[str, None] = {}
        self._unread: set[str] = set()
        self.columns: set[str] = set()
        """Some of the columns seen, for a hint."""

    def skip(self, reason: str, where: str) -> None:
        self.skipped[reason] += 1
        self._first.setdefault(reason, where)

    def note(self, what: str, where: str) -> None:
        self._noted[what] += 1
        self._first.setdefault(what, where)

    def unread(self, what: str, where: str) -> None:
        """Note a column or key that is not read. Only a few are named, since a file's keys may themselves be data."""
        if len(self._unread) < _MOST_NAMES:
            self._unread.add(what)
        if what in self._unread:
            self.note(f"without {what}, which is not read", where)
        else:
            self.remark(f"More than these {_MOST_NAMES} columns and keys are not read")

    def saw(self, columns: Iterable[str]) -> None:
        if len(self.columns) < 10 * _MOST_NAMES:
            self.columns.update(columns)

    def remark(self, text: str) -> None:
        self._remarks[text] = None

    def notices(self) -> list[str]:
        return [
            f"{verb} {counted(count, 'row')}: {reason} (first at {self._first[reason]})"
            for verb, counts in (("Skipped", self.skipped), ("Kept", self._noted))
            for reason, count in counts.items()
        ] + list(self._remarks)


def fold(name: str) -> str:
    """Return a name without the differences that people do not mean: case, spacing, and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def listed(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    shown = [repr(name[:60]) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def suggestion(name: str, choices: Iterable[str]) -> str:
    by_fold = {fold(choice): choice for choice in choices}
    nearest = get_close_matches(fold(name), by_fold, n=1, cutoff=0.5)
    return f" Did you mean {by_fold[nearest[0]]!r}?" if nearest else ""


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    if isinstance(value, list | dict):
        return bool(value)
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def text_of(value: Any) -> str:
    """Return a cell as text. Empty cells are "", and lists and objects are JSON."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ord(value[error.start])
            raise BadRecord(f"the text has a lone surrogate (\\u{half:x}), half of a character; remove it") from None
        return str(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        raise BadRecord("a column holds bytes, not text")
    return text_of(json_of(value) if isinstance(value, bool | list | dict) else str(value))


def json_of(value: Any, depth: int = 0) -> str:
    """Write JSON like `json.dumps`, with each number as it was written."""
    if depth > MAX_DEPTH:
        raise BadRecord(TOO_DEEP)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_of(key)}: {json_of(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(json_of(item, depth + 1) for item in value) + "]"
    if isinstance(value, Number):
        return value
    return json.dumps(value, ensure_ascii=False, default=text_of)
