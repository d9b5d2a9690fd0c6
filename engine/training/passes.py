"""Forward and backward passes under an execution plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.config import TrainConfig
from engine.data import batches
from engine.data.cutting import GOOD, Example
from engine.data.fitting import Room, group
from engine.data.tokens import Examples
from engine.model import patches
from engine.model.adapters import Adapter
from engine.model.attention import packed_attention, padded_attention
from engine.model.base import Base
from engine.planning.sizes import training_room
from engine.protocol import Plan
from engine.training.graphs import Graphs
from engine.training.losses import LOSSES, Answers

# The names under which the model takes a packed batch's arrays.
_PACKING = {
    "positions": "position_ids",
    "bounds": "example_bounds",
    "spread": "spread",
    "spread_bounds": "spread_bounds",
}
_SUPERVISED = TrainConfig()
# Scoring sorts this many passes' worth of examples at a time.
_PASSES_AT_HAND = 16


def _move(array: np.ndarray, base: Base) -> Tensor:
    tensor = torch.from_numpy(array)
    if base.device.backend == "cuda":  # a copy from unpinned memory would wait for the device
        return tensor.pin_memory().to(base.model.device, non_blocking=True)
    return tensor.to(base.model.device)


def tensors(batch: batches.Batch, base: Base) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(array) if name.endswith("bounds") and not base.flash_attention else _move(array, base)
        for name, array in vars(batch).items()
        if array is not None
    }


def packing(batch: dict[str, Tensor]) -> dict[str, Any]:
    """What the model takes beside the tokens."""
    return {theirs: batch[ours] for ours, theirs in _PACKING.items() if ours in batch}


def _lay_out(examples: Sequence[Example], model: Any, base: Base, plan: Plan, fixed: bool = False) -> batches.Batch:
    if not plan.packed:
        rounded = base.device.plans_each_shape and not base.scores_singly
        return batches.pad(examples, base.positions(model) if rounded else 0)
    batch = batches.share(examples) if plan.shared else batches.pack(examples)
    if fixed:
        return batches.fill(batch, plan.micro_batch_size)
    return batches.fill(batch, len(examples)) if base.device.backend == "mps" and not base.scores_singly else batch


def _in_order(found: list[Tensor], passes: list[list[int]], base: Base) -> Tensor:
    """The rows of each pass, in the order of the examples."""
    return torch.cat(found).index_select(0, _move(np.argsort(np.concatenate(passes)), base))


def _forward(model: Any, base: Base, batch: dict[str, Tensor], fused: bool = False) -> Tensor:
    """The summed log-probability of each answer, laid out as `batch["tokens"]`."""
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
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], room: Room, beat: Callable[[], None]
) -> Tensor:
    """Of each example's `GOOD` and `BAD` answer, on a model that is arranged for the plan."""
    found, passes, room = [], [], Room(1) if base.scores_singly else room
    for window in batches.split(range(len(examples)), _PASSES_AT_HAND * room.examples):
        at_hand = [examples[index] for index in window]
        for own in group(at_hand, room, plan.packed, plan.shared):
            base.forget_lengths()
            found.append(_forward(model, base, tensors(_lay_out([at_hand[at] for at in own], model, base, plan), base)))
            passes.append([window[at] for at in own])
            beat()
    return _in_order(found, passes, base)


@contextmanager
def arranged(base: Base, plan: Plan, training: Adapter | None = None) -> Iterator[None]:
    """What a plan changes in both training and evaluation. A padded plan evaluates through `peft`'s own layers."""
    with ExitStack() as changes:
        changes.enter_context(packed_attention(base.model) if plan.packed else padded_attention())
        if plan.checkpointing == "offload":
            changes.enter_context(patches.tiled(base.model, reentrant=base.int8))
        if plan.packed or training:
            changes.enter_context(patches.lean_token_rows(base.model))
        if plan.packed:
            changes.enter_context(patches.lean_lora(base.model, training, fixed=plan.compile != "none"))
        yield


@dataclass(frozen=True)
class Anchor:
    """The reference's log-probabilities of a batch's answers, and of the mismatched ones that give KTO its baseline."""

    reference: np.ndarray
    mismatched: Sequence[Example] = ()
    mismatched_reference: np.ndarray | None = None


class Passes:
    """Adds the gradient of a batch to the adapter's, in as many passes as the plan says."""

    def __init__(
        self, base: Base, adapter: Adapter, plan: Plan, graphs: Graphs | None = None, train: TrainConfig = _SUPERVISED
    ) -> None:
        self._base, self._adapter, self._plan, self._graphs = base, adapter, plan, graphs
        self._loss, self._beta = LOSSES[train.loss], train.beta
        self._kind = adapter.layout, plan.compile, train.loss
        self.rewards = torch.zeros(0, 2)
        """Of the last batch's answers."""

    @contextmanager
    def training(self) -> Iterator[None]:
        model, plan = self._base.model, self._plan
        with ExitStack() as changes:
            self._adapter.set_training(True)
            changes.callback(self._adapter.set_training, False)
            changes.enter_context(arranged(self._base, plan, self._adapter))
            if plan.compile == "full":
                changes.enter_context(patches.fused(model))
            if plan.checkpointing != "none":
                changes.enter_context(patches.recomputed(model, plan.checkpointing == "offload", self._base.int8))
            yield

    def backward(self, examples: Sequence[Example], loss_scale: float = 1.0, anchor: Anchor | None = None) -> Tensor:
        """Returns the loss of the whole batch, still on the device."""
        base, plan, tokens = self._base, self._plan, batches.labelled_tokens(examples)
        reference = anchor.reference if anchor else np.zeros_like(tokens)
        figures = np.array([loss_scale, self._beta, np.count_nonzero(tokens), tokens[:, GOOD].sum()], np.float32)
        whole_batch = {"figures": _move(figures, base), "baseline": self._baseline(anchor)}
        loss, rewards = torch.zeros((), device=base.model.device), []
        passes = group(examples, training_room(plan), plan.packed, plan.shared)
        for indices in passes:
            base.forget_lengths()
            chosen = [examples[index] for index in indices]
            batch = _lay_out(chosen, self._adapter.model, base, plan, fixed=plan.compile != "none")
            own = np.zeros_like(batch.tokens)
            own[: len(indices)] = reference[indices]
            inputs = tensors(batch, base) | whole_batch | {"reference": _move(own, base)}
            results = self._graphs.run(self._pass, inputs, self._kind) if self._graphs else self._pass(inputs)
            loss += results[0]
            rewards.append(results[1:].view(-1, 2)[: len(indices)].clone())
        self.rewards = _in_order(rewards, passes, base)
        return loss

    def _baseline(self, anchor: Anchor | None) -> Tensor:
        """Over the whole batch, so that it does not depend on how that is split."""
        base, plan = self._base, self._plan
        if not anchor or anchor.mismatched_reference is None:
            return torch.zeros((), device=base.model.device)
        now = log_probabilities(self._adapter.model, base, plan, anchor.mismatched, training_room(plan), lambda: None)
        gains = now - _move(anchor.mismatched_reference.astype(np.float32), base)
        return (gains.sum() / int((batches.labelled_tokens(anchor.mismatched) > 0).sum())).clamp(min=0)

    def _pass(self, inputs: dict[str, Tensor]) -> Tensor:
        """Returns its share of the loss, then its rewards.

        It reads nothing back from the device and depends only on its inputs' sizes, so it can be captured.
        """
        scale, beta, *counts = inputs["figures"]
        found = _forward(self._adapter.model, self._base, inputs, fused=self._plan.compile == "full")
        answers = Answers(found, inputs["reference"], inputs["tokens"], beta, inputs["baseline"], *counts)
        loss = self._loss.share(answers)
        (loss * scale).backward()
        return torch.cat([loss[None], self._loss.rewards(answers).flatten()]).detach()
