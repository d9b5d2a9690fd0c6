"""Questions with which a serving program is checked against the adapter."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from engine.data.chat import Chat
from engine.data.conversation import Conversation, Turn
from engine.data.cutting import ANSWER, CONTEXT, Example
from engine.data.templates.formalities import answer_text
from engine.data.templates.template import UnrenderableError
from engine.evaluation.generation import generate_all
from engine.model.base import Base
from engine.protocol import Plan
from engine.runtime.cache import WorkerCache
from engine.serving import Probe

_SCORED_TOKENS = 64
_STOCK = Plan(micro_batch_size=2)


def plain_messages(conversation: Conversation) -> list[Turn] | None:
    """Return the turns before the last answer, or None if they hold more than roles and texts."""
    question = conversation.messages[:-1]
    if conversation.tools or any(m["role"] == "tool" or m.keys() - {"role", "content", "weight"} for m in question):
        return None
    return [{"role": m["role"], "content": m["content"]} for m in question] or None


def _probe(chat: Chat, example: Example, conversation: Conversation | None = None) -> Probe:
    trained = np.flatnonzero(example.kinds >= ANSWER)
    # Plain text has no question, so its start stands for one.
    start = int(trained[0]) if trained[0] > 1 else min(len(example) // 2, _SCORED_TOKENS)
    continuation = example.ids[start : start + _SCORED_TOKENS].tolist()
    messages = plain_messages(conversation) if conversation else None
    return Probe(
        messages=messages,
        prompt=chat.prompt_ids(messages) if messages else example.ids[:start].tolist(),
        reference=answer_text(conversation.messages[-1]) if conversation and not conversation.plain else "",
        continuation=continuation,
        scored=["\ufffd" not in chat.tokenizer.decode([token]) for token in continuation],
    )


def held_out_probes(chat: Chat, conversations: Iterable[Conversation], cutoff: int) -> Iterator[Probe]:
    """Yield a probe for each question that scoring did not cut, since a server would not cut it in the same way."""
    for conversation in conversations:
        try:
            ((ids, kinds),) = chat.tokenize(chat.render(conversation, last_turn_only=True))
        except UnrenderableError:
            continue
        if len(ids) > 1 and (kinds[:cutoff] >= ANSWER).any():
            yield _probe(chat, Example(ids, kinds), conversation)


def saved_probes(chat: Chat, examples: Sequence[Example]) -> list[Probe]:
    return [_probe(chat, example) for example in examples]


def answered(probes: Sequence[Probe], model: Any, base: Base, max_new_tokens: int, worker: WorkerCache) -> list[Probe]:
    prompts = [tuple(probe.prompt) for probe in probes]
    answers = generate_all(model, base, _STOCK, prompts, max_new_tokens, lambda _: worker.channel.heartbeat())
    return [probe.model_copy(update={"answer": answers[tuple(probe.prompt)][0]}) for probe in probes]


def scored_examples(probes: Sequence[Probe]) -> list[Example]:
    return [
        Example(np.array(p.prompt + p.continuation), np.where([False] * len(p.prompt) + p.scored, ANSWER, CONTEXT))
        for p in probes
        if any(p.scored)
    ]
