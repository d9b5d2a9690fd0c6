"""What a file's columns say about what to train on. Where they leave any doubt, `init` asks."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from engine.config import DataConfig, FileSource, nest
from engine.data import names, pairs, shapes
from engine.data.cells import structured
from engine.data.feedback import MARK_NAMES, are_marks
from engine.data.readers.records import BadRecord, ErrorValue, fold, is_filled, json_of, listed
from engine.data.rows import Columns, Row
from engine.data.sources import read_sources, source_records
from engine.data.turns import TurnReader
from engine.errors import InputError, UnclearColumnsError
from orchestrator.init.left_out import left_out_columns
from orchestrator.init.sample import Reservoir, shortened

_RECORDS = 2000
_MOST_COLUMNS = 40
_SHOWN_CHARACTERS = 60
# With fewer rows, it says nothing that a column has one value throughout.
_ENOUGH_ROWS = 10
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_LINK = re.compile(r"https?://\S+")

Cells = dict[str, list[Any]]
"""A sample of each column's values."""


@dataclass(frozen=True)
class Reading:
    columns: dict[str, str] = field(default_factory=dict)
    """The source's `columns`."""
    templates: dict[str, str] = field(default_factory=dict)
    """By dotted key."""


def read_by_columns(source: FileSource, encoding: str, command: list[str]) -> Reading:
    """Return how to read the source, or raise a question. `command` is the call that was made."""
    cells = _sample_cells(source, encoding)
    reading = _reading_of_prompts(cells, source.path) or _sure_reading(cells)
    if reading is None:
        raise _unclear_columns(cells, source.path, command)
    left_out = _left_out(source, encoding, reading)
    if left_out and not reading.templates:
        reading = _joining(reading, left_out, cells)
        left_out = _left_out(source, encoding, reading)
    if not left_out:
        return reading
    chats = [key for key in cells if _hold_turns(cells[key])]
    if not chats:
        raise _unclear_columns(cells, source.path, command, left_out)
    # A template cannot add to a list of messages. Beside whole chats, any other text most often describes them.
    if any(map(names.is_part_of_prompt, left_out)):
        raise InputError(
            f"{source.path}: {_doubt(left_out)}, since the turns are in {chats[0]!r}. Write it into those "
            "turns, or give each example a row with `instruction`, `input` and `output`. If it is not needed, remove "
            "the column."
        )
    return reading


def _doubt(left_out: Sequence[str]) -> str:
    return f"{listed(left_out)} may be part of the question, and would be left out"


def _left_out(source: FileSource, encoding: str, reading: Reading) -> list[str]:
    source = source.model_copy(update={"columns": reading.columns})
    settings = nest({"data.train": source, "data.encoding": encoding} | reading.templates)
    with suppress(InputError):  # the real reading reports it
        return left_out_columns(list(islice(read_sources(DataConfig.model_validate(settings["data"])), _RECORDS)))
    return []


def _joining(reading: Reading, left_out: list[str], cells: Cells) -> Reading:
    """Read the columns that are surely part of the question under the names that join a prompt."""
    taken = {*map(fold, cells), *reading.columns}
    free = [name for name in reversed(shapes.CONTEXT_NAMES) if name not in taken]
    joined = dict(zip(free, filter(names.is_part_of_prompt, left_out), strict=False))
    return replace(reading, columns=reading.columns | joined)


def _reading_of_prompts(cells: Cells, file: str) -> Reading | None:
    """Read rows for reinforcement learning: chats with no answer, and the right result in another column."""
    chats = [key for key in cells if _hold_turns(cells[key])]
    if len(chats) != 1 or _may_hold_answers(cells[chats[0]]):
        return None
    if any(len(shape.needs) > 1 and shape.fits(set(map(fold, cells))) for shape in shapes.SHAPES):
        return None
    answers = [key for key in cells if names.is_answer(key) and _has_content(key, cells[key])]
    if len(answers) == 1 and not names.is_bad_answer(answers[0]) and not any(map(_keys_in, cells[answers[0]])):
        return Reading({"prompt": chats[0], "completion": answers[0]})
    inside = (
        f"{inner!r} in {key!r}"
        for key in cells
        for inner in dict.fromkeys(inner for cell in cells[key] for inner in _keys_in(cell))
        if names.is_answer(inner)
    )
    candidates = [*map(repr, answers), *inside]
    lines = [
        f"{file}: the chats in {chats[0]!r} have no answer to train on.",
        *_column_lines(_first_cells(cells)),
        "Give the answer a column of its own, `completion`, beside the chats in `prompt`."
        + (f" It may be {' or '.join(candidates)}." if candidates else ""),
    ]
    raise InputError("\n".join(lines))


def _may_hold_answers(column: list[Any]) -> bool:
    reader = TurnReader({}, {})
    try:
        turns = (turn for cell in _filled(column) for turn in reader.messages(cell, Row({}, Columns((), {}))))
        return any(turn["role"] == "assistant" for turn in turns)
    except BadRecord:  # the real reading reports it
        return True


def _keys_in(cell: Any) -> list[str]:
    value = structured(cell)
    return list(value) if isinstance(value, dict) else []


def _sample_cells(source: FileSource, encoding: str) -> Cells:
    """Return the columns of records from all parts of the source. Running text has none."""
    records = Reservoir[dict[str, Any]](_RECORDS)
    for record in source_records(source, encoding):
        records.add({key: value for key, value in record.values.items() if not isinstance(value, ErrorValue)})
    keys = dict.fromkeys(key for values in records.items for key in values)
    return {key: [values.get(key) for values in records.items] for key in keys}


def _sure_reading(cells: Cells) -> Reading | None:
    """Return how to read these columns, or None if their meaning is in doubt. A known shape needs no settings."""
    doubtful = {shape.needs[0] for shape in shapes.SHAPES if shape.by_cells}
    shape = shapes.recognise(key for key in cells if fold(key) not in doubtful or _hold_turns(cells[key]))
    content = {key: column for key, column in cells.items() if _has_content(key, column)}
    if shape == "text/label":
        spelled = [key for key in cells if names.words(key) in (["label", "text"], ["label", "name"])]
        return Reading({"label": spelled[0]} if spelled else {})
    if shape == "pair":
        return _pair_reading(cells, content)
    if not cells or shape not in (None, "text"):
        return Reading()
    if not content or any(re.search("[{}]", key) or names.is_bad_answer(key) for key in content):
        return None
    marks = [key for key in content if _are_thumbs(key, content[key])]
    if marks and any(names.is_answer(key) or _hold_turns(content[key]) for key in content if key not in marks):
        found = _by_names({key: column for key, column in content.items() if key != marks[0]})
        return found and Reading(found.columns | {"label": marks[0]}, found.templates)
    return _by_names(content)


def _pair_reading(cells: Cells, content: Cells) -> Reading | None:
    """Find a pair's prompt: in a column of a usual name, in the answers themselves, or in the only other column."""
    answers = [key for key in cells if fold(key) in (*shapes.CHOSEN_NAMES, *shapes.REJECTED_NAMES)]
    others = [key for key in content if key not in answers and _are_texts(content[key])]
    chosen = cells[answers[0]]
    has_own_prompt = _hold_turns(chosen) or any(isinstance(cell, str) and pairs.transcript(cell) for cell in chosen)
    if has_own_prompt or not others or any(fold(key) in shapes.PROMPT_NAMES for key in cells):
        return Reading()
    return Reading({"prompt": others[0]}) if len(others) == 1 else None


def _by_names(content: Cells) -> Reading | None:
    chats = [key for key in content if _hold_turns(content[key])]
    if len(chats) == 1 and not any(names.is_answer(key) for key in content if key not in chats):
        return Reading({"messages": chats[0]})
    if len(content) == 1:
        ((key, column),) = content.items()
        return Reading({} if fold(key) == "text" else {"text": key}) if _are_texts(column) else None

    system = next((key for key in content if fold(key) in shapes.SYSTEM_NAMES), None)
    asks = any(names.is_surely_prompt(key) and fold(key) != "text" for key in content)
    if asks and any(names.is_answer(key) and not names.is_class(key) for key in content):
        content = {key: column for key, column in content.items() if not names.is_descriptor(key)}
    answers = [key for key in content if names.is_answer(key) or names.is_class(key)]
    if len(answers) != 1 or not names.is_surely_answer(answers[0]) or _are_translations(content[answers[0]]):
        return None
    inputs = [key for key in content if key not in (answers[0], system)]
    if len(inputs) > 1 and any(map(names.is_surely_prompt, inputs)) and not names.is_class(answers[0]):
        # Beside a question and its answer, numbers such as votes and views describe the row.
        inputs = [key for key in inputs if not _all_match(_NUMBER, content[key])]
    if len(inputs) != 1:
        return None
    if chats:  # a template would turn messages into JSON text
        return Reading({"prompt": inputs[0], "completion": answers[0]})
    if not _are_texts(content[inputs[0]]):
        return None
    used = {"data.prompt": inputs[0], "data.response": answers[0], "data.system": system}
    return Reading(templates={setting: f"{{{key}}}" for setting, key in used.items() if key})


def _filled(column: list[Any]) -> list[Any]:
    return [cell for cell in column if is_filled(cell)]


def _has_content(key: str, column: list[Any]) -> bool:
    """Return whether a column could be a prompt or an answer."""
    filled = _filled(column)
    if not filled or names.is_bookkeeping(key) or (_all_match(_LINK, filled) and not names.is_answer(key)):
        return False
    is_constant = len(filled) >= _ENOUGH_ROWS and all(cell == filled[0] for cell in column)
    is_named = names.is_answer(key) or names.is_surely_prompt(key) or fold(key) in shapes.SYSTEM_NAMES
    return is_named or names.is_class(key) or not is_constant


def _all_match(pattern: re.Pattern[str], column: list[Any]) -> bool:
    return all(pattern.fullmatch(str(cell).strip()) for cell in _filled(column))


def _are_texts(column: list[Any]) -> bool:
    return all(isinstance(cell, str) for cell in _filled(column)) and not _all_match(_NUMBER, column)


def _are_translations(column: list[Any]) -> bool:
    """Return whether each cell is an object of texts by language code, of which only one is the answer."""
    objects = [cell for cell in map(structured, _filled(column)) if isinstance(cell, dict)]
    return bool(objects) and all(len(key) == 2 for cell in objects for key in cell)


def _hold_turns(column: list[Any]) -> bool:
    return any(map(TurnReader({}, {}).holds_conversation, column))


def _are_thumbs(key: str, column: list[Any]) -> bool:
    return fold(key) in MARK_NAMES and are_marks(fold(key), ((cell, at) for at, cell in enumerate(column)))


def _first_cells(cells: Cells) -> dict[str, str]:
    filled = {key: _filled(column)[0] for key, column in cells.items() if _filled(column)}
    return {
        key: shortened(value if isinstance(value, str) else json_of(value), _SHOWN_CHARACTERS)
        for key, value in list(filled.items())[:_MOST_COLUMNS]
    }


def _unclear_columns(cells: Cells, file: str, command: list[str], left_out: Sequence[str] = ()) -> UnclearColumnsError:
    """Return an error that shows the columns, and suggests `command` with guessed templates added."""
    samples = _first_cells(cells)
    shown = [*_column_lines(samples), *([f"{_doubt(left_out)}."] if left_out else [])]
    usable = [key for key in samples if not re.search("[{}]", key)]
    prompt, response = names.suggested_templates(
        [key for key in usable if _has_content(key, cells[key]) or key in left_out] or usable
    )
    lines = [
        f"{file}: its columns do not say what to train on.",
        *shown,
        "Name the prompt and the answer, as {column}. This is only a guess, so check it first:",
        f"  {shlex.join([*command, '--prompt', prompt, '--response', response])}",
        "For plain documents, give only --response. A value inside a cell's JSON needs a column of its own.",
    ]
    return UnclearColumnsError("\n".join(lines)).with_result(
        {"columns": list(samples), "shown": shown, "prompt": prompt, "response": response}
    )


def _column_lines(samples: dict[str, str]) -> list[str]:
    shown = [shortened(key, _SHOWN_CHARACTERS) for key in samples]
    width = max(map(len, shown), default=0)
    return [f"  {key:<{width}}  {value}" for key, value in zip(shown, samples.values(), strict=True)]
