"""Reading a file of another system's answers, in the form that `predict` writes, and pairing it with rows of data."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engine.config import FileSource
from engine.data.conversation import Conversation
from engine.data.names import is_bookkeeping
from engine.data.readers.containers import container_of, read_records
from engine.data.readers.records import BadRecord, Tally, fold, listed, suggestion, text_of
from engine.data.shapes import CHOSEN_NAMES, REJECTED_NAMES
from engine.data.templates.formalities import answer_text
from engine.errors import InputError
from engine.units import counted
from orchestrator.inference.answer_file import ANSWER
from orchestrator.inference.candidates import AnswerFile
from orchestrator.report.terminal import spreadsheet_text

_ASSISTANTS = ("assistant", "gpt", "model")
Cells = dict[str, str]


@dataclass(frozen=True)
class Pairing:
    answers: dict[int, str]
    """By the place of the row that each answers."""
    notices: list[str]


@dataclass(frozen=True)
class _Given:
    cells: Cells
    answer: str | None


def pair_answers(
    file: AnswerFile, rows: Sequence[Conversation], source: str, answer_columns: Sequence[str], encoding: str
) -> Pairing:
    """Find each row's answer by the columns that make its prompt, or else by an id.

    The reference takes no part, since a file may lack it or have another. `answer_columns` are `data.response`'s.
    """
    given = _read(file, encoding)
    cells = [_cells(row.record) for row in rows]
    shared = [name for name in _columns(cells) if any(name in one.cells for one in given)]
    references = {*map(fold, answer_columns), *_reference_columns(rows, cells)}
    keys = _key_columns(file, rows, cells, shared, references, source, given)

    def key_of(one: Cells) -> tuple[str, ...]:
        return tuple(fold(one.get(name, "")) for name in keys)

    waiting: dict[tuple[str, ...], list[_Given]] = {}
    for one in given:
        waiting.setdefault(key_of(one.cells), []).append(one)
    asked: dict[tuple[str, ...], list[int]] = {}
    for at, row_cells in enumerate(cells):
        asked.setdefault(key_of(row_cells), []).append(at)
    if asked.keys().isdisjoint(waiting):
        raise InputError(
            f"no row of {file.name} pairs with one of {source}. They were paired by the {_named(keys)}, where "
            f"{file.name} begins with {listed(key_of(given[0].cells))}, and the data with {listed(key_of(cells[0]))}"
        )
    paired: dict[int, _Given] = {}
    for key in asked.keys() & waiting.keys():
        own = {at: cells[at] for at in asked[key]}
        paired |= _among_alike(own, waiting[key], shared, may_share=references.isdisjoint(shared))
    answers = {at: one.answer for at, one in paired.items() if one.answer is not None}
    if not answers:
        raise InputError(f"{file.name} has no {ANSWER!r} in any of its rows that are in {source}")
    notices = []
    unused = len(given) - len(set(map(id, paired.values())))
    if unused:
        notices.append(f"{file.name} has {counted(unused, 'row')} that {source} lacks, going by the {_named(keys)}.")
    empty = sum(not answer.strip() for answer in answers.values())
    if empty:
        notices.append(f"{file.name} has {counted(empty, 'empty answer')}, scored as given.")
    return Pairing(answers, notices)


def _named(columns: Sequence[str]) -> str:
    return f"column{'s' if len(columns) > 1 else ''} {listed(columns)}"


def _columns(rows: Sequence[Cells]) -> list[str]:
    return list(dict.fromkeys(name for cells in rows for name in cells))


def _among_alike(
    rows: Mapping[int, Cells], given: Sequence[_Given], shared: Sequence[str], may_share: bool
) -> dict[int, _Given]:
    """Pair the rows of one prompt: by all of their cells, and the rest in their order.

    A file without references `may_share` one answer among rows that it cannot tell apart, as it need not repeat them.
    """

    def cells_of(cells: Cells) -> tuple[str, ...]:
        return tuple(cells.get(name, "") for name in shared)

    by_cells: dict[tuple[str, ...], list[_Given]] = {}
    for one in given:
        by_cells.setdefault(cells_of(one.cells), []).append(one)
    paired = {}
    for at, cells in rows.items():
        same = by_cells.get(cells_of(cells))
        if same:
            paired[at] = same.pop(0)
    left = [one for same in by_cells.values() for one in same]
    paired |= zip([at for at in rows if at not in paired], left, strict=False)
    if may_share:
        first = {cells_of(rows[at]): one for at, one in reversed(paired.items())}
        return {at: first[cells_of(cells)] for at, cells in rows.items() if cells_of(cells) in first} | paired
    return paired


def _reference_columns(rows: Sequence[Conversation], cells: Sequence[Cells]) -> set[str]:
    """Return the columns that mostly hold the reference. Each shape has its own names for that."""
    references = [fold(_plain(answer_text(row.messages[-1]))) for row in rows]
    found = {*CHOSEN_NAMES, *REJECTED_NAMES, ANSWER}
    for name in _columns(cells):
        if 2 * sum(fold(own.get(name, "")) == text for own, text in zip(cells, references, strict=True)) > len(rows):
            found.add(name)
    return found


def _key_columns(
    file: AnswerFile,
    rows: Sequence[Conversation],
    cells: Sequence[Cells],
    shared: Sequence[str],
    references: set[str],
    source: str,
    given: Sequence[_Given],
) -> list[str]:
    """Return the first set of shared columns that tells all prompts apart: those that are read, the ids, or all."""
    unread = {fold(name) for row in rows for name in row.unread}
    others = [name for name in _columns(cells) if name not in references]
    read = [name for name in others if name not in unread and not is_bookkeeping(name)]
    prompts = [fold(repr([turn["content"] for turn in row.messages[:-1]])) for row in rows]
    for names in (read, *([name] for name in others if is_bookkeeping(name)), others):
        keys = [name for name in names if name in shared]
        values = [tuple(fold(own.get(name, "")) for name in keys) for own in cells]
        if keys and len(set(values)) == len(set(zip(values, prompts, strict=True))):
            return keys
    lacking = [name for name in read or others if name not in shared] or others
    theirs = _columns([one.cells for one in given])
    raise InputError(
        f"no row of {file.name} can be paired with one of {source}: it needs the {_named(lacking)} of the data, or an "
        f"id that both have. Beside {ANSWER!r} it has {listed(theirs) or 'no column'}."
    )


def _read(file: AnswerFile, encoding: str) -> list[_Given]:
    container = container_of(file.path)
    if container == "text":
        raise InputError(f"{file.name} is running text. Answers go in a .csv or .jsonl file, as `predict` writes them")

    def is_header(cells: Sequence[str]) -> bool:
        return ANSWER in map(fold, cells)

    given = []
    columns: dict[str, None] = {}
    for record in read_records(file.path, FileSource(path=str(file.path)), encoding, is_header, Tally()):
        if record.problem:
            raise InputError(f"{record.where}: {record.problem}")
        values = dict(record.values)
        columns |= dict.fromkeys(values)
        name = ANSWER if ANSWER in values else next((key for key in values if fold(key) == ANSWER), ANSWER)
        answer = values.pop(name, None)
        if f"given_{ANSWER}" in values:  # `predict` keeps the data's own column under this name
            values[ANSWER] = values[f"given_{ANSWER}"]
        try:
            text = None if answer is None else text_of(answer)
            given.append(_Given(_cells(values), _unescaped(text) if text and container != "json" else text))
        except BadRecord as error:
            raise InputError(f"{record.where}: {error}") from None
    if ANSWER not in map(fold, columns):
        has = f"Its columns are {listed(columns)}.{suggestion(ANSWER, columns)}" if columns else "It has no rows."
        raise InputError(f"{file.name} needs a column {ANSWER!r}, beside those of the rows that it answers. {has}")
    return given


def _unescaped(text: str) -> str:
    """Take away the apostrophe that keeps a spreadsheet from running a cell."""
    return text[1:] if text.startswith("'") and spreadsheet_text(text[1:]) == text else text


def _cells(values: Mapping[str, Any]) -> Cells:
    cells = {}
    for name, value in values.items():
        with suppress(BadRecord):  # such as the bytes of an image, which no prompt reads
            cells[fold(name)] = _plain(text_of(value))
    return cells


def _plain(text: str) -> str:
    """Return a cell without what saving it in another format changes. A chat loses its last answer."""
    text = _unescaped(text).strip()
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            while isinstance(value, list) and value and _is_answer(value[-1]):
                value.pop()
            text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    if re.fullmatch(r"-?\d+\.0+", text):
        return text.partition(".")[0]
    return " ".join(text.split())


def _is_answer(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role", turn.get("from")) in _ASSISTANTS
