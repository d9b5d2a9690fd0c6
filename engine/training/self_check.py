"""A fast plan proves itself against plain `transformers` + `peft` before its first use on a base model."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from engine.data.cutting import ANSWER, Example
from engine.failures.modes import FastPathError
from engine.model.adapters import Adapter
from engine.model.base import Base
from engine.protocol import Plan
from engine.training.graphs import Graphs
from engine.training.passes import Passes

# Relative error. Rounding in a deep half-precision model reaches a few percent; a leak between examples is far more.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.15, torch.bfloat16: 0.15}
_INT8_TOLERANCE = 0.3


@contextmanager
def _disturbed(adapter: Adapter) -> Iterator[None]:
    """Moves B off zero, so that every weight has a gradient, and holds dropout still."""
    saved = adapter.weights.clone()
    adapter.gradients.zero_()
    noise = torch.randn(len(saved) - adapter.b_start, generator=torch.Generator().manual_seed(0))
    adapter.weights[adapter.b_start :] += (noise * 1e-3).to(saved)
    for layer in adapter.layers.values():
        layer.lora_dropout.eval()
    try:
        yield
    finally:
        adapter.weights.copy_(saved)
        adapter.gradients.zero_()


def _plain(adapter: Adapter, examples: list[Example]) -> tuple[Tensor, Tensor]:
    labelled = sum(len(example) - 1 for example in examples)
    total = torch.zeros((), device=adapter.weights.device)
    adapter.set_training(True)
    with _disturbed(adapter):
        for example in examples:
            ids = torch.from_numpy(example.ids).long().to(total.device)
            logits = adapter.model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
            loss = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum") / labelled
            loss.backward()
            total += loss.detach()
        return total, adapter.gradients.to(torch.float32, copy=True)


def check_plan(base: Base, adapter: Adapter, plan: Plan, sample: Example, graphs: Graphs | None) -> None:
    """`graphs` must be a throwaway: what it captures has dropout off."""
    if not plan.packed or plan.compile in base.checked_plans:
        return
    if not base.window_is_visible:
        raise FastPathError("the model does not tell attention its sliding window")
    examples = [Example(ids, np.full(len(ids), ANSWER, np.uint8)) for ids in (sample.ids[-14:], sample.ids[:9])]
    expected_loss, expected = _plain(adapter, examples)
    if not expected.isfinite().all():
        return  # the trial's own problem, which its first step will name
    passes = Passes(base, adapter, plan.model_copy(update={"micro_batch_size": 2}), graphs)
    with passes.training(), _disturbed(adapter):
        if graphs:  # capture on other data, so that the comparison is of a replay
            passes.backward(examples[::-1])
            adapter.gradients.zero_()
        loss = passes.backward(examples)
        errors = [(loss - expected_loss).abs() / expected_loss, (adapter.gradients - expected).norm() / expected.norm()]
    error = torch.stack(errors).max().item()
    if not error <= (_INT8_TOLERANCE if base.int8 and loss.is_cuda else _TOLERANCE[base.model.dtype]):
        raise FastPathError(f"its loss or gradient differs from the plain path's by {error:.1%}")
    base.checked_plans.add(plan.compile)
