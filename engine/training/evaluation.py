"""Scoring held-out examples, and generating answers."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.config import TrialConfig
from engine.data import batches
from engine.data.chat import Chat, UnrenderableError, answer_text
from engine.data.conversation import Conversation, read_conversations
from engine.data.cutting import ANSWER, GOOD, Example, cut, floor
from engine.data.tokens import Examples
from engine.model.base import Base
from engine.planning.sizes import scoring_examples
from engine.protocol import Answer, Plan, Rows
from engine.training.passes import arranged, log_probabilities

Prompt = tuple[int, ...]


def score_each(
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], beat: Callable[[], None]
) -> tuple[np.ndarray, np.ndarray]:
    """The summed log-probability of each example's `GOOD` and `BAD` answer, and their numbers of tokens."""
    with arranged(base, plan):
        found = log_probabilities(model, base, plan, examples, scoring_examples(plan, base.device.backend), beat)
    return np.array(found.tolist()), batches.labelled_tokens(examples[at] for at in range(len(examples))).astype(int)


def score(
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], beat: Callable[[], None]
) -> tuple[float, int]:
    """The summed cross-entropy of the good answers' tokens, and their number."""
    found, tokens = score_each(model, base, plan, examples, beat)
    return -float(found[:, GOOD].sum()), int(tokens[:, GOOD].sum())


def rows_of(examples: Examples, found: np.ndarray, tokens: np.ndarray, reference: np.ndarray | None = None) -> Rows:
    """From what `score_each` gave."""
    rewards = [] if reference is None else np.where(tokens > 0, found - reference, np.array(None)).tolist()
    nats, counts = (-found[:, GOOD]).tolist(), tokens[:, GOOD].tolist()
    return Rows(conversations=examples.conversations.tolist(), nats=nats, tokens=counts, rewards=rewards)


def generate(model: Any, base: Base, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[str]:
    """Greedy answers, in one pass."""
    return [answer for answer, _ in _decode(model, base, prompts, max_new_tokens)]


def positions_left(model: Any, base: Base, prompt_length: int) -> float:
    prefix = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
    return (base.outline.facts.positions or math.inf) - prefix - prompt_length


@torch.no_grad()
def _decode(model: Any, base: Base, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[tuple[str, bool]]:
    chat = base.outline.chat
    configured = base.model.generation_config.eos_token_id
    stops = {chat.tokenizer.eos_token_id, chat.tokenizer.convert_tokens_to_ids(chat.end_of_turn)}
    stops = (stops | set(configured if isinstance(configured, list) else [configured])) - {None}
    filler, width = min(stops, default=0), max(map(len, prompts))
    max_new_tokens = int(max(1, min(max_new_tokens, positions_left(model, base, width))))
    device = base.model.device
    base.forget_lengths()
    output = model.generate(
        input_ids=torch.tensor([[filler] * (width - len(ids)) + list(ids) for ids in prompts], device=device),
        attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=sorted(stops) or None,
        pad_token_id=filler,
    )
    answers = []
    for ids in output[:, width:].tolist():
        end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
        answers.append((chat.tokenizer.decode(ids[:end], skip_special_tokens=True), end < len(ids)))
    return answers


def answer_all(
    model: Any, base: Base, prompts: Iterable[Prompt], size: int, max_new_tokens: int, beat: Callable[[int], None]
) -> dict[Prompt, tuple[str, bool]]:
    """Each prompt's answer, and whether the model ended it. `beat` gets the number of distinct prompts answered."""
    if base.scores_singly or hasattr(model, "prompt_encoder"):  # padding would come between a prefix and its prompt
        size = 1
    by_length = sorted(set(prompts), key=lambda ids: (len(ids), ids))
    # A prompt that leaves less room than that goes alone, since it would shorten its neighbours' answers too.
    roomy = sum(positions_left(model, base, len(ids)) >= max_new_tokens for ids in by_length)
    answers: dict[Prompt, tuple[str, bool]] = {}
    for batch in batches.split(by_length[:roomy], size) + batches.split(by_length[roomy:], 1):
        answers.update(zip(batch, _decode(model, base, batch, max_new_tokens), strict=True))
        beat(len(answers))
    return answers


def scored_prompt(chat: Chat, conversation: Conversation, cutoff: int) -> Prompt | None:
    """What comes before the last answer, cut as it is for the loss. None if the loss leaves that answer out too."""
    if len(conversation.messages) < 2:
        return None
    try:
        ((ids, kinds),) = chat.tokenize(chat.render(conversation, last_turn_only=True))
    except UnrenderableError:  # counted when the data was tokenized
        return None
    if not (kinds >= ANSWER).any() or floor(kinds) > cutoff:
        return None
    example = cut(Example(ids, kinds), cutoff)
    return tuple(example.ids[: np.argmax(example.kinds >= ANSWER)].tolist())


def answer_held_out(
    model: Any, base: Base, plan: Plan, config: TrialConfig, held_out: Path, beat: Callable[[], None]
) -> list[Answer]:
    """Answers to the last turns of the first held-out conversations."""
    chat, cutoff = base.outline.chat, config.data.eval_cutoff_len or config.data.cutoff_len
    chats = islice((c for c in read_conversations(held_out) if len(c.messages) > 1), config.generation.examples)
    questions = [(prompt, c.messages) for c in chats if (prompt := scored_prompt(chat, c, cutoff))]
    prompts, size = (prompt for prompt, _ in questions), 2 * plan.micro_batch_size - 1
    answers = answer_all(model, base, prompts, size, config.generation.max_new_tokens, lambda _: beat())
    return [
        Answer(prompt=messages[-2]["content"], reference=answer_text(messages[-1]), answer=answers[prompt][0])
        for prompt, messages in questions
    ]
