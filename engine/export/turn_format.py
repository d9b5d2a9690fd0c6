"""Finds the fixed text between a chat template's messages, by rendering marked conversations."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

from engine.data.conversation import Conversation, Turn
from engine.serving import TurnFormat

Render = Callable[[list[Turn], Sequence[dict[str, Any]]], str | None]
"""Takes messages and tools, and gives the prompt, or None if the template refuses them."""

_QUESTION, _WITH_SYSTEM = ["user"], ["system", "user"]
_EXCHANGE = ["user", "assistant", "user"]
_TRIED = {
    "a system prompt": [_WITH_SYSTEM],
    "several turns": [_EXCHANGE, ["system", *_EXCHANGE, "assistant", "user"]],
}
_AWKWARD = "Say \"a\" & <b>,\n\n  {c} \\ 'é'"


def _marked(roles: Sequence[str], around: str = "", text: str = "") -> list[Turn]:
    return [{"role": role, "content": f"{around}MARK{at}{text}END{around}"} for at, role in enumerate(roles)]


def _gaps(roles: Sequence[str], render: Render) -> list[str] | None:
    """The text before each message, and after the last."""
    messages, gaps = _marked(roles), []
    rest = render(messages, ())
    for message in messages:
        if rest is None or rest.count(message["content"]) != 1:
            return None
        gap, _, rest = rest.partition(message["content"])
        gaps.append(gap)
    return [*gaps, rest or ""]


def _trims(role: str, render: Render) -> bool:
    messages = _marked(_WITH_SYSTEM if role == "system" else _EXCHANGE if role == "assistant" else _QUESTION, " ")
    content = next(message["content"] for message in messages if message["role"] == role)
    return content not in (render(messages, ()) or content)


def _agrees(found: TurnFormat, messages: list[Turn], render: Render, tools: Sequence[dict[str, Any]] = ()) -> bool:
    wanted = render(messages, tools)
    return wanted is None or found.render(messages) == wanted


def find_format(render: Render) -> TurnFormat | None:
    if not (single := _gaps(_QUESTION, render)):
        return None
    before: dict[str, dict[str, str]] = {}
    for roles in (_QUESTION, _WITH_SYSTEM, _EXCHANGE):
        for (previous, role), gap in zip(pairwise(["", *roles]), _gaps(roles, render) or (), strict=False):
            before.setdefault(role, {}).setdefault(previous, gap)
    found = TurnFormat(before=before, last=single[-1], trimmed=[role for role in before if _trims(role, render)])
    return found if _agrees(found, _marked(_QUESTION, text=_AWKWARD), render) else None


def misrendered(found: TurnFormat, render: Render, conversations: Iterable[Conversation]) -> list[str]:
    """The kinds of conversation that the template writes differently."""
    kinds = [
        kind
        for kind, orders in _TRIED.items()
        if not all(_agrees(found, _marked(roles, text=_AWKWARD), render) for roles in orders)
    ]
    if not all(_agrees(found, each.messages[:-1], render, each.tools) for each in conversations):
        kinds.append("some of the held-out conversations")
    return kinds
