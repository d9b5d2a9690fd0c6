"""One record while it is read: which of its cells were used, and what there is to tell about it."""

from collections.abc import Iterable, Iterator
from typing import Any

from engine.data.columns import Columns, Template
from engine.data.readers.records import is_filled


class Row:
    def __init__(self, values: dict[str, Any], columns: Columns) -> None:
        self.values, self.columns = values, columns
        self.notes: list[str] = []
        """Each completes "Kept 3 rows: ..."."""
        self.corrections: list[str] = []
        """See `Tally.corrections`."""
        self.unread_in_turns: list[str] = []
        self.tools: list[dict[str, Any]] = []
        """Those that a cell held beside its messages."""
        self._used: set[str | None] = set()

    def peek(self, name: str) -> Any:
        """The value under one of finesweep's own names, or None."""
        return self.columns.get(self.values, name)

    def take(self, name: str) -> Any:
        """Like `peek`, and the column counts as read."""
        if name not in self.columns.names:
            return None
        return self.take_column(name)

    def take_column(self, name: str) -> Any:
        """By a name that the user wrote, which may be the file's own."""
        self._used.add(key := self.columns.key(name))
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

    def unread(self) -> Iterator[tuple[str, Any]]:
        """The filled cells that nothing has read, and that are neither hidden nor bookkeeping."""
        for key in self.columns.content:
            if key not in self._used and is_filled(value := self.values[key]):
                yield key, value
