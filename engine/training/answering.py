"""Greedy answers to prompts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.config import TrialConfig
from engine.data.chat import Chat, UnrenderableError, answer_text
from engine.data.conversation import Conversation, read_conversations
from engine.data.cutting import ANSWER, Example, cut, floor
from engine.data.fitting import Room, alike_in_length
from engine.model.base import Base
from engine.planning.sizes import answering_room, scoring_room
from engine.protocol import Answer, Plan
from engine.training.decoding import Decoder, Prompt, can_answer, common_length
from engine.training.passes import arranged

Beat = Callable[[], None]
# Some prompts, and the tokens that follow each.
Answered = tuple[Sequence[Prompt], list[list[int]]]


def _stops(base: Base) -> set[int]:
    tokenizer, configured = base.outline.chat.tokenizer, base.model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(base.outline.chat.end_of_turn)}
    return (stops | set(configured if isinstance(configured, list) else [configured])) - {None}


def _limit(model: Any, base: Base, most: int, prompt: Prompt) -> int:
    return int(max(1, min(most, base.positions(model) - len(prompt))))


def _plainly(model: Any, base: Base, plan: Plan, prompts: Sequence[Prompt], most: int) -> Iterator[Answered]:
    """Through `transformers`' own `generate`."""
    alone = base.scores_singly or hasattr(model, "prompt_encoder")  # padding would come between a prefix and its prompt
    # A prompt that leaves less room than that goes alone, since it would shorten its neighbours' answers too.
    roomy = [prompt for prompt in prompts if not alone and _limit(model, base, most, prompt) == most]
    passes = alike_in_length(list(map(len, roomy)), scoring_room(plan, base.device.backend))
    stops, device = _stops(base), base.model.device
    for batch in [[roomy[at] for at in own] for own in passes] + [[one] for one in sorted({*prompts} - {*roomy})]:
        filler, width = min(stops, default=0), len(batch[0])
        base.forget_lengths()
        output = model.generate(
            input_ids=torch.tensor([[filler] * (width - len(ids)) + list(ids) for ids in batch], device=device),
            attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch], device=device),
            max_new_tokens=_limit(model, base, most, batch[0]),
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=sorted(stops) or None,
            pad_token_id=filler,
        )
        yield batch, output[:, width:].tolist()


def _leanly(model: Any, base: Base, plan: Plan, prompts: Sequence[Prompt], most: int, beat: Beat) -> Iterator[Answered]:
    """The prompts' common start is run and kept once, and an answer that has ended leaves the batch."""
    stops, common, room = _stops(base), common_length(prompts), answering_room(plan)
    room = Room(room.examples, room.tokens and max(1, room.tokens - common))
    for own in alike_in_length([len(prompt) - common + most for prompt in prompts], room):
        batch = [prompts[at] for at in own]
        limits = [_limit(model, base, most, prompt) for prompt in batch]
        answers: list[list[int]] = [[] for _ in batch]
        live = list(range(len(batch)))
        with arranged(base, plan):
            decoder = Decoder(model, base, batch)
            logits = decoder.read(scoring_room(plan, base.device.backend), beat)
            while True:
                going = {}
                for row, (at, token) in enumerate(zip(live, logits.argmax(-1).tolist(), strict=True)):
                    answers[at].append(token)
                    if token not in stops and len(answers[at]) < limits[at]:
                        going[row] = token
                if not going:
                    break
                rows, logits = decoder.step(going)
                live = [live[row] for row in rows]
                beat()
        yield batch, answers


@torch.no_grad()
def answer_all(
    model: Any, base: Base, plan: Plan, prompts: Iterable[Prompt], max_new_tokens: int, beat: Callable[[int], None]
) -> dict[Prompt, tuple[str, bool]]:
    """Each prompt's answer, and whether the model ended it. `beat` gets the number of distinct prompts answered."""
    distinct, stops = sorted(set(prompts)), _stops(base)
    answers: dict[Prompt, tuple[str, bool]] = {}
    lean = distinct and plan.packed and can_answer(model, base, distinct[0])
    answer = partial(_leanly, beat=lambda: beat(len(answers))) if lean else _plainly
    for batch, tokens in answer(model, base, plan, distinct, max_new_tokens):
        for prompt, ids in zip(batch, tokens, strict=True):
            end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
            answers[prompt] = base.outline.chat.decode_answer(ids[:end]), end < len(ids)
        beat(len(answers))
    return answers


def generate(model: Any, base: Base, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[str]:
    """As stock `transformers` and `peft` answer."""
    plan = Plan(micro_batch_size=len(prompts))
    answers = answer_all(model, base, plan, map(tuple, prompts), max_new_tokens, lambda _: None)
    return [answers[tuple(prompt)][0] for prompt in prompts]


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
    prompts = (prompt for prompt, _ in questions)
    answers = answer_all(model, base, plan, prompts, config.generation.max_new_tokens, lambda _: beat())
    return [
        Answer(prompt=messages[-2]["content"], reference=answer_text(messages[-1]), answer=answers[prompt][0])
        for prompt, messages in questions
    ]
