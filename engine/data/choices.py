"""Multiple choice: the options go into the prompt under letters, and the answer becomes the right one's letter."""

import re
from collections.abc import Iterable, Sequence, Set
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, Literal

from engine.data.cells import structured
from engine.data.readers.records import BadRecord, fold, is_filled, text_of
from engine.data.rows import Row

LIST_NAMES = ("choices", "options")
_COLUMN_STEMS = ("", *(stem + gap for stem in ("option", "choice", "answer") for gap in ("", "_", " ")))
_NOT_A_QUIZ = "If this is not multiple choice, say what to train on with --prompt and --response"

AnswerKey = Literal["letter", "text", "index from 0", "index from 1"]


def option_names(names: Set[str]) -> list[str]:
    """Return the one column that lists the options, or else the columns of one option each."""
    for name in LIST_NAMES:
        if name in names:
            return [name]
    for stem in _COLUMN_STEMS:
        for marks in (LETTERS.lower(), "0123456789", "123456789") if stem else (LETTERS.lower(),):
            found = list(takewhile(names.__contains__, (stem + mark for mark in marks)))
            if len(found) > 1:
                return found
    return []


def options_of(row: Row) -> list[tuple[str, str]]:
    """Return each option with the file's own label for it, if any. A row that is not multiple choice has none."""
    columns = option_names(row.columns.names)
    if len(columns) != 1:
        marked: list[tuple[str, Any]] = [(name[-1], row.peek(name)) for name in columns]
    else:
        cell = structured(row.peek(columns[0]))
        if isinstance(cell, dict) and isinstance(cell.get("text"), list):
            marked = list(zip(cell.get("label") or [""] * len(cell["text"]), cell["text"], strict=False))
        elif isinstance(cell, dict):
            marked = list(cell.items())
        elif isinstance(cell, list):
            marked = [(one.get("label", ""), one.get("text")) if isinstance(one, dict) else ("", one) for one in cell]
        elif is_filled(cell):
            raise BadRecord(f"{columns[0]} must be a JSON list, but is {text_of(cell)[:60]!r}. {_NOT_A_QUIZ}")
        else:
            marked = []
    while marked and not is_filled(marked[-1][1]):
        marked.pop()
    if len(marked) > len(LETTERS):
        raise BadRecord(f"there are {len(marked)} options, and letters for only {len(LETTERS)}. {_NOT_A_QUIZ}")
    return [
        (
            text_of(mark),
            re.sub(rf"^\(?{letter}(\)\s*|[.:]\s+)", "", text_of(text)) if _are_lettered(marked) else text_of(text),
        )
        for letter, (mark, text) in zip(LETTERS, marked, strict=False)
    ]


def _are_lettered(marked: Sequence[tuple[str, Any]]) -> bool:
    return all(
        re.match(rf"\(?{letter}[).:]", text_of(text)) for letter, (_, text) in zip(LETTERS, marked, strict=False)
    )


def with_options(question: str, row: Row) -> str:
    for name in option_names(row.columns.names):
        row.take(name)
    lines = [f"{letter}. {text}" for letter, (_, text) in zip(LETTERS, options_of(row), strict=False)]
    return "\n".join([question, *lines])


def _readings(answer: str, options: Sequence[tuple[str, str]]) -> dict[AnswerKey, int]:
    """Return which option the answer names, under each way of writing answers that it fits."""
    found: dict[AnswerKey, int] = {}
    bare = fold(answer).strip("().")
    for at, (mark, text) in enumerate(options):
        if bare in (LETTERS[at].lower(), fold(mark)):
            found["letter"] = at
        if fold(answer) == fold(text):
            found.setdefault("text", at)
        if bare.removesuffix(".0") == str(at):
            found["index from 0"] = at
        if bare.removesuffix(".0") == str(at + 1):
            found["index from 1"] = at
    return found


def is_unanswered(answer: str) -> bool:
    return answer.strip() in ("", "-1")


def answer_key(rows: Iterable[tuple[str, Sequence[tuple[str, str]]]]) -> AnswerKey:
    """Return how a whole file writes its answers. One row cannot tell: `2` may be an option, or either index."""
    possible: list[AnswerKey] = ["letter", "text", "index from 0", "index from 1"]
    text_is_another_option = False
    for answer, options in rows:
        if options and not is_unanswered(answer):
            found = _readings(answer, options)
            fitting = [key for key in possible if key in found]
            if not fitting:
                return possible[0]  # and that row is refused, with its line
            possible = fitting
            text_is_another_option |= "text" in found and len(set(found.values())) > 1
    if possible[0] == "text" and len(possible) > 1 and text_is_another_option:
        raise BadRecord("each answer is both an option's text and another option's index. Write the answers as letters")
    return possible[0]


def letter_of(answer: str, row: Row, key: AnswerKey) -> str:
    options = options_of(row)
    found = _readings(answer, options)
    if key not in found:
        raise BadRecord(
            f"the answer {answer[:60]!r} is not the {key} of one of its {len(options)} options. {_NOT_A_QUIZ}"
        )
    if key != "letter":
        row.notes.append(f"as multiple choice, with the answer read as an option's {key} and trained as its letter")
    return LETTERS[found[key]]
