"""Questions about a file that no single row can answer."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property

from engine.data import choices, feedback
from engine.data.layouts import Layout, Layouts
from engine.data.readers.records import Record, Tally, text_of
from engine.data.rows import Row

Records = Callable[[Tally], Iterator[Record]]
"""Opens a file's records, as often as it is called."""


class WholeFile:
    """Answers questions about a file's columns. Each costs another read of the file, so they are lazy and cached."""

    def __init__(self, records: Records, layouts: Layouts) -> None:
        self._records = records
        self._layouts = layouts
        self.are_marks = cache(self._are_marks)
        self.has_other_classes = cache(self._has_other_classes)

    def _rows(self) -> Iterator[tuple[Row, Layout]]:
        for record in self._records(Tally()):
            layout = self._layouts.of(tuple(record.values))
            yield Row(record.values, layout.columns), layout

    def _are_marks(self, name: str) -> bool:
        """Return whether a column holds binary feedback, and not class numbers."""
        marked = ((row, layout.answer_name) for row, layout in self._rows() if name in layout.mark_names)
        return feedback.are_marks(name, ((row.peek(name), answer and row.peek(answer)) for row, answer in marked))

    def _has_other_classes(self, name: str) -> bool:
        """Return whether a column has more than -1 and 1, which are two classes."""
        labels = (text_of(row.take_column(name)).strip().removesuffix(".0") for row, _ in self._rows())
        return any(label not in ("-1", "1", "+1", "") for label in labels)

    @cached_property
    def answer_key(self) -> choices.AnswerKey:
        return choices.answer_key(
            (text_of(row.peek(layout.shapes[0].needs[1])), choices.options_of(row))
            for row, layout in self._rows()
            if layout.shapes and layout.shapes[0].kind == "choices"
        )
