"""Describing the trained prompt format to the programs that will serve it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from engine.data.chat import Chat
from engine.data.conversation import Conversation, Turn
from engine.data.templates.template import UnrenderableError
from engine.serving import Serving, Slot, TurnFormat

Render = Callable[[list[Turn], Sequence[dict[str, Any]]], str | None]
"""Takes messages and tools, and gives the prompt, or None if the template refuses them."""

_QUESTION = ["user"]
_WITH_SYSTEM = ["system", "user"]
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
    """Return each message's slot, and the text after the last. There are none unless each is shown once, in order."""
    messages = _marked(roles)
    slots = []
    rest = render(messages, ()) or ""
    padded = render(_marked(roles, _PADDING), ()) or ""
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
    if _agrees(found, _marked(_QUESTION, text=_AWKWARD), render):
        return found
    return None


def misrendered(found: TurnFormat, render: Render, conversations: Iterable[Conversation]) -> list[str]:
    """Return the kinds of conversation that the template writes differently."""
    kinds = [
        kind
        for kind, orders in _TRIED.items()
        if not all(_agrees(found, _marked(roles, _PADDING, _AWKWARD), render) for roles in orders)
    ]
    if not all(_agrees(found, each.messages[:-1], render, each.tools) for each in conversations):
        kinds.append("some of the held-out conversations")
    return kinds


def _takes_system(chat: Chat) -> bool:
    """Return whether the template was given a system turn, and not one user's turn with both texts."""
    apart = [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]
    return chat.prompt_text(apart) != chat.prompt_text([{"role": "user", "content": "A\n\nB"}])


def prompt_or_none(chat: Chat, messages: list[Turn], tools: Sequence[dict[str, Any]] = ()) -> str | None:
    try:
        return chat.prompt_text(messages, tools)
    except UnrenderableError:
        return None


def describe(chat: Chat, stops: Sequence[int], held_out: Sequence[Conversation], plain: bool) -> Serving:
    render = partial(prompt_or_none, chat)
    chats = [conversation for conversation in held_out if len(conversation.messages) > 1]
    found = None if plain else find_format(render)
    start = chat.prompt_ids([{"role": "user", "content": "a"}], plain)[0]
    return Serving(
        format=found,
        misrendered=misrendered(found, render, chats) if found else [],
        takes_system=_takes_system(chat),
        bos=chat.tokenizer.bos_token if [start] == chat.document_start else "",
        stops={token: chat.tokenizer.decode([token]) for token in stops if token < len(chat.tokenizer)},
    )
