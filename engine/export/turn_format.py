"""Finds the fixed text between a chat template's messages, by rendering marked conversations."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

from engine.data.conversation import Conversation, Turn
from engine.serving import Slot, TurnFormat

Render = Callable[[list[Turn], Sequence[dict[str, Any]]], str | None]
"""Takes messages and tools, and gives the prompt, or None if the template refuses them."""

_QUESTION, _WITH_SYSTEM = ["user"], ["system", "user"]
_EXCHANGE = ["user", "assistant", "user"]
_TRIED = {
    "a system prompt": [_WITH_SYSTEM],
    "several turns": [_EXCHANGE, ["system", *_EXCHANGE, "assistant", "user"]],
}
_PADDING = " \t "
_AWKWARD = "Say \"a\" & <b>,\n\n  {c} \\ 'é'"


def _marked(roles: Sequence[str], around: str = "", text: str = "") -> list[Turn]:
    return [{"role": role, "content": f"{around}MARK{at}{text}END{around}"} for at, role in enumerate(roles)]


def _slots(roles: Sequence[str], render: Render) -> tuple[list[Slot], str]:
    """Each message's, and the text after the last. There are none unless each is shown once, in order."""
    messages, slots = _marked(roles), []
    rest, padded = render(messages, ()) or "", render(_marked(roles, _PADDING), ()) or ""
    for mark in (message["content"] for message in messages):
        if rest.count(mark) != 1:
            return [], ""
        gap, _, rest = rest.partition(mark)
        slots.append(
            Slot(before=gap, trims_start=_PADDING + mark not in padded, trims_end=mark + _PADDING not in padded)
        )
    return slots, rest


def _agrees(found: TurnFormat, messages: list[Turn], render: Render, tools: Sequence[dict[str, Any]] = ()) -> bool:
    wanted = render(messages, tools)
    return wanted is None or found.render(messages) == wanted


def find_format(render: Render) -> TurnFormat | None:
    slots: dict[str, dict[str, Slot]] = {}
    for roles in (_QUESTION, _WITH_SYSTEM, _EXCHANGE):
        for (previous, role), slot in zip(pairwise(["", *roles]), _slots(roles, render)[0], strict=False):
            slots.setdefault(role, {}).setdefault(previous, slot)
    found = TurnFormat(slots=slots, last=_slots(_QUESTION, render)[1])
    return found if _agrees(found, _marked(_QUESTION, text=_AWKWARD), render) else None


def misrendered(found: TurnFormat, render: Render, conversations: Iterable[Conversation]) -> list[str]:
    """The kinds of conversation that the template writes differently."""
    kinds = [
        kind
        for kind, orders in _TRIED.items()
        if not all(_agrees(found, _marked(roles, _PADDING, _AWKWARD), render) for roles in orders)
    ]
    if not all(_agrees(found, each.messages[:-1], render, each.tools) for each in conversations):
        kinds.append("some of the held-out conversations")
    return kinds
