"""A plan proves itself against plain `transformers` + `peft` before its first use on a base model.

In half precision, two correct computations of one gradient can differ by a tenth, so no fixed tolerance tells right
from wrong. Instead the plain path runs again with its input off by one rounding. How far each tensor moves then is its
rounding error, and the plan may differ by a small multiple of that.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.cutting import ANSWER, CONTEXT, Example
from engine.failures.modes import FastPathError, TrialError
from engine.model.adapters import Adapter, short_name
from engine.model.base import Base
from engine.planning.sizes import small_pieces
from engine.protocol import Plan
from engine.training.backward import Passes
from engine.training.graphs import Graphs

# Examples that outgrow a real tile would not fit the plain path where tiles are needed, so the tiles shrink instead.
_LENGTHS = (21, 11)
_PROMPT_TOKENS = 3
_SHARED_TOKENS = 6
_PIECE_TOKENS = 12
_ROUNDINGS = 3
# Relative. int8 off the CPU picks its outlier columns across a pass, so there packing itself changes the result.
_LEAST_ALLOWED = 1e-3
_LEAST_ALLOWED_IN_INT8 = 0.3
# A gradient of zero is off by 1. That may pass only for a tensor that rounding alone moves nearly as far.
_MOST_ALLOWED = 0.85
_MOSTLY_ROUNDING = 0.7
# Rounding is now and then far worse than usual, as when it sends a token to another expert. That can fail a correct
# tensor, or excuse a wrong one. So a tensor needs two votes in three random draws. A draw that it passes gives one
# vote, or both if its relative error is under `_CLOSE`.
_DRAWS = 3
_VOTES = 2
_CLOSE = 0.3
# As in training, fp16 gradients are scaled as far up as they stay finite.
_FP16_SCALES = (2.0**12, 2.0**6, 1.0)


def _examples(sample: Example, draw: int, shared: bool) -> list[Example]:
    ids = np.resize(np.roll(sample.ids, (draw + 1) * sum(_LENGTHS)), sum(_LENGTHS))
    pieces = np.split(ids, np.cumsum(_LENGTHS)[:-1])
    if shared:
        pieces[1][:_SHARED_TOKENS] = pieces[0][:_SHARED_TOKENS]
    return [Example(piece, np.where(np.arange(len(piece)) < _PROMPT_TOKENS, CONTEXT, ANSWER)) for piece in pieces]


@contextmanager
def _disturbed(adapter: Adapter, random: torch.Generator) -> Iterator[None]:
    """Move B off zero, so that every weight has a gradient and the adapter counts in the output."""
    saved = adapter.weights.to("cpu", copy=True)
    spread = 0.02 / max((abs(layer.scaling["default"]) for layer in adapter.layers.values()), default=1.0)
    try:
        for piece in adapter.weights[adapter.b_start :].split(2**20):
            piece += (spread * torch.randn(len(piece), generator=random)).to(piece)
        adapter.spread()
        yield
    finally:
        adapter.set_weights(saved)
        adapter.gradients.zero_()
        adapter.set_training(False)


@dataclass
class _Comparison:
    """Each pass leaves its gradient in the adapter, and returns its loss."""

    base: Base
    adapter: Adapter
    passes: Passes
    examples: list[Example]
    random: torch.Generator
    scale: float = 1.0

    def _begin(self) -> None:
        self.adapter.gradients.zero_()
        self.adapter.set_dropout(False)

    def _round_otherwise(self, _: Any, __: Any, embedded: Tensor) -> Tensor:
        wobble = torch.empty(embedded.shape).uniform_(-1, 1, generator=self.random) * torch.finfo(embedded.dtype).eps
        return embedded * (1 + wobble).to(embedded)

    def plain(self, rounded_otherwise: bool = False) -> Tensor:
        self.adapter.set_training(True)
        self._begin()
        embeddings = self.base.model.get_input_embeddings()
        losses = []
        labelled = sum(len(example) - _PROMPT_TOKENS for example in self.examples)
        with embeddings.register_forward_hook(self._round_otherwise) if rounded_otherwise else nullcontext():
            for example in self.examples:
                self.base.forget_lengths()
                ids = torch.from_numpy(example.ids).long().to(self.base.model.device)[None]
                logits = self.adapter.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
                predicted = logits[0, _PROMPT_TOKENS - 1 : -1].float()
                targets = ids[0, _PROMPT_TOKENS:]
                loss = torch.nn.functional.cross_entropy(predicted, targets, reduction="sum") / labelled
                (loss * self.scale).backward()
                losses.append(loss.detach())
        return torch.stack(losses).sum()

    def planned(self, replayed: bool) -> Tensor:
        with small_pieces(_PIECE_TOKENS), self.passes.training():
            # Capture on other data, so that the comparison is of a replay.
            orders = [self.examples[::-1], self.examples] if replayed else [self.examples]
            for examples in orders:
                self._begin()
                loss = self.passes.backward(examples, self.scale)
        return loss

    def _results(self, loss: Tensor) -> Iterator[Tensor]:
        """Yield the results one at a time and on the host, since the device may have no room for a copy."""
        gradients = self.adapter.gradients.split([parameter.numel() for parameter in self.adapter.parameters.values()])
        return (tensor.to("cpu", torch.float32, copy=True) for tensor in (loss, *gradients))

    def _distances(self, loss: Tensor, expected: list[Tensor]) -> Tensor:
        return torch.stack([(ours - theirs).norm() for ours, theirs in zip(self._results(loss), expected, strict=True)])

    def errors(self, replayed: bool) -> tuple[Tensor, Tensor] | None:
        """Return how far the loss and each gradient are off, and how far each may be.

        Return None if the plain path's own results are not finite.
        """
        dtype = self.base.model.dtype
        for scale in _FP16_SCALES if dtype == torch.float16 else (1.0,):
            self.scale = scale
            expected = list(self._results(self.plain()))
            sizes = torch.stack([tensor.norm() for tensor in expected]).clamp(min=1e-30)
            if sizes.isfinite().all():
                errors = self._distances(self.planned(replayed), expected) / sizes
                if errors.isfinite().all():
                    break
        if not sizes.isfinite().all():
            return None
        if self.base.int8 and self.base.device.backend != "cpu":
            least = _LEAST_ALLOWED_IN_INT8
        else:
            least = _LEAST_ALLOWED
        allowed = torch.full_like(errors, max(least, torch.finfo(dtype).eps))
        if not (errors <= allowed).all():  # in fp32 they are, which spares a pass
            rounding = (self._distances(self.plain(rounded_otherwise=True), expected) / sizes).nan_to_num(0, 0)
            own_rounding = rounding.clone()
            # One measurement of one tensor can be small by luck.
            rounding[1:].clamp_(min=rounding[1:].median())
            allowed += _ROUNDINGS * rounding
            allowed = allowed.where(own_rounding >= _MOSTLY_ROUNDING, allowed.clamp(max=_MOST_ALLOWED))
        return errors, allowed


def _refusal(plan: Plan, evidence: str) -> Exception:
    if plan.has_fast_path:
        return FastPathError(evidence)
    remedy = "Set `model.precision: fp32`. If that fails too, finesweep cannot train this model exactly."
    if plan.checkpointing != "none":
        remedy = "Set `execution.checkpointing: none`, and lower `data.cutoff_len` if memory then runs out."
    return TrialError("unsupported", f"with the plan {plan}, {evidence}", remedy)


def check_plan(base: Base, adapter: Adapter, plan: Plan, sample: Example, graphs: Graphs | None) -> bool:
    """Raise if the plan computes something else than the plain path. Return False if that could not be told.

    `graphs` must be a throwaway, since it captures small pieces. The plain plan has no simpler one to give way to.
    """
    # Other layers, or another kind of adapter, run other code. Another rank does not.
    key = plan.model_copy(update={"pass_tokens": None}), adapter.weights.dtype, tuple(adapter.parameters)
    if key in base.checked_plans:
        return True
    if plan.packed and not base.window_is_visible:
        raise FastPathError("the model does not tell attention its sliding window")
    names = ["the loss", *(f"the gradient of {short_name(name)}" for name in adapter.parameters)]
    # Packed examples always share a pass here, since a leak between them is the likeliest fault.
    if plan.packed:
        tried = plan.model_copy(update={"micro_batch_size": max(2, plan.micro_batch_size), "pass_tokens": None})
    else:
        tried = plan
    passes = Passes(base, adapter, tried, graphs)
    votes = torch.zeros(len(names))
    misses = torch.zeros(2, len(names))
    for draw in range(_DRAWS):
        random = torch.Generator().manual_seed(draw)
        examples = _examples(sample, draw, plan.shared)
        with _disturbed(adapter, random):
            found = _Comparison(base, adapter, passes, examples, random).errors(graphs is not None)
        if not found:
            return False  # the trial's own problem, which its first step will name
        errors, allowed = found
        votes += (errors <= allowed) * torch.where(errors <= _CLOSE, _VOTES, 1)
        misses = misses.where(errors <= allowed, torch.stack(found))
        wrong = votes < _VOTES
        if not wrong.any():
            print(f"Self-check passed: median difference {errors.median():.2%}, allowed {allowed.median():.2%}")
            base.checked_plans.add(key)
            return True
    errors, allowed = misses
    worst = int((errors / allowed).where(wrong, 0).argmax())
    raise _refusal(
        plan,
        f"{names[worst]} differs from the plain path's by {errors[worst]:.1%}, where rounding explains "
        f"{allowed[worst]:.1%} ({int(wrong.sum())} of {len(names)} tensors differ)",
    )
