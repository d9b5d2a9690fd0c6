"""Forward passes under an execution plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data import batches
from engine.data.cutting import Example
from engine.data.micro_batches import BatchLimit, group
from engine.data.tokens import Examples
from engine.model import patches
from engine.model.adapters import Adapter
from engine.model.attention import packed_attention, padded_attention
from engine.model.base import Base
from engine.protocol import Plan

# The names under which the model takes a packed batch's arrays.
_PACKING = {
    "positions": "position_ids",
    "bounds": "example_bounds",
    "spread": "spread",
    "spread_bounds": "spread_bounds",
}
# Scoring sorts this many passes' worth of examples at a time.
_PASSES_AT_HAND = 16


def to_device(array: np.ndarray, base: Base) -> Tensor:
    tensor = torch.from_numpy(array)
    if base.device.backend == "cuda":  # a copy from unpinned memory would wait for the device
        return tensor.pin_memory().to(base.model.device, non_blocking=True)
    return tensor.to(base.model.device)


def tensors(batch: batches.Batch, base: Base) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(array)
        if name.endswith("bounds") and not base.flash_attention
        else to_device(array, base)
        for name, array in vars(batch).items()
        if array is not None
    }


def packing(batch: dict[str, Tensor]) -> dict[str, Any]:
    """Return what the model takes beside the tokens."""
    return {theirs: batch[ours] for ours, theirs in _PACKING.items() if ours in batch}


def lay_out_batch(
    examples: Sequence[Example], model: Any, base: Base, plan: Plan, fixed: bool = False
) -> batches.Batch:
    if not plan.packed:
        rounded = base.device.plans_each_shape and not base.scores_singly
        return batches.pad(examples, base.positions(model) if rounded else 0)
    batch = batches.share(examples) if plan.shared else batches.pack(examples)
    if fixed:
        return batches.fill(batch, plan.micro_batch_size)
    if base.device.backend == "mps" and not base.scores_singly:
        return batches.fill(batch, len(examples))
    return batch


def in_example_order(found: list[Tensor], passes: list[list[int]], base: Base) -> Tensor:
    """Return the rows of each pass, in the order of the examples."""
    return torch.cat(found).index_select(0, to_device(np.argsort(np.concatenate(passes)), base))


def forward_batch(model: Any, base: Base, batch: dict[str, Tensor], fused: bool = False) -> Tensor:
    """Return the summed log-probability of each answer, laid out as `batch["tokens"]`."""
    options = packing(batch)
    if hasattr(model, "prompt_encoder"):  # `peft` extends the mask over the prefix only if there is one
        options["attention_mask"] = torch.ones_like(batch["ids"])
    states = base.head.inputs(model, input_ids=batch["ids"], use_cache=False, **options)
    states = states.index_select(0, batch["predicting"])
    each = base.head.log_probabilities(states, batch["targets"], fused)
    # Not `index_add`, which loses digits over a long answer, and on CUDA adds in no fixed order.
    answers = torch.arange(batch["tokens"].numel(), device=each.device)
    return each.where(batch["answers"] == answers[:, None], 0).sum(1).view_as(batch["tokens"])


@torch.no_grad()
def log_probabilities(
    model: Any,
    base: Base,
    plan: Plan,
    examples: Examples | Sequence[Example],
    limit: BatchLimit,
    heartbeat: Callable[[], None],
) -> Tensor:
    """Return the log-probability of each example's `GOOD` and `BAD` answer. Call it inside `apply_plan`."""
    found = []
    passes = []
    limit = BatchLimit(1) if base.scores_singly else limit
    for window in batches.split(range(len(examples)), _PASSES_AT_HAND * limit.examples):
        at_hand = [examples[index] for index in window]
        for own in group(at_hand, limit, plan.packed, plan.shared):
            base.forget_lengths()
            found.append(
                forward_batch(model, base, tensors(lay_out_batch([at_hand[at] for at in own], model, base, plan), base))
            )
            passes.append([window[at] for at in own])
            heartbeat()
    return in_example_order(found, passes, base)


@contextmanager
def apply_plan(base: Base, plan: Plan, training: Adapter | None = None) -> Iterator[None]:
    """Apply what a plan changes in both training and evaluation.

    A padded plan evaluates through `peft`'s own layers.
    """
    with ExitStack() as changes:
        changes.enter_context(packed_attention(base.model) if plan.packed else padded_attention())
        changes.enter_context(patches.with_kernel(base, plan.kernel))
        if plan.checkpointing == "offload":
            changes.enter_context(patches.tiled(base.model, reentrant=base.int8))
        if plan.packed or training:
            changes.enter_context(patches.lean_token_rows(base.model))
        if plan.packed:
            changes.enter_context(patches.lean_lora(base.model, plan, training))
        yield
