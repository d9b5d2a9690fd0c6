"""Reading the body of a judge's reply: an error, or the grade that it ends on."""

import json
import re
from contextlib import suppress
from typing import Any

_REASON = re.compile(r'"reason"\s*:\s*("(?:[^"\\]|\\.)*")', re.DOTALL)
_THOUGHT = r"(?:\w+:)?(?:think(?:ing)?|thought|reasoning|analysis|scratchpad)"
_REASONING_STARTS = re.compile(
    rf"<{_THOUGHT}>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>|<\|channel\|?>(?:analysis|thought)",
    re.IGNORECASE,
)
_REASONING_ENDS = re.compile(
    rf"</{_THOUGHT}>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>|<\|channel\|>final|<channel\|>",
    re.IGNORECASE,
)


def _first_choice(body: Any) -> dict[str, Any]:
    with suppress(LookupError, TypeError, ValueError):
        return dict(body["choices"][0])
    return {}


def _error_in(body: Any) -> Any:
    if not isinstance(body, dict):
        return None
    if body.get("object") == "error":
        return body
    return body.get("error") or _first_choice(body).get("error")


def error_status(body: Any) -> int | None:
    """Return the HTTP status of the error that the body reports, if it reports one."""
    error = _error_in(body)
    if not error:
        return None
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 500


def error_message(body: Any) -> str:
    error = _error_in(body)
    if isinstance(error, dict) and error.get("message"):
        return str(error["message"])
    return str(error)


def _content(choice: dict[str, Any]) -> str:
    """Return the message's text. Where it comes in parts, reasoning is a part of another type."""
    with suppress(LookupError, TypeError):
        content = choice["message"]["content"]
        if isinstance(content, str):
            return content
        return "".join(part["text"] for part in content if part["type"] == "text")
    return ""


def _past_reasoning(text: str) -> str:
    """Return what follows the reasoning, which is nothing if that never ends."""
    # A reason may well quote the answer's own tags.
    masked = _REASON.sub(lambda found: " " * len(found[0]), text)
    start = max((found.end() for found in _REASONING_ENDS.finditer(masked)), default=0)
    return "" if _REASONING_STARTS.search(masked, start) else text[start:]


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        json.loads(text)
        return True
    return False


def final_grade(body: Any, key: str) -> tuple[int, str] | None:
    """Return the last grade under this key and its reason, unless that may be only a draft."""
    choice = _first_choice(body)
    text = _past_reasoning(_content(choice))
    if choice.get("finish_reason") == "length" and not _is_json(text):
        return None
    grades = re.findall(rf'"{key}"\s*:\s*"?(\d+(?:\.\d+)?)', text)
    if not grades or float(grades[-1]) not in (1, 2, 3, 4, 5):
        return None
    reason = text
    with suppress(IndexError, ValueError):
        reason = json.loads(_REASON.findall(text)[-1], strict=False)
    return int(float(grades[-1])), reason.encode(errors="replace").decode()
