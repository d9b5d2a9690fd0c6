"""Describes the trained prompt format to the programs that will serve it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from engine.data.chat import Chat, UnrenderableError
from engine.data.conversation import Conversation, Turn
from engine.export.turn_format import find_format, misrendered
from engine.serving import Serving


def _takes_system(chat: Chat) -> bool:
    """Whether the template was given a system turn, and not one user's turn with both texts."""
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
