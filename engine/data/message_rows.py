"""A table with one message a row, gathered into one record for each conversation."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby

from engine.data.layouts import Layouts
from engine.data.readers.json_files import nested_json
from engine.data.readers.records import BadRecord, ErrorValue, Record, json_of, text_of
from engine.data.rows import Row
from engine.data.shapes import Shape
from engine.errors import InputError

_ORDER_NAMES = ("turn", "turn_index", "turn_idx", "turn_id", "turn_number", "message_index", "position", "seq")
_TURN_NAMES = ("tool_calls", "tool_call_id", "weight", "reasoning_content")


def gathered(records: Iterable[Record], layouts: Layouts, shape: Shape) -> Iterator[Record]:
    """Yield one record for each conversation.

    A log interleaves its conversations, so the rows are sorted in a temporary database, which keeps memory flat.
    """
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE messages (conversation, turn, place, message, others)")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?, ?)", _rows(records, layouts, shape))
        ordered = database.execute(
            "SELECT MIN(rowid) OVER (PARTITION BY conversation) AS first, place, message, others FROM messages "
            "ORDER BY first, turn, rowid"
        )
        for _, group in groupby(ordered, key=lambda row: row[0]):
            _, places, messages, others = zip(*group, strict=True)
            turns = [nested_json(message, "a message") for message in messages]
            yield Record(json.loads(places[0]), nested_json(others[0], "a row") | {"messages": turns})


def _rows(records: Iterable[Record], layouts: Layouts, shape: Shape) -> Iterator[tuple[object, ...]]:
    for record in records:
        row = Row(record.values, layouts.of(tuple(record.values)).columns)
        try:
            if record.problem:
                raise BadRecord(record.problem)
            conversation, role, content = (row.peek(name) for name in shape.needs)
            if not text_of(conversation).strip():
                raise BadRecord(f"the message has no {shape.needs[0]}")
            for cell in (conversation, role, content):
                if isinstance(cell, ErrorValue):  # to skip it would leave a gap in a conversation
                    raise BadRecord(f"the message has the spreadsheet error {cell}")
            order = row.first_filled(_ORDER_NAMES)
            turn = text_of(row.peek(order)).strip() if order else ""
            message = {"role": role, "content": text_of(content)}
            message |= {name: row.peek(name) for name in _TURN_NAMES if row.first_filled([name])}
            used = {row.columns.key(name) for name in (*shape.needs[1:], *_ORDER_NAMES, *_TURN_NAMES)}
            others = {key: value for key, value in record.values.items() if key not in used}
            texts = (text_of(json_of(part)) for part in (message, others))
            yield (
                text_of(conversation).strip(),
                float(turn) if turn.isdecimal() else 0,
                json.dumps(record.where),
                *texts,
            )
        except BadRecord as error:
            raise InputError(f"{record.where}: {error}") from None
