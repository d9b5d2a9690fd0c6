"""ShareGPT turns and OpenAI messages, with their tool calls, in the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from engine.data.conversation import Turn
from engine.data.readers.json_files import nested_json
from engine.data.readers.records import BadRecord, Tally, fold, json_of, listed, suggestion, text_of
from engine.errors import InputError

_SPEAKERS = {
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "bot", "ai"),
    "system": ("developer",),
    "tool": ("observation", "function", "ipython"),
    "function_call": ("tool_call",),
}
_ROLES = {speaker: role for role, others in _SPEAKERS.items() for speaker in (role, *others)}
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content")
_TEXT_PARTS = ("text", "input_text", "output_text")


class TurnReader:
    """Reads lists of turns under one source's `columns` and `roles`."""

    def __init__(self, renames: Mapping[str, str], roles: Mapping[str, str], tally: Tally) -> None:
        for speaker, role in roles.items():
            if role not in _SPEAKERS:
                raise InputError(
                    f"roles: {speaker!r} is mapped to {role!r}, but the roles are {listed(_SPEAKERS)}."
                    + suggestion(role, _SPEAKERS)
                )
        self._tally = tally
        self._roles = _ROLES | {fold(speaker): role for speaker, role in roles.items()}
        self._speaker_keys = [fold(renames["from"])] if renames.get("from") else ["role", "from"]
        self._text_keys = [fold(renames["value"])] if renames.get("value") else ["content", "value"]

    def messages(self, value: Any) -> list[Turn]:
        return [self._message(turn) for turn in _objects(value, "the conversation")]

    def _message(self, turn: dict[str, Any]) -> Turn:
        turn = {fold(key): value for key, value in turn.items()}
        role = self._role(turn)
        if role == "assistant" and text_of(turn.get("weight")) in ("0", "0.0"):
            self._tally.remark("`weight: 0` has no effect: every assistant turn is trained")
        calls = _objects(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
        if not calls and not any(key in turn for key in self._text_keys):
            raise BadRecord(
                f"a turn has no {self._text_keys[0]!r}, only {listed(turn)}. "
                "Name the key of its text with `columns: {value: KEY}` on the source."
            )
        content = _first(turn, self._text_keys)
        if role == "function_call":
            role, calls, content = "assistant", calls + _objects(content, "a function call"), None
        message: Turn = {"role": role, "content": _content(content)}
        if calls:
            if role != "assistant":
                raise BadRecord(f"a {role} turn has tool_calls, which only the assistant can make")
            message["tool_calls"] = [_tool_call(call) for call in calls]
        return message | {key: text_of(turn[key]) for key in _KEPT_KEYS if turn.get(key)}

    def _role(self, turn: dict[str, Any]) -> str:
        if (speaker := _first(turn, self._speaker_keys)) is None:
            raise BadRecord(
                f"a turn has no {self._speaker_keys[0]!r}, only {listed(turn)}. "
                "Name the key of its speaker with `columns: {from: KEY}` on the source."
            )
        speaker = text_of(speaker)
        if (role := self._roles.get(fold(speaker))) is None:
            raise BadRecord(
                f"the role {speaker[:60]!r} is unknown.{suggestion(speaker, self._roles)} "
                f"Map it to one of {listed(_SPEAKERS)} with `roles` on the source."
            )
        return role


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def tools_of(value: Any) -> list[dict[str, Any]]:
    return [{"type": "function", "function": _standard(_function(tool, "a tool"))} for tool in _objects(value, "tools")]


def _first(turn: dict[str, Any], keys: list[str]) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    parsed = nested_json(value, what)
    items = [] if parsed is None else parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(f"{what} must be a list of objects, but is {json_of(parsed)[:60]}")
    return items


def _content(value: Any) -> str:
    if not (isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)):
        return text_of(value)
    for part in value:
        if part["type"] not in _TEXT_PARTS:
            raise BadRecord(f"a turn has a part of type {part['type']!r}, and only text can be trained on")
    return "".join(text_of(part.get("text")) for part in value)


def _function(holder: dict[str, Any], what: str) -> dict[str, Any]:
    """OpenAI wraps a function in `{"type": "function", "function": ...}`, and ShareGPT does not."""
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
    """The object with real numbers in it, as a chat template must print them without quotes."""
    try:
        standard = json.loads(text_of(value))
        json.dumps(standard, allow_nan=False)
    except ValueError:
        raise BadRecord("a tool or tool call has a number that is too large, or is not finite") from None
    return standard
