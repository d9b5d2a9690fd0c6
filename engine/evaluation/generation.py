"""Greedy answers to prompts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from engine.data.micro_batches import BatchLimit, alike_in_length
from engine.evaluation.decoding import Decoder, Prompt, can_answer, common_length
from engine.model.base import Base
from engine.model.forward import apply_plan
from engine.model.patches import with_kernel
from engine.planning.sizes import generation_limit, scoring_limit
from engine.protocol import Plan

Heartbeat = Callable[[], None]
# Some prompts, and the tokens that follow each.
Answered = tuple[Sequence[Prompt], list[list[int]]]


def _stops(base: Base) -> set[int]:
    tokenizer = base.tokenizer
    configured = base.model.generation_config.eos_token_id
    template = base.model_info.chat.template
    stops = {tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids([template.end_of_turn, template.end_of_call])}
    return (stops | set(configured if isinstance(configured, list) else [configured])) - {None}


def _limit(model: Any, base: Base, most: int, prompt: Prompt) -> int:
    return int(max(1, min(most, base.positions(model) - len(prompt))))


def _generate_padded(model: Any, base: Base, plan: Plan, prompts: Sequence[Prompt], most: int) -> Iterator[Answered]:
    """Generate through `transformers`' own `generate`."""
    alone = base.scores_singly or hasattr(model, "prompt_encoder")  # padding would come between a prefix and its prompt
    # A prompt that leaves less room than that goes alone, since it would shorten its neighbours' answers too.
    roomy = [prompt for prompt in prompts if not alone and _limit(model, base, most, prompt) == most]
    passes = alike_in_length(list(map(len, roomy)), scoring_limit(plan, base.device.backend))
    stops = _stops(base)
    device = base.model.device
    for batch in [[roomy[at] for at in own] for own in passes] + [[one] for one in sorted({*prompts} - {*roomy})]:
        filler = min(stops, default=0)
        width = len(batch[0])
        base.forget_lengths()
        padded = [[filler] * (width - len(ids)) + list(ids) for ids in batch]
        mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in batch]
        with with_kernel(base, plan.kernel):
            output = model.generate(
                input_ids=torch.tensor(padded, device=device),
                attention_mask=torch.tensor(mask, device=device),
                max_new_tokens=_limit(model, base, most, batch[0]),
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                use_cache=True,
                eos_token_id=sorted(stops) or None,
                pad_token_id=filler,
            )
        yield batch, output[:, width:].tolist()


def _generate_packed(
    model: Any, base: Base, plan: Plan, prompts: Sequence[Prompt], most: int, heartbeat: Heartbeat
) -> Iterator[Answered]:
    """Generate with our own decoder. The shared prefix runs once, and an answer that has ended leaves the batch."""
    stops = _stops(base)
    common = common_length(prompts)
    limit = generation_limit(plan)
    limit = BatchLimit(limit.examples, limit.tokens and max(1, limit.tokens - common))
    for own in alike_in_length([len(prompt) - common + most for prompt in prompts], limit):
        batch = [prompts[at] for at in own]
        limits = [_limit(model, base, most, prompt) for prompt in batch]
        answers: list[list[int]] = [[] for _ in batch]
        live = list(range(len(batch)))
        with apply_plan(base, plan):
            decoder = Decoder(model, base, batch)
            logits = decoder.read(scoring_limit(plan, base.device.backend), heartbeat)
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
                heartbeat()
        yield batch, answers


@torch.no_grad()
def generate_tokens(
    model: Any, base: Base, plan: Plan, prompts: Iterable[Prompt], max_new_tokens: int, heartbeat: Callable[[int], None]
) -> dict[Prompt, tuple[list[int], bool]]:
    """Return the tokens of each prompt's answer, and whether the model ended it.

    `heartbeat` gets the number of distinct prompts answered.
    """
    distinct = sorted(set(prompts))
    stops = _stops(base)
    answers: dict[Prompt, tuple[list[int], bool]] = {}
    if distinct and plan.packed and can_answer(model, base, distinct[0]):
        batches = _generate_packed(model, base, plan, distinct, max_new_tokens, lambda: heartbeat(len(answers)))
    else:
        batches = _generate_padded(model, base, plan, distinct, max_new_tokens)
    for batch, tokens in batches:
        for prompt, ids in zip(batch, tokens, strict=True):
            end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
            answers[prompt] = ids[:end], end < len(ids)
        heartbeat(len(answers))
    return answers


def generate_all(
    model: Any, base: Base, plan: Plan, prompts: Iterable[Prompt], max_new_tokens: int, heartbeat: Callable[[int], None]
) -> dict[Prompt, tuple[str, bool]]:
    """Return each prompt's answer as the model wrote it, and whether the model ended it."""
    found = generate_tokens(model, base, plan, prompts, max_new_tokens, heartbeat)
    return {prompt: (base.model_info.chat.decode_answer(ids), ended) for prompt, (ids, ended) in found.items()}


def generate_stock(model: Any, base: Base, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[str]:
    """Generate as stock `transformers` and `peft` would, without our fast paths."""
    plan = Plan(micro_batch_size=len(prompts))
    answers = generate_all(model, base, plan, map(tuple, prompts), max_new_tokens, lambda _: None)
    return [answers[tuple(prompt)][0] for prompt in prompts]
