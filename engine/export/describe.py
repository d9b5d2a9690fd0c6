"""Describes the trained prompt format to the programs that will serve it."""

from collections.abc import Sequence
from typing import Any

from engine.data.chat import Chat, UnrenderableError
from engine.data.conversation import Conversation, Turn
from engine.export.probes import plain_messages
from engine.export.turn_format import find_format, misrendered
from engine.serving import Serving

_SAMPLE_CHARACTERS = 2000


def _takes_system(chat: Chat) -> bool:
    """Whether the template was given a system turn, and not one user's turn with both texts."""
    apart = [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]
    return chat.prompt_text(apart) != chat.prompt_text([{"role": "user", "content": "A\n\nB"}])


def describe(chat: Chat, stops: Sequence[int], held_out: Sequence[Conversation], plain: bool) -> Serving:
    def render(messages: list[Turn], tools: Sequence[dict[str, Any]]) -> str | None:
        try:
            return chat.prompt_text(messages, tools)
        except UnrenderableError:
            return None

    chats = [conversation for conversation in held_out if len(conversation.messages) > 1]
    found = None if plain else find_format(render)
    firsts = (conversation.messages[0] for conversation in chats)
    start = chat.prompt_ids([{"role": "user", "content": "a"}], plain)[0]
    questions = filter(None, map(plain_messages, chats))
    return Serving(
        format=found,
        misrendered=misrendered(found, render, chats) if found else [],
        system_prompts=list(dict.fromkeys(m["content"] if m["role"] == "system" else None for m in firsts))[:2],
        takes_system=_takes_system(chat),
        bos=chat.tokenizer.bos_token if [start] == chat.document_start else "",
        stops={token: chat.tokenizer.decode([token]) for token in stops if token < len(chat.tokenizer)},
        sample=next((q for q in questions if sum(len(m["content"]) for m in q) <= _SAMPLE_CHARACTERS), None),
    )
