"""Cutting held-out data as text, so that models with different tokenizers are scored on the same bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.data.chat import Chat
from engine.data.conversation import Conversation
from engine.data.templates.template import UnrenderableError


def _tokens(conversation: Conversation, chats: Sequence[Chat]) -> int:
    return max(
        len(ids) + (len(chat.document_start) if conversation.plain else 0)
        for chat in chats
        for side in conversation.sides
        for ids, _ in chat.tokenize(chat.render(side))
    )


def fit_text(conversation: Conversation, chats: Sequence[Chat], cutoff: int) -> Iterator[Conversation]:
    """Yield the conversation shortened to fit every tokenizer; plain text in pieces; nothing if it cannot fit."""
    try:
        length = _tokens(conversation, chats)
    except UnrenderableError:
        return
    answers = conversation.answers
    count = len(conversation.messages)
    messages = [*conversation.messages, *filter(None, [conversation.rejected])]
    longest = max(range(len(messages)), key=lambda index: len(messages[index]["content"]))
    content = messages[longest]["content"]
    if length + (conversation.plain == "passage") <= cutoff:
        # A passage would run on into the next one, and be split again at a different byte by each tokenizer.
        yield replace(conversation, plain="document") if conversation.plain else conversation
    elif len(answers) > 1:
        yield from fit_text(replace(conversation, messages=messages[: answers[-2] + 1]), chats, cutoff)
    elif len(content) > 1:
        if conversation.plain:
            keep = len(content) // 2
        else:
            keep = int(len(content) * max(0.5, min(0.9, cutoff / length)))
        for piece in [content[:keep], content[keep:]] if conversation.plain else [content[:keep]]:
            shorter = [*messages[:longest], messages[longest] | {"content": piece}, *messages[longest + 1 :]]
            rejected = shorter[count] if conversation.rejected else None
            yield from fit_text(replace(conversation, messages=shorter[:count], rejected=rejected), chats, cutoff)
