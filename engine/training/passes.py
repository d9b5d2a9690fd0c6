"""Forward and backward passes under an execution plan."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data import batches
from engine.data.cutting import Example
from engine.model import patches
from engine.model.adapters import Adapter
from engine.model.attention import packed_attention
from engine.model.base import Base
from engine.protocol import Plan
from engine.training.graphs import Graphs


def tensors(batch: batches.Batch, base: Base) -> dict[str, Tensor]:
    def move(name: str, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if name == "bounds" and not base.flash_attention:
            return tensor
        if base.device.backend == "cuda":  # a copy from unpinned memory would wait for the device
            return tensor.pin_memory().to(base.model.device, non_blocking=True)
        return tensor.to(base.model.device)

    return {name: move(name, array) for name, array in vars(batch).items() if array is not None}


def labelled_states(model: Any, base: Base, batch: dict[str, Tensor]) -> Tensor:
    """What the head is given at the labelled positions."""
    packing = {"position_ids": batch["positions"], "example_bounds": batch["bounds"]} if "bounds" in batch else {}
    if hasattr(model, "prompt_encoder"):  # `peft` extends the mask over the prefix only if there is one
        packing["attention_mask"] = torch.ones_like(batch["ids"])
    states = base.head.inputs(model, input_ids=batch["ids"], use_cache=False, **packing)
    return states.index_select(0, batch["predicting"])


@contextmanager
def arranged(base: Base, plan: Plan) -> Iterator[None]:
    """What a plan changes in both training and evaluation."""
    with ExitStack() as changes:
        if plan.packed:
            changes.enter_context(packed_attention(base.model))
        if plan.checkpointing == "offload":
            changes.enter_context(patches.tiled(base.model, reentrant=base.int8))
        yield


class Passes:
    """Adds the gradient of a batch to the adapter's, in as many passes as the plan says."""

    def __init__(self, base: Base, adapter: Adapter, plan: Plan, graphs: Graphs | None = None) -> None:
        self._base, self._adapter, self._plan, self._graphs = base, adapter, plan, graphs

    @contextmanager
    def training(self) -> Iterator[None]:
        model, plan = self._base.model, self._plan
        with ExitStack() as changes:
            self._adapter.set_training(True)
            changes.callback(self._adapter.set_training, False)
            changes.enter_context(arranged(self._base, plan))
            if plan.packed:
                changes.enter_context(patches.lean_lora(self._adapter))
            if plan.compile == "full":
                changes.enter_context(patches.fused(model))
            if plan.checkpointing != "none":
                changes.enter_context(patches.recomputed(model, plan.checkpointing == "offload", self._base.int8))
            yield

    def backward(self, examples: Sequence[Example], loss_scale: float = 1.0) -> Tensor:
        """Returns the mean loss over the labelled tokens of the whole batch, still on the device."""
        labelled = sum(len(example.predicting) for example in examples)
        weight = torch.full((), loss_scale / labelled, device=self._base.model.device)
        total = torch.zeros_like(weight)
        for group in batches.split(examples, self._plan.micro_batch_size):
            self._base.forget_lengths()
            batch = batches.pack(group) if self._plan.packed else batches.pad(group)
            if self._plan.compile != "none":
                batch = batches.fill(batch, self._plan.micro_batch_size)
            inputs = tensors(batch, self._base) | {"weight": weight}
            total += self._graphs.run(self._pass, inputs) if self._graphs else self._pass(inputs)
        return total / labelled

    def _pass(self, inputs: dict[str, Tensor]) -> Tensor:
        """Reads nothing back from the device and depends only on its inputs' sizes, so it can be captured."""
        states = labelled_states(self._adapter.model, self._base, inputs)
        return self._base.head.loss(states, inputs["targets"], inputs["weight"], fused=self._plan.compile == "full")
