"""Cells with a structure of their own: a history, a system prompt in parts, and a list of answer spans."""

from contextlib import suppress
from typing import Any

from engine.data import names
from engine.data.conversation import Turn
from engine.data.parts import are_parts, are_text_parts, read_parts, squeezed
from engine.data.readers.json_files import nested_json
from engine.data.readers.records import BadRecord, json_of, text_of
from engine.data.rows import Row

_OFFSETS = {"answerstart", "answerend", "start", "end"}


def structured(value: Any) -> Any:
    """Return the list or object that a table's cell spells out; any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRecord):
            return nested_json(value, "a cell")
    return value


def history_of(value: Any) -> list[Turn]:
    pairs = [] if value is None else nested_json(value, "history") or []
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise BadRecord("history must be a list of [prompt, response] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": text_of(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def plain_text(value: Any, row: Row) -> str:
    if are_text_parts(value):
        return read_parts(value).text
    return text_of(value)


def system_text(value: Any, row: Row) -> str:
    parts = structured(value)
    if isinstance(parts, dict):
        parts = squeezed(parts).get("parts")
    if parts and are_parts(parts):
        return read_parts(parts).text
    return text_of(value)


def spans_of(value: Any) -> list[str] | None:
    """Return the texts of `{"text": [...], "answer_start": [...]}`, or of a list of such objects.

    Return None for other values.
    """
    value = structured(value)
    if not isinstance(value, list | dict):
        return None
    spans = [
        squeezed(span) if isinstance(span, dict) else {} for span in (value if isinstance(value, list) else [value])
    ]
    if not (spans and all("answerstart" in span and span.keys() - _OFFSETS == {"text"} for span in spans)):
        return None
    texts = [span["text"] if isinstance(span["text"], list) else [span["text"]] for span in spans]
    return [text_of(text) for own in texts for text in own]


def first_answer(value: Any, row: Row) -> str:
    """Return the first answer of a column of answers that are all right."""
    texts = spans_of(value)
    if texts is None:
        texts = structured(value)
        if isinstance(texts, dict) and squeezed(texts).keys() == {"text"}:
            texts = squeezed(texts)["text"]
        if not isinstance(texts, list | dict):
            return text_of(texts)
        # Beside a column that says which is right, they are the choices of a quiz.
        judged = len(texts) > 1 and any(names.is_answer(key) for key, _ in row.unread())
        if judged or isinstance(texts, dict) or any(isinstance(text, list | dict) for text in texts):
            raise BadRecord(
                f"it is not clear which of the answers {json_of(texts)[:60]} is right. Put that one in a column of "
                "its own, and say what to train on with data.prompt and data.response (--prompt, --response)."
            )
    if len(set(texts)) > 1:
        row.notes.append("with only the first of its answers")
    return text_of(texts[0]) if texts else ""
