"""One record while it is read: finding its columns by name, and filling column templates with them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Self

from engine.data.names import is_bookkeeping
from engine.data.readers.records import BadRecord, ErrorValue, fold, is_filled, listed, suggestion, text_of
from engine.errors import InputError

_TEMPLATE_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_fold = lru_cache(maxsize=1024)(fold)


class Columns:
    """The names that one set of keys goes by, after a source's `columns` setting."""

    def __init__(self, keys: Sequence[str], renames: Mapping[str, str]) -> None:
        self.keys = keys
        self._own: dict[str, list[str]] = {}
        for key in keys:
            self._own.setdefault(_fold(key), []).append(key)
        self._renames = {_fold(name): theirs for name, theirs in renames.items()}
        self.renamed = {name for name, theirs in self._renames.items() if theirs and _fold(theirs) in self._own}
        # A column that is read under another name does not also keep its usual meaning.
        taken = {_fold(theirs) for theirs in self._renames.values()}
        self.names = (self._own.keys() - self._renames.keys() - taken) | self.renamed
        self.hidden = {name for name, theirs in self._renames.items() if not theirs and name in self._own}
        self.content = [key for key in keys if _fold(key) not in self.hidden and not is_bookkeeping(key)]
        """The keys that are worth a notice when nothing reads them."""
        self.key = cache(self._key)

    def _key(self, name: str) -> str | None:
        """Return the record's key for a name: the exact one, or else one that differs only in case or spacing."""
        name = self._renames.get(_fold(name), name)
        keys = self._own.get(_fold(name), []) if name else []
        if name in keys:
            return name
        if len(keys) > 1:
            raise BadRecord(f"the column {name!r} could be any of {listed(keys)}; rename all but one")
        return keys[0] if keys else None

    def get(self, values: Mapping[str, Any], name: str) -> Any:
        """Return the value under one of finesweep's own names, or None."""
        return values[self.key(name) or ""] if name in self.names else None


@dataclass(frozen=True)
class Template:
    """Text with `{column}` in it. Unlike `str.format`, it takes any name, and has no attributes, indices or formats."""

    setting: str
    literals: tuple[str, ...]
    """The text before, between and after the columns."""
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, setting: str) -> Self:
        literals = [""]
        columns = []
        end = 0
        for token in _TEMPLATE_TOKEN.finditer(text):
            literals[-1] += text[end : token.start()]
            end = token.end()
            if token[0] in ("{{", "}}"):
                literals[-1] += token[0][0]
            elif token[1] and token[1].strip():
                columns.append(token[1])
                literals.append("")
            else:
                raise InputError(
                    f"{setting}: the {token[0]!r} at character {token.start() + 1} of {text!r} names no column. "
                    "Write {column} for a column's text, and {{ or }} for a brace."
                )
        literals[-1] += text[end:]
        return cls(setting, tuple(literals), tuple(columns))

    @staticmethod
    def escape(text: str) -> str:
        """Return the template that gives this text for every row."""
        return text.replace("{", "{{").replace("}", "}}")

    def cells(self, values: Mapping[str, Any], columns: Columns) -> list[str]:
        cells = []
        for name in self.columns:
            key = columns.key(name)
            if key is None:
                hint = suggestion(name, columns.keys) or " Write {{ and }} for braces that are text."
                raise BadRecord(
                    f"{self.setting} needs the column {name!r}, but the columns are {listed(columns.keys)}.{hint}"
                )
            cells.append(text_of(values[key]))
        return cells

    def fill(self, cells: Sequence[str]) -> str:
        return text_of("".join(literal + cell for literal, cell in zip(self.literals, [*cells, ""], strict=True)))


class Row:
    def __init__(self, values: dict[str, Any], columns: Columns) -> None:
        self.values = values
        self.columns = columns
        self.notes: list[str] = []
        """Each completes "Kept 3 rows: ..."."""
        self.unread_in_turns: list[str] = []
        self.tools: list[dict[str, Any]] = []
        """The tool definitions that were found in the same cell as the messages."""
        self._used: set[str | None] = set()

    def peek(self, name: str) -> Any:
        """Return the value under one of finesweep's own names, or None."""
        return self.columns.get(self.values, name)

    def take(self, name: str) -> Any:
        """Return the value as `peek` does, and mark the column as read."""
        if name not in self.columns.names:
            return None
        return self.take_column(name)

    def take_column(self, name: str) -> Any:
        """Take a column by a name that the user wrote, which may be the file's own."""
        key = self.columns.key(name)
        self._used.add(key)
        return self.values[key] if key else None

    def first_filled(self, names: Iterable[str]) -> str | None:
        for name in names:
            if name in self.columns.names and is_filled(self.peek(name)):
                return name
        return None

    def cells(self, template: Template) -> list[str]:
        cells = template.cells(self.values, self.columns)
        self._used.update(map(self.columns.key, template.columns))
        return cells

    def error_read(self) -> str | None:
        """Return the first column that has been read, and holds a spreadsheet's error."""
        errors = (key for key, value in self.values.items() if isinstance(value, ErrorValue))
        return next((key for key in errors if key in self._used), None)

    def unread(self) -> Iterator[tuple[str, Any]]:
        """Yield the filled cells that nothing has read, and that are neither hidden nor bookkeeping."""
        for key in self.columns.content:
            if key not in self._used:
                value = self.values[key]
                if is_filled(value):
                    yield key, value
