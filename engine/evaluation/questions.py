"""The turns that generated metrics score: every trained answer, given the true history before it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.chat import Chat
from engine.data.conversation import Conversation, Turn, read_conversations
from engine.data.cutting import ANSWER, Example, cut, floor
from engine.data.templates.template import UnrenderableError
from engine.evaluation.decoding import Prompt
from engine.evaluation.generation import generate_tokens
from engine.model.base import Base
from engine.protocol import Answer, Plan

# Every generated token attends to the examples, so this bounds the time and memory that they take.
_MOST_TOKENS_OF_SHOTS = 4096
_UNCUT = 2**30


@dataclass(frozen=True)
class Question:
    number: int
    """Which of the file's conversations it comes from."""
    history: Conversation
    """Its last message is the reference."""
    prompt: Prompt


def scored_prompt(chat: Chat, history: Conversation, cutoff: int) -> Prompt | None:
    """Return what comes before the last answer, cut as it is for the loss, or None if the loss leaves it out too."""
    try:
        ((ids, kinds),) = chat.tokenize([chat.render_question(history)])
    except UnrenderableError:  # counted when the data was tokenized
        return None
    if not (kinds >= ANSWER).any() or floor(kinds) > cutoff:
        return None
    example = cut(Example(ids, kinds), cutoff)
    return tuple(example.ids[: np.argmax(example.kinds >= ANSWER)].tolist())


def questions_of(chat: Chat, conversations: Iterable[tuple[int, Conversation]], cutoff: int) -> Iterator[Question]:
    for number, conversation in conversations:
        for history in conversation.questions:
            prompt = scored_prompt(chat, history, cutoff)
            if prompt:
                yield Question(number, history, prompt)


def first_questions(chat: Chat, path: Path, conversations: int | None, cutoff: int) -> list[Question]:
    """Return the questions of the first so many conversations that have a prompt, or of all."""
    chats = ((number, one) for number, one in enumerate(read_conversations(path)) if one.questions)
    return list(questions_of(chat, islice(chats, conversations), cutoff))


def _after(shots: Sequence[Sequence[Turn]], history: Conversation) -> Conversation:
    start = 0 if history.system_prompt is None else 1
    earlier = [turn for shot in shots for turn in shot]
    return replace(history, messages=[*history.messages[:start], *earlier, *history.messages[start:]])


def with_shots(
    chat: Chat, questions: Sequence[Question], shots: Sequence[Sequence[Turn]], *, cutoff: int, room: float
) -> tuple[int, list[Question]]:
    """Return how many of the first `shots` fit before every question, and the questions with those as earlier turns.

    All get the same ones, so that generation runs them once. No prompt grows beyond `room` tokens.
    """
    if not questions:
        return 0, []
    longest = max(questions, key=lambda question: len(question.prompt))
    alone = len(scored_prompt(chat, longest.history, _UNCUT) or ())
    for count in range(len(shots), 0, -1):
        added = len(scored_prompt(chat, _after(shots[:count], longest.history), _UNCUT) or ()) - alone
        if not 0 < added <= min(_MOST_TOKENS_OF_SHOTS, room - len(longest.prompt)):
            continue
        prompts = [scored_prompt(chat, _after(shots[:count], one.history), cutoff + added) for one in questions]
        prompted = [replace(one, prompt=prompt) for one, prompt in zip(questions, prompts, strict=True) if prompt]
        if len(prompted) == len(questions):
            return count, prompted
    return 0, []


def answer_questions(
    model: Any, base: Base, plan: Plan, questions: Sequence[Question], limit: int, heartbeat: Callable[[int], None]
) -> list[Answer]:
    chat = base.model_info.chat
    generated = generate_tokens(model, base, plan, (question.prompt for question in questions), limit, heartbeat)
    answers = []
    for question in questions:
        *_, asked, reference = question.history.messages
        reference = chat.markers.bare(reference, remarks=set())
        ids, ended = generated[question.prompt]
        answers.append(
            Answer(
                prompt=asked["content"],
                reference=chat.replies.reference(reference),
                answer=chat.replies.read(chat.tokenizer.decode(ids), reference, question.history.uses_tools),
                ended=ended,
                conversation=question.number,
            )
        )
    return answers
