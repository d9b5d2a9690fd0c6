"""A turn's content when it is a list of parts, as OpenAI, Anthropic, Bedrock and Vertex write it."""

from dataclasses import dataclass, field
from typing import Any

from engine.data.readers.records import BadRecord, fold, json_of, text_of

_TEXT_KEYS = ("text", "value", "content")
_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "thought"), "reasoning"),
    "tool_use": "call",
    "tool_result": "result",
}
_MEDIA = ("image", "video", "audio", "document", "inlinedata", "filedata")
# Bedrock and Vertex give a part no type, but one key that says what it is.
_KEYS = {"text": "text", "reasoningcontent": "reasoning", "tooluse": "call", "functioncall": "call"}
_KEYS |= {"toolresult": "result", "functionresponse": "result", **dict.fromkeys(_MEDIA, "media")}
_FLAGS = {"thought", "thoughtsignature"}


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has `name`, `arguments` and perhaps `id`."""
    results: list[dict[str, str]] = field(default_factory=list)
    """Turns of the role `tool`."""


def squeezed(holder: dict[str, Any]) -> dict[str, Any]:
    """Normalise the keys, so that snake_case and camelCase agree, and drop the nulls that Parquet adds."""
    return {fold(key).replace("_", ""): value for key, value in holder.items() if value is not None}


def are_parts(value: Any) -> bool:
    """Return whether it is a list of content parts. `[{"text": "Oslo", "kind": "city"}]` is a JSON answer instead."""
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return False
    keys = [squeezed(part).keys() - _FLAGS for part in value]
    return all("type" in own or (len(own) == 1 and own <= _KEYS.keys()) for own in keys)


def are_text_parts(value: Any) -> bool:
    """Return whether all parts say that they are text. Outside a turn, no others can be told from a JSON answer."""
    return bool(value) and are_parts(value) and all(_is_typed_text(squeezed(part)) for part in value)


def _is_typed_text(part: dict[str, Any]) -> bool:
    return _TYPES.get(text_of(part.get("type"))) == "text" and any(part.keys() == {"type", key} for key in _TEXT_KEYS)


def read_parts(value: list[dict[str, Any]]) -> Parts:
    parts = Parts()
    for part in map(squeezed, value):
        name = text_of(part["type"]) if "type" in part else next(iter(part.keys() - _FLAGS))
        kind = (_TYPES if "type" in part else _KEYS).get(name)
        if "type" in part or not isinstance(part[name], dict):
            body = part
        else:
            body = squeezed(part[name])
        if kind == "reasoning" or (kind == "text" and part.get("thought") is True):
            inner = body.get("reasoningtext")
            parts.reasoning += _text(squeezed(inner) if isinstance(inner, dict) else body, name, *_TEXT_KEYS)
        elif kind == "text":
            parts.text += _text(part, *_TEXT_KEYS)
        elif kind == "call":
            arguments = body.get("input", body.get("args"))
            parts.calls.append({"id": _id(body), "name": body.get("name"), "arguments": arguments})
        elif kind == "result":
            result = {"role": "tool", "content": _result(body), "name": body.get("name"), "tool_call_id": _id(body)}
            parts.results.append({key: text_of(text) for key, text in result.items() if text or key == "content"})
        else:
            raise BadRecord(f"a turn has a part of type {name[:60]!r}, and only text can be trained on")
    return parts


def _text(part: dict[str, Any], *keys: str) -> str:
    key = next((key for key in keys if key in part), None)
    if key is None and part.keys() - {"type"}:
        raise BadRecord(f"a part of a turn has no 'text': {json_of(part)[:60]}")
    return text_of(part[key]) if key else ""


def _id(body: dict[str, Any]) -> Any:
    return body.get("tooluseid", body.get("id"))


def _result(body: dict[str, Any]) -> str:
    content = body.get("content", body.get("response"))
    if not isinstance(content, list):
        return text_of(content)
    # Bedrock wraps an object as {"json": ...}.
    items = [{"text": item["json"]} if isinstance(item, dict) and item.get("json") else item for item in content]
    return read_parts(items).text if are_parts(items) else text_of(content)
