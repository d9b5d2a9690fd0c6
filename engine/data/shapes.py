"""Recognises a record's shape by its columns, and turns the record into a conversation."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from engine.config import DataConfig, SourceOptions
from engine.data.columns import Columns, Template
from engine.data.conversation import Conversation, Turn
from engine.data.readers.json_files import nested_json
from engine.data.readers.records import BadRecord, Record, Tally, fold, listed, suggestion, text_of
from engine.data.turns import TurnReader, is_turns, tools_of
from engine.errors import InputError


@dataclass(frozen=True)
class Shape:
    name: str
    needs: tuple[str, ...]
    """One column that holds it all, or the prompt's column and the response's."""
    context: str | None = None
    """An optional column that joins the prompt on a new line."""


TEXT = Shape("text", ("text",))
# The first that fits wins: many data sets carry a `text` or `prompt` column beside the fuller form.
SHAPES = (
    Shape("messages", ("messages",)),
    Shape("sharegpt", ("conversations",)),
    Shape("alpaca", ("instruction", "output"), "input"),
    Shape("instruction/response", ("instruction", "response"), "context"),
    Shape("prompt/completion", ("prompt", "completion")),
    Shape("prompt/response", ("prompt", "response")),
    Shape("question/answer", ("question", "answer")),
    Shape("query/response", ("query", "response")),
    Shape("input/output", ("input", "output")),
    TEXT,
)
_TURN_KEYS = ("from", "value")
KNOWN_NAMES = {name for shape in SHAPES for name in (*shape.needs, shape.context) if name}
KNOWN_NAMES |= {"system", "history", "tools", "functions", *_TURN_KEYS}


def recognise(columns: Iterable[str]) -> str | None:
    """The name of the shape that these columns have, or None if they need templates."""
    names = set(map(fold, columns))
    return next((shape.name for shape in SHAPES if names.issuperset(shape.needs)), None)


class Converter:
    """Turns the records of one source into conversations."""

    def __init__(self, config: DataConfig, options: SourceOptions, tally: Tally) -> None:
        texts = {"prompt": config.prompt, "response": config.response, "system": config.system}
        self._templates = {key: Template.parse(text, f"data.{key}") for key, text in texts.items() if text is not None}
        self._template_columns = [name for template in self._templates.values() for name in template.columns]
        known = KNOWN_NAMES | set(map(fold, self._template_columns))
        for name in options.columns:
            if fold(name) not in known:
                raise InputError(
                    f"columns: {name!r} is not a name that finesweep reads.{suggestion(name, known)} "
                    "Its own name comes first and the file's second, as in {instruction: my_question}."
                )
        self._renames = {name: theirs for name, theirs in options.columns.items() if name not in _TURN_KEYS}
        self.unmatched = {fold(name): theirs for name, theirs in self._renames.items() if theirs}
        """The entries of `columns` that no record has matched so far."""
        self._turns = TurnReader(options.columns, options.roles, tally)
        self._tally = tally
        self._layout = lru_cache(maxsize=256)(self._find_layout)

    def is_header(self, cells: Sequence[str]) -> bool:
        columns = Columns(list(dict.fromkeys(map(fold, cells))), self._renames)
        if self._template_columns:
            return all(columns.key(name) for name in self._template_columns)
        return self._shape(columns) is not None

    def convert(self, record: Record) -> Conversation | None:
        """None for a record with nothing to train on, which is counted."""
        try:
            conversation = self._conversation(record) if record.values else None
        except BadRecord as error:
            raise InputError(f"{record.where}: {error}") from None
        if conversation is None:
            self._tally.skip("no answer to train on", record.where)
        return conversation

    def _shape(self, columns: Columns) -> Shape | None:
        """One template alone replaces its half of a prompt-and-response shape."""
        replaced = [index for index, key in enumerate(("prompt", "response")) if key in self._templates]
        fitting = [shape for shape in SHAPES if len(replaced) < len(shape.needs)]
        fitting = [shape for shape in fitting if columns.names.issuperset(shape.needs)]
        return max(fitting, key=lambda shape: len(columns.renamed.intersection(shape.needs)), default=None)

    def _find_layout(self, keys: tuple[str, ...]) -> tuple[Columns, Shape | None]:
        columns = Columns(keys, self._renames)
        for name in columns.renamed:
            self.unmatched.pop(name, None)
        shape = self._shape(columns)
        if shape is None and "response" not in self._templates:
            raise BadRecord(self._no_shape(keys))
        return columns, shape

    def _no_shape(self, keys: Collection[str]) -> str:
        if "prompt" in self._templates:
            return f"data.prompt needs data.response (--response) beside it. The columns are {listed(keys)}."
        for theirs in self.unmatched.values():
            return f"`columns` names {theirs!r}, but the columns are {listed(keys)}.{suggestion(theirs, keys)}"
        first, *others = (key[:40] for key in keys)
        return (
            f"the columns ({listed(keys)}) fit no known shape. Say what to train on with data.prompt and data.response "
            f"(--prompt '{{{first}}}' --response '{{{(others or [first])[-1]}}}'), "
            f"or use the names {', '.join(' + '.join(shape.needs) for shape in SHAPES)}."
        )

    def _conversation(self, record: Record) -> Conversation | None:
        values = record.values
        columns, shape = self._layout(tuple(values))
        if shape is TEXT or (shape is None and self._templates.keys() == {"response"}):
            return self._document(record, columns)
        if shape and len(shape.needs) == 1:
            messages = self._turns.messages(columns.get(values, shape.needs[0]))
        else:
            messages = self._exchange(values, columns, shape)

        end = max((index + 1 for index, message in enumerate(messages) if _is_answer(message)), default=0)
        if not end:
            return None
        if end < len(messages):
            self._tally.note("without the turns after the last answer", record.where)
        messages = messages[:end]
        roles = {message["role"] for message in messages}
        if "user" not in roles:
            self._tally.note("an answer with no prompt", record.where)
        if "system" not in roles and (system := self._system(values, columns, shape)).strip():
            messages.insert(0, {"role": "system", "content": system})
        tools = shape and (columns.get(values, "tools") or columns.get(values, "functions"))
        return Conversation(messages, tools_of(tools) if tools else [])

    def _document(self, record: Record, columns: Columns) -> Conversation | None:
        text = self._filled("response", record.values, columns)
        if text is None:
            text = text_of(columns.get(record.values, "text"))
        if not text.strip():
            return None
        if len(columns.keys) > 1 or "system" in self._templates:
            self._tally.note("as plain text, with no prompt or system prompt", record.where)
        return Conversation([{"role": "assistant", "content": text}], plain="document")

    def _exchange(self, values: Mapping[str, Any], columns: Columns, shape: Shape | None) -> list[Turn]:
        prompt: Any = self._filled("prompt", values, columns)
        response: Any = self._filled("response", values, columns)
        messages = _history(columns.get(values, "history")) if shape else []
        if shape and prompt is None:
            prompt = columns.get(values, shape.needs[0])
            if shape.context and (context := text_of(columns.get(values, shape.context))).strip():
                prompt = "\n".join(filter(None, (text_of(prompt), context)))
        if shape and response is None:
            response = columns.get(values, shape.needs[1])
        for role, value in (("user", prompt), ("assistant", response)):
            if is_turns(value):
                messages += self._turns.messages(value)
            elif (text := text_of(value)).strip() or messages:  # After history, an empty turn keeps the alternation.
                messages.append({"role": role, "content": text})
        return messages

    def _system(self, values: Mapping[str, Any], columns: Columns, shape: Shape | None) -> str:
        template = self._templates.get("system")
        # A template that uses the record's own system prompt is meant to wrap it.
        wraps = template is not None and "system" in map(fold, template.columns)
        own = text_of(columns.get(values, "system")) if shape and not wraps else ""
        return own if own.strip() else self._filled("system", values, columns) or ""

    def _filled(self, key: str, values: Mapping[str, Any], columns: Columns) -> str | None:
        if (template := self._templates.get(key)) is None:
            return None
        cells = template.cells(values, columns)
        # The fixed words around an empty cell are not an answer.
        return "" if key == "response" and cells and not "".join(cells).strip() else template.fill(cells)


def _is_answer(message: Turn) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _history(value: Any) -> list[Turn]:
    pairs = [] if value is None else nested_json(value, "history") or []
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise BadRecord("history must be a list of [prompt, response] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": text_of(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]
