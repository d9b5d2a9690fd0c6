"""How to read a file whose columns do not say what to train on."""

from collections.abc import Collection
from typing import Any

from engine.data import names, shapes
from engine.data.cells import structured
from engine.data.feedback import MARK_NAMES, are_marks
from engine.data.readers.records import Record, fold, is_filled, listed
from engine.data.turns import TurnReader
from engine.errors import InputError

_MOST_INPUTS = 8
_USES_OF_A_CLASS = 4

Cells = dict[str, list[Any]]
Guess = tuple[dict[str, str], dict[str, str]]
"""The source's `columns`, and the templates by their dotted keys."""


def guess_reading(records: list[Record], file: str) -> Guess:
    """Return how to read the file, which for a known shape is nothing.

    It never takes a bad answer for the response, nor puts an answer in the prompt.
    """
    keys = dict.fromkeys(key for record in records for key in record.values)
    cells = {key: [record.values.get(key) for record in records] for key in keys}
    own = {fold(key): key for key in cells}
    shape = shapes.recognise(key for key in cells if fold(key) != "contents" or _hold_turns(cells[key]))
    if shape == "text/label":
        spelled = [key for key in cells if names.words(key) in (["label", "text"], ["label", "name"])]
        return {"label": spelled[0]} if spelled else {}, {}
    if shape == "pair" and own.keys().isdisjoint(shapes.PROMPT_NAMES) and not any(map(_hold_turns, cells.values())):
        inputs, _ = names.guess([key for key in cells if any(isinstance(cell, str) for cell in cells[key])])
        if inputs:
            chosen, rejected = (_named(cells, among) for among in (shapes.CHOSEN_NAMES, shapes.REJECTED_NAMES))
            return _exchange({"rejected": rejected}, inputs, chosen)
    if shape == "text":
        others = [key for key in cells if key != own["text"]]
        if not any(names.is_answer(key) or (names.is_class(key) and _are_classes(cells[key])) for key in others):
            return {}, {}
    elif shape:
        return {}, {}
    return _from_columns({key: column for key, column in cells.items() if any(map(is_filled, column))}, file)


def _from_columns(cells: Cells, file: str) -> Guess:
    usable = names.usable(list(cells))
    if not usable:
        raise InputError(f"{file}: no filled column has a name that a template can use; rename them")
    columns: dict[str, str] = {}
    chats = [key for key in usable if _hold_turns(cells[key]) and not names.is_bad_answer(key)]
    marks = [key for key in usable if fold(key) in MARK_NAMES]
    marks = [key for key in marks if are_marks(fold(key), ((cell, at) for at, cell in enumerate(cells[key])))]
    if marks and (chats or any(names.is_answer(key) for key in usable if key not in marks)):
        columns["label"] = marks[0]
        usable = [key for key in usable if key not in marks]
    if len(usable) == 1:
        return columns | {"messages" if chats else "text": usable[0]}, {}
    if chats and not any(map(names.is_answer, usable)):
        return columns | {"messages": chats[0]}, {}

    system = next((key for key in usable if fold(key) in shapes.SYSTEM_NAMES and len(usable) > 2), None)
    inputs, answer = names.guess([key for key in cells if key not in (columns.get("label"), system)])
    if answer is None or not inputs:
        raise InputError(
            f"{file}: cannot tell which of the columns ({listed(usable)}) holds the right answer. "
            "Say what to train on with --prompt '{COLUMN}' --response '{COLUMN}'"
        )
    if not (names.is_answer(answer) or names.is_class(answer) or _are_classes(cells[answer])):
        # With no name to go by, the last column is the answer, unless another one is the only one of classes.
        classes = [key for key in inputs if _are_classes(cells[key])]
        if len(inputs) == len(classes) == 1:
            inputs = [answer]
            answer = classes[0]
    inputs = [key for key in inputs if not _repeats(key, answer, inputs, cells)] or inputs
    rival = names.rival(answer, [key for key in usable if key not in inputs])
    if rival:
        columns["rejected"] = rival
    if chats:  # A template would turn messages into JSON text.
        return columns | {"prompt": next((key for key in inputs if key in chats), inputs[0]), "completion": answer}, {}
    columns, templates = _exchange(columns, inputs, answer)
    return columns, templates | ({"data.system": f"{{{system}}}"} if system else {})


def _exchange(columns: dict[str, str], inputs: list[str], answer: str) -> Guess:
    if len(inputs) > 1:
        lines = [f"{key}: {{{key}}}" for key in inputs[:_MOST_INPUTS]]
    else:
        lines = [f"{{{inputs[0]}}}"]
    return columns, {"data.prompt": "\n".join(lines), "data.response": f"{{{answer}}}"}


def _named(cells: Cells, among: Collection[str]) -> str:
    return next(key for key in cells if fold(key) in among)


def _hold_turns(column: list[Any]) -> bool:
    return any(map(TurnReader({}, {}).holds, column))


def _are_classes(column: list[Any]) -> bool:
    texts = [str(cell) for cell in column if is_filled(cell) and not isinstance(structured(cell), list | dict)]
    short = all(len(text.split()) <= _USES_OF_A_CLASS for text in texts)
    return short and 1 < len(set(texts)) < len(texts) and len(set(texts)) <= max(3, 0.7 * len(texts))


def _repeats(key: str, answer: str, inputs: list[str], cells: Cells) -> bool:
    """Return whether a column is the answer again, or the whole example written out.

    A passage may well hold the answer.
    """

    def holds(other: str) -> bool:
        rows = [
            (str(whole), str(part)) for whole, part in zip(cells[key], cells[other], strict=True) if is_filled(part)
        ]
        return sum(part in whole for whole, part in rows) > 0.9 * len(rows)

    whole = holds(answer) and any(holds(other) and not _are_classes(cells[other]) for other in inputs if other != key)
    return cells[key] == cells[answer] or (whole and not names.is_passage(key))
