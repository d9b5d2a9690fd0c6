"""Scoring held-out examples, and generating answers."""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.config import TrialConfig
from engine.data import batches
from engine.data.chat import UnrenderableError, answer_text
from engine.data.conversation import read_conversations
from engine.data.cutting import ANSWER, Example, cut, floor
from engine.data.tokens import Examples
from engine.model.base import Base
from engine.planning.sizes import scoring_examples
from engine.protocol import Answer, Plan
from engine.training.passes import arranged, labelled_states, tensors


@torch.no_grad()
def score(
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], beat: Callable[[], None]
) -> tuple[float, int]:
    """The summed cross-entropy of the labelled tokens, and their number."""
    losses, labelled = [], 0
    size = 1 if base.scores_singly else scoring_examples(plan, base.device.backend)
    with arranged(base, plan):
        for indices in batches.split(range(len(examples)), size):
            base.forget_lengths()
            batch = (batches.pack if plan.packed else batches.pad)([examples[index] for index in indices])
            inputs = tensors(batch, base)
            losses.append(base.head.loss(labelled_states(model, base, inputs), inputs["targets"]))
            labelled += len(batch.targets)
            beat()
    return sum(torch.stack(losses).tolist()), labelled


@torch.no_grad()
def generate(model: Any, base: Base, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[str]:
    """Greedy answers, in one pass."""
    chat = base.outline.chat
    configured = base.model.generation_config.eos_token_id
    stops = {chat.tokenizer.eos_token_id, chat.tokenizer.convert_tokens_to_ids(chat.end_of_turn)}
    stops = (stops | set(configured if isinstance(configured, list) else [configured])) - {None}
    filler, width = min(stops, default=0), max(map(len, prompts))
    if positions := base.outline.facts.positions:
        prefix = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
        max_new_tokens = max(1, min(max_new_tokens, positions - prefix - width))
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
        answers.append(chat.tokenizer.decode(ids[:end], skip_special_tokens=True))
    return answers


def answer_held_out(
    model: Any, base: Base, plan: Plan, config: TrialConfig, held_out: Path, beat: Callable[[], None]
) -> list[Answer]:
    """Answers to the last turns of the first held-out conversations."""
    chat, cutoff = base.outline.chat, config.data.eval_cutoff_len or config.data.cutoff_len
    questions = []
    chats = (found for found in read_conversations(held_out) if len(found.messages) > 1)
    for conversation in islice(chats, config.generation.examples):
        try:
            ((ids, kinds),) = chat.tokenize(chat.render(conversation, last_turn_only=True))
        except UnrenderableError:  # counted when the data was tokenized
            continue
        if (kinds >= ANSWER).any() and floor(kinds) <= cutoff:
            example = cut(Example(ids, kinds), cutoff)
            questions.append((tuple(example.ids[: np.argmax(example.kinds >= ANSWER)].tolist()), conversation.messages))
    answers: dict[tuple[int, ...], str] = {}
    # Padding on the left would come between a prefix and its prompt.
    size = 1 if base.scores_singly or hasattr(model, "prompt_encoder") else 2 * plan.micro_batch_size - 1
    for prompts in batches.split(sorted({prompt for prompt, _ in questions}, key=lambda ids: (len(ids), ids)), size):
        answers.update(zip(prompts, generate(model, base, prompts, config.generation.max_new_tokens), strict=True))
        beat()
    return [
        Answer(prompt=messages[-2]["content"], reference=answer_text(messages[-1]), answer=answers[prompt])
        for prompt, messages in questions
    ]
