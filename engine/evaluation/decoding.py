"""The model's next-token logits for a batch of prompts, on the packed path. Their shared prefix runs once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data import batches
from engine.data.cutting import CONTEXT, Example
from engine.data.micro_batches import BatchLimit, group
from engine.data.sides import by_start
from engine.model.base import Base
from engine.model.forward import apply_plan, packing, tensors
from engine.model.kv_cache import AnswerCache
from engine.protocol import Plan

Prompt = tuple[int, ...]
# The relative error that is allowed: as a floor, and as a multiple of a half-precision type's rounding.
_LEAST_ALLOWED = 1e-3
_ROUNDINGS = 10
# Settings of a checkpoint with which `transformers` would not simply take the likeliest token.
_STEERING = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


def _sequences(prompts: Sequence[Prompt]) -> list[Example]:
    return [Example(np.array(prompt), np.full(len(prompt), CONTEXT)) for prompt in prompts]


def common_length(prompts: Sequence[Prompt]) -> int:
    return min(by_start(_sequences(prompts))[1][1:], default=0)


class Decoder:
    """Gives a batch's logits one token at a time. The model must be inside `apply_plan` for a packed plan."""

    def __init__(self, model: Any, base: Base, prompts: Sequence[Prompt]) -> None:
        self._model = model
        self._base = base
        self._prompts = _sequences(prompts)
        self._cache = AnswerCache(list(map(len, prompts)), common_length(prompts), base.model.device)

    def _states(self, ids: Tensor, **options: Any) -> Tensor:
        return self._base.head.inputs(self._model, input_ids=ids, use_cache=False, answer_cache=self._cache, **options)

    def read(self, limit: BatchLimit, heartbeat: Callable[[], None]) -> Tensor:
        """Return the logits after each prompt."""
        last: dict[int, Tensor] = {}
        for rows in group(self._prompts, limit, packed=True, shared=True):
            own = [self._prompts[row] for row in rows]
            self._cache.reading = [rows[at] for at in by_start(own)[0]]
            batch = tensors(batches.share(own), self._base)
            ends = (batch["bounds"][1:] - 1).to(batch["ids"].device)
            last |= zip(self._cache.reading, self._states(batch["ids"], **packing(batch))[ends], strict=True)
            heartbeat()
        return self._base.head.logits(torch.stack([last[row] for row in range(len(last))]))

    def step(self, tokens: dict[int, int]) -> tuple[list[int], Tensor]:
        """Add a token to these rows, and drop the others. Return each remaining row's old index, and the new logits."""
        rows, positions = self._cache.advance(list(tokens))
        ids = torch.tensor([[tokens[row] for row in rows]], device=positions.device)
        return rows, self._base.head.logits(self._states(ids, position_ids=positions, example_bounds=None))


def _difference(model: Any, base: Base, sample: Prompt) -> float:
    """Return the relative error of the decoder's logits against the plain model's, on two prompts with one prefix."""
    ids = np.resize(sample, 24).tolist()
    prompts = [tuple(ids[:13]), (*ids[:6], *ids[18:22])]
    added = ids[22:]
    with apply_plan(base, Plan(micro_batch_size=2, packed=True, kernel=base.kernel)):
        decoder = Decoder(model, base, prompts)
        ours = [decoder.read(BatchLimit(2), lambda: None), *(decoder.step({0: token, 1: token})[1] for token in added)]
    wholes = (torch.tensor([[*prompt, *added]], device=base.model.device) for prompt in prompts)
    theirs = torch.stack([model(input_ids=whole, use_cache=False).logits[0, -len(ours) :] for whole in wholes], 1)
    return float((torch.stack(ours) - theirs).norm() / (theirs - theirs.mean(-1, keepdim=True)).float().norm())


@torch.no_grad()
def is_exact(model: Any, base: Base, sample: Prompt) -> bool:
    """Return whether packed passes and the decoder give this model's own logits. It is tried once."""
    if not base.window_is_visible or base.scores_singly or hasattr(model, "prompt_encoder"):
        return False
    adapted = model is not base.model
    if adapted not in base.answers_leanly:
        allowed = max(_LEAST_ALLOWED, _ROUNDINGS * torch.finfo(base.model.dtype).eps)
        try:
            found = f"differ by {(difference := _difference(model, base, sample)):.2%}"
        except (TypeError, ValueError, RuntimeError) as error:  # the plain path will say if the model is at fault
            found = f"failed ({error})"
            difference = np.inf
        base.answers_leanly[adapted] = difference <= allowed
        print(f"Self-check of answering: the logits {found}; allowed {allowed:.2%}")
    return base.answers_leanly[adapted]


def can_answer(model: Any, base: Base, sample: Prompt) -> bool:
    steered = any(getattr(base.model.generation_config, name, None) for name in _STEERING)
    return not steered and is_exact(model, base, sample)
