"""ShareGPT turns and OpenAI messages, with their tool calls, in the form that chat templates take."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from engine.data.cells import structured
from engine.data.conversation import Turn
from engine.data.names import is_bookkeeping
from engine.data.parts import Parts, are_parts, are_text_parts, read_parts, squeezed
from engine.data.readers.json_files import nested_json
from engine.data.readers.records import BadRecord, fold, is_filled, json_of, listed, suggestion, text_of
from engine.data.rows import Row
from engine.errors import InputError

_SPEAKERS = {
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "bot", "ai"),
    "system": ("developer",),
    "tool": ("observation", "function", "ipython"),
    "function_call": ("tool_call",),
}
_ROLES = {speaker: role for role, others in _SPEAKERS.items() for speaker in (role, *others)}
_PAIR_KEYS = dict.fromkeys(("prompt", "question", "input", "query"), "user")
_PAIR_KEYS |= dict.fromkeys(("response", "answer", "output", "completion"), "assistant")
_KEPT_KEYS = ("name", "tool_call_id")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_PYTHON_TURNS = re.compile(r"\[\{'(role|from|content|value)': ")


class TurnReader:
    """Reads lists of turns under one source's `columns` and `roles`."""

    def __init__(self, renames: Mapping[str, str], roles: Mapping[str, str]) -> None:
        for speaker, role in roles.items():
            if role not in _SPEAKERS:
                raise InputError(
                    f"roles: {speaker!r} is mapped to {role!r}, but the roles are {listed(_SPEAKERS)}."
                    + suggestion(role, _SPEAKERS)
                )
        self._roles = _ROLES | {fold(speaker): role for speaker, role in roles.items()}
        self._speaker_keys = [fold(renames["from"])] if renames.get("from") else ["role", "from"]
        self._text_keys = [fold(renames["value"])] if renames.get("value") else ["content", "value", "parts"]
        self._known = {*self._speaker_keys, *self._text_keys, *_CALL_KEYS, *_KEPT_KEYS, *_REASONING_KEYS, *_WEIGHT_KEYS}

    def messages(self, value: Any, row: Row) -> list[Turn]:
        parsed = nested_json(value, "the conversation")
        if isinstance(parsed, list):
            parsed = [turn for item in parsed for turn in self._pair_of_turns(item) or [item]]
        return [message for turn in _objects(parsed, "the conversation") for message in self._messages(turn, row)]

    def _pair_of_turns(self, item: Any) -> list[dict[str, Any]]:
        """Return the turns of `[prompt, answer]` or `{"human": prompt, "assistant": answer}`, and none for all else."""
        if isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item):
            item = dict(zip(("user", "assistant"), item, strict=True))
        if not isinstance(item, dict):
            return []
        roles = {key: self._roles.get(fold(key)) or _PAIR_KEYS.get(fold(key)) for key in item}
        if not {"user", "assistant"} <= set(roles.values()) or self._is_turn(_folded(item)):
            return []
        turns = [
            {self._speaker_keys[0]: role, self._text_keys[0]: item[key]}
            for role in ("system", "user", "assistant")
            for key in item
            if roles[key] == role and (role != "system" or is_filled(item[key]))
        ]
        turns[-1] |= {key: item[key] for key in item if roles[key] not in ("system", "user", "assistant")}
        return turns

    def holds_conversation(self, value: Any) -> bool:
        """Return whether a cell holds turns, or a list of pairs of them."""
        pairs = structured(value)
        return self.holds(value) or (isinstance(pairs, list) and bool(pairs) and all(map(self._pair_of_turns, pairs)))

    def holds(self, value: Any) -> bool:
        """Return whether a cell is a turn or a list of them, and not just any JSON."""
        value = structured(value)
        turns = value if isinstance(value, list) else [value]
        return bool(turns) and all(isinstance(turn, dict) and self._is_turn(_folded(turn)) for turn in turns)

    def in_cell(self, value: Any, row: Row, answer: bool = False) -> list[Turn]:
        """Return the turns in a column that may also hold text; none if it does."""
        if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
            return []
        if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
            return self.messages(value, row)
        if isinstance(value, str) and _PYTHON_TURNS.match(value):
            raise BadRecord(f"a list of messages must be JSON, but is written as Python prints it: {value[:60]!r}")
        parsed = structured(value)
        if not isinstance(parsed, list | dict):
            return []
        beside = _folded(parsed) if isinstance(parsed, dict) else {}
        wrapped = not answer and self.holds(beside.get("messages"))
        if not (wrapped or self.holds(parsed)):
            return []
        turns = self.messages(beside.pop("messages") if wrapped else parsed, row)
        if answer and turns[0]["role"] != "assistant":  # An answer may be a dialogue, written as JSON.
            return []
        if wrapped:
            row.tools = tools_of(beside.pop("tools", None))
            row.unread_in_turns += [key for key in beside if is_filled(beside[key]) and not is_bookkeeping(key)]
        return turns

    def _is_turn(self, turn: dict[str, Any]) -> bool:
        speaker = _first(turn, self._speaker_keys)
        has_text = any(key in turn for key in (*self._text_keys, *_CALL_KEYS))
        return has_text and isinstance(speaker, str) and fold(speaker) in self._roles

    def _messages(self, turn: dict[str, Any], row: Row) -> list[Turn]:
        """Return the turn's messages: several where a user's turn carries the results of tools."""
        turn = _folded(turn)
        role = self._role(turn)
        calls = _objects(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
        if not calls and not any(key in turn for key in self._text_keys):
            raise BadRecord(
                f"a turn has no {self._text_keys[0]!r}, only {listed(turn)}. "
                "Name the key of its text with `columns: {value: KEY}` on the source."
            )
        content = _first(turn, self._text_keys)
        if role == "function_call":
            role = "assistant"
            calls = calls + _objects(content, "a function call")
            content = None
        parts = _parts(content, role, content is turn.get("parts"), row)
        if parts.results and not parts.text:
            return list(parts.results)
        message: Turn = {"role": role, "content": parts.text}
        calls = calls + parts.calls
        if calls:
            if role != "assistant":
                raise BadRecord(f"a {role} turn has tool_calls, which only the assistant can make")
            message["tool_calls"] = [_tool_call(call) for call in calls]
        message |= {key: text_of(turn[key]) for key in _KEPT_KEYS if turn.get(key)}
        reasoning = next((text_of(turn[key]) for key in _REASONING_KEYS if turn.get(key)), "")
        if reasoning or parts.reasoning:
            message["reasoning_content"] = "\n".join(dict.fromkeys(filter(None, (reasoning, parts.reasoning))))
        if role == "assistant" and _is_context(turn, row):
            message["weight"] = 0
        if not turn.keys() <= self._known:
            others = [key for key in turn if key not in self._known and not is_bookkeeping(key)]
            row.unread_in_turns += [key for key in others if is_filled(turn[key])]
        return [*parts.results, message]

    def _role(self, turn: dict[str, Any]) -> str:
        speaker = _first(turn, self._speaker_keys)
        if speaker is None:
            raise BadRecord(
                f"a turn has no {self._speaker_keys[0]!r}, only {listed(turn)}. "
                "Name the key of its speaker with `columns: {from: KEY}` on the source."
            )
        speaker = text_of(speaker)
        role = self._roles.get(fold(speaker))
        if role is None:
            raise BadRecord(
                f"the role {speaker[:60]!r} is unknown.{suggestion(speaker, self._roles)} "
                f"Map it to one of {listed(_SPEAKERS)} with `roles` on the source."
            )
        return role


def tools_of(value: Any) -> list[dict[str, Any]]:
    functions = [function for tool in _objects(value, "tools") for function in _declared(tool)]
    return [{"type": "function", "function": _standard(function)} for function in functions]


def _declared(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the functions that a tool declares. Vertex nests several in one, and Bedrock has its own key names."""
    own = squeezed(tool)
    inside = own.get("functiondeclarations") or ("name" not in own and own.get("tools"))
    if inside:
        return [function for inner in _objects(inside, "tools") for function in _declared(inner)]
    spec = own.get("toolspec")
    if isinstance(spec, dict):
        schema = spec.get("inputSchema")
        if isinstance(schema, dict):
            tool = {key: value for key, value in spec.items() if key != "inputSchema"} | {
                "parameters": schema.get("json")
            }
    return [_function(tool, "a tool")]


def _folded(turn: dict[str, Any]) -> dict[str, Any]:
    return {fold(key): value for key, value in turn.items()}


def _first(turn: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    parsed = nested_json(value, what)
    if parsed is None:
        items = []
    else:
        items = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(f"{what} must be a list of objects, but is {json_of(parsed)[:60]}")
    return items


def _parts(content: Any, role: str, listed_as_parts: bool, row: Row) -> Parts:
    if listed_as_parts and isinstance(content, list):
        content = [{"text": part} if isinstance(part, str) else part for part in content]
    elif isinstance(content, dict) and are_text_parts([content]):
        content = [content]
    if not are_parts(content):
        if listed_as_parts and is_filled(content):
            raise BadRecord(f"a {role} turn has parts that are not known: {json_of(content)[:60]}")
        return Parts(text_of(content))
    return read_parts(content)


def _is_context(turn: dict[str, Any], row: Row) -> bool:
    """Return whether the turn is marked as one not to train on."""
    weight = _first(turn, _WEIGHT_KEYS)
    if weight is None:
        return False
    said = fold(text_of(weight))
    if said in ("0", "0.0", "false"):
        return True
    if said not in ("1", "1.0", "true", ""):
        row.notes.append("with a turn whose weight is neither 0 nor 1, which is trained like any other")
    return False


def _function(holder: dict[str, Any], what: str) -> dict[str, Any]:
    """Return the function itself. OpenAI wraps it in `{"type": "function", "function": ...}`, and ShareGPT does not."""
    function = holder.get("function") or {key: value for key, value in holder.items() if key != "type"}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise BadRecord(f"{what} has no name: {json_of(holder)[:60]}")
    return function


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call, "a tool call")
    arguments = nested_json(function.get("arguments", function.get("parameters")), "a tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise BadRecord(f"a tool call's arguments must be an object, but are {json_of(arguments)[:60]}")
    identity = {"id": text_of(call["id"])} if call.get("id") else {}
    called = {"name": text_of(function["name"]), "arguments": _standard(arguments)}
    return identity | {"type": "function", "function": called}


def _standard(value: dict[str, Any]) -> dict[str, Any]:
    """Return the object with real numbers in it, as a chat template must print them without quotes."""
    try:
        standard = json.loads(text_of(value))
        json.dumps(standard, allow_nan=False)
    except ValueError:
        raise BadRecord("a tool or tool call has a number that is too large, or is not finite") from None
    return standard
