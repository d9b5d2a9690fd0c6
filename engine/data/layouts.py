"""What a set of columns can be read as, under a spec's templates and a source's `columns`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from engine.config import DataConfig, SourceOptions
from engine.data import names, shapes
from engine.data.feedback import MARK_NAMES
from engine.data.readers.records import fold, listed, suggestion
from engine.data.rows import Columns, Row, Template
from engine.data.shapes import Shape
from engine.errors import InputError


@dataclass(frozen=True)
class Layout:
    columns: Columns
    shapes: list[Shape]
    """The shapes that fit these columns, with the likeliest first."""
    mark_names: list[str]
    """The columns that may judge the answer."""
    answer_name: str | None
    templated: set[str]
    """The names that the templates read."""

    def rejected_names(self, named_only: bool) -> list[str]:
        among = self.columns.renamed if named_only else self.columns.names
        return [name for name in shapes.REJECTED_NAMES if name in among and name not in self.templated]

    def prompt_name(self, row: Row, shape: Shape | None) -> str | None:
        """Return the name of the prompt's column of a row that need not have an answer."""
        if shape and shape is not shapes.TEXT:
            return shape.needs[0]
        known = [name for name in (*shapes.PROMPT_NAMES, "text") if name in self.columns.names]
        return row.first_filled(known) or next(iter(known), None)


class Layouts:
    def __init__(self, config: DataConfig, options: SourceOptions) -> None:
        self.templates = {
            key: Template.parse(text, f"the source's {key}" if key in options.templates else f"data.{key}")
            for key, text in config.templates_of(options).items()
        }
        self._named = {key: set(map(fold, template.columns)) for key, template in self.templates.items()}
        self._all_named = set().union(*self._named.values())
        known = shapes.KNOWN_NAMES | self._all_named
        for name, theirs in options.columns.items():
            if theirs and fold(name) not in known:
                raise InputError(
                    f"columns: {name!r} is not a name that finesweep reads.{suggestion(name, known)} "
                    "Its own name comes first and the file's second, as in {instruction: my_question}."
                )
        self._renames = {name: theirs for name, theirs in options.columns.items() if name not in shapes.TURN_KEYS}
        self.unmatched = {
            fold(name): theirs or name for name, theirs in self._renames.items() if theirs or fold(name) not in known
        }
        """The entries of `columns` that no record has matched so far."""
        self.of = lru_cache(maxsize=256)(self._layout)

    def is_header(self, cells: Sequence[str]) -> bool:
        columns = self._columns(cells)
        if self._all_named:
            return all(map(columns.key, self._all_named))
        # A report's title may well be "Contents".
        return any(not shape.by_cells for shape in self._fitting(columns))

    def is_prompt_header(self, cells: Sequence[str]) -> bool:
        """Return whether this is the header of a table that need not have answers."""
        columns = self._columns(cells)
        named = self._named.get("prompt")
        if named:
            return all(map(columns.key, named))
        return self.is_header(cells) or not columns.names.isdisjoint((*shapes.PROMPT_NAMES, "text"))

    def only_prompt_column(self) -> str:
        """Return what to call the one column of a file that has no names."""
        template = self.templates.get("prompt")
        if template and template.columns:
            return template.columns[0]
        return "prompt"

    def lacks_prompt(self, row: Row) -> bool:
        """Return whether the row has no place for a prompt, as against an empty one."""
        return "prompt" not in self.templates and row.columns.names.isdisjoint(shapes.PROMPT_NAMES)

    def no_shape(self, keys: Collection[str]) -> str:
        if "prompt" in self.templates:
            return f"data.prompt needs data.response (--response) beside it. The columns are {listed(keys)}."
        for theirs in self.unmatched.values():
            return f"`columns` names {theirs!r}, but the columns are {listed(keys)}.{suggestion(theirs, keys)}"
        prompt, response = names.suggested_templates([key[:40] for key in keys])
        return (
            f"the columns ({listed(keys)}) fit no known shape. Say what to train on with data.prompt and data.response "
            f"(--prompt '{prompt}' --response '{response}'), "
            f"or use the names {shapes.usual_columns()}."
        )

    def _columns(self, cells: Sequence[str]) -> Columns:
        return Columns(list(dict.fromkeys(map(fold, cells))), self._renames)

    def _layout(self, keys: tuple[str, ...]) -> Layout:
        columns = Columns(keys, self._renames)
        for name in (*columns.renamed, *columns.hidden):
            self.unmatched.pop(name, None)
        # The shape that the file has by itself says whose answer a mark would judge.
        own = next((shape for shape in shapes.SHAPES if shape.fits(columns.names)), None)
        answer = own.needs[-1] if own and own.kind in ("turns", "exchange") else None
        if "response" in self._named:
            judged = answer in self._named["response"]
        else:
            judged = answer is not None
        fitting = self._fitting(columns)
        read = self._all_named.union(*(shape.needs for shape in fitting[:1]))
        marks = [name for name in MARK_NAMES if name in (columns.names if judged else columns.renamed) - read]
        return Layout(columns, fitting, marks, answer, self._all_named)

    def _fitting(self, columns: Columns) -> list[Shape]:
        fitting = [s for s in shapes.SHAPES if s.fits(columns.names) and self._allows(s, columns)]

        def named(shape: Shape) -> int:
            """Return how many of its columns the source names. A pair's prompt may be in any of several."""
            prompt = shape.kind == "pair" and not columns.renamed.isdisjoint(shapes.PROMPT_NAMES)
            return len(columns.renamed.intersection(shape.needs)) + prompt

        return sorted(fitting, key=named, reverse=True)

    def _allows(self, shape: Shape, columns: Columns) -> bool:
        """Return whether this shape can be read beside the templates. A lone template replaces only its own half."""
        response = self._named.get("response")
        if len(shape.needs) <= ("prompt" in self.templates) + (response is not None):
            return False
        if shape.kind in ("choices", "message rows"):
            return "prompt" not in self.templates and response is None
        if shape.kind == "labelled":
            # Text that is asked for by name stays a document, and the `labels` of tokenized text are its tokens.
            as_text = columns.renamed.intersection(shape.needs) == {"text"} or "input_ids" in columns.names
            return not as_text and response in (None, {shape.needs[1]})
        return response is None or shape.kind == "exchange"
