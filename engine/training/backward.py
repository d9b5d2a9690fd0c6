"""A batch's backward pass under an execution plan, in as many micro-batches as that takes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.config import TrainConfig
from engine.data import batches
from engine.data.cutting import Example
from engine.data.micro_batches import group
from engine.model import patches
from engine.model.adapters import Adapter
from engine.model.base import Base
from engine.model.forward import (
    apply_plan,
    forward_batch,
    in_example_order,
    lay_out_batch,
    log_probabilities,
    tensors,
    to_device,
)
from engine.planning.sizes import training_limit
from engine.protocol import Plan
from engine.scores import GOOD
from engine.training.graphs import Graphs
from engine.training.losses import LOSSES, Answers

_SUPERVISED = TrainConfig()


@dataclass(frozen=True)
class ReferenceLogProbs:
    """The reference's log-probabilities of a batch's answers, and of the mismatched ones that give KTO its baseline."""

    reference: np.ndarray
    mismatched: Sequence[Example] = ()
    mismatched_reference: np.ndarray | None = None


class Passes:
    """Adds the gradient of a batch to the adapter's, in as many passes as the plan says."""

    def __init__(
        self, base: Base, adapter: Adapter, plan: Plan, graphs: Graphs | None = None, train: TrainConfig = _SUPERVISED
    ) -> None:
        self._base = base
        self._adapter = adapter
        self._plan = plan
        self._graphs = graphs
        self._loss = LOSSES[train.loss]
        self._beta = train.beta
        self._kind = adapter.layout, plan.compile, train.loss
        self.rewards = torch.zeros(0, 2)
        """The rewards of the last batch's answers."""

    @contextmanager
    def training(self) -> Iterator[None]:
        model = self._base.model
        plan = self._plan
        with ExitStack() as changes:
            self._adapter.set_training(True)
            changes.callback(self._adapter.set_training, False)
            changes.enter_context(apply_plan(self._base, plan, self._adapter))
            if plan.compile == "full":
                changes.enter_context(patches.fused(model))
            if plan.checkpointing != "none":
                changes.enter_context(patches.recomputed(model, plan.checkpointing == "offload", self._base.int8))
            yield

    def backward(
        self, examples: Sequence[Example], loss_scale: float = 1.0, known: ReferenceLogProbs | None = None
    ) -> Tensor:
        """Return the loss of the whole batch, still on the device."""
        base = self._base
        plan = self._plan
        tokens = batches.labelled_tokens(examples)
        reference = known.reference if known else np.zeros_like(tokens)
        figures = np.array([loss_scale, self._beta, np.count_nonzero(tokens), tokens[:, GOOD].sum()], np.float32)
        whole_batch = {"figures": to_device(figures, base), "baseline": self._baseline(known)}
        loss = torch.zeros((), device=base.model.device)
        rewards = []
        passes = group(examples, training_limit(plan), plan.packed, plan.shared)
        for indices in passes:
            base.forget_lengths()
            chosen = [examples[index] for index in indices]
            batch = lay_out_batch(chosen, self._adapter.model, base, plan, fixed=plan.compile != "none")
            own = np.zeros_like(batch.tokens)
            own[: len(indices)] = reference[indices]
            inputs = tensors(batch, base) | whole_batch | {"reference": to_device(own, base)}
            if self._graphs:
                results = self._graphs.run(self._pass, inputs, self._kind)
            else:
                results = self._pass(inputs)
            loss += results[0]
            rewards.append(results[1:].view(-1, 2)[: len(indices)].clone())
        self.rewards = in_example_order(rewards, passes, base)
        return loss

    def _baseline(self, known: ReferenceLogProbs | None) -> Tensor:
        """Return KTO's baseline over the whole batch, so that it does not depend on how that is split."""
        base = self._base
        plan = self._plan
        if not known or known.mismatched_reference is None:
            return torch.zeros((), device=base.model.device)
        now = log_probabilities(self._adapter.model, base, plan, known.mismatched, training_limit(plan), lambda: None)
        gains = now - to_device(known.mismatched_reference.astype(np.float32), base)
        return (gains.sum() / int((batches.labelled_tokens(known.mismatched) > 0).sum())).clamp(min=0)

    def _pass(self, inputs: dict[str, Tensor]) -> Tensor:
        """Run one micro-batch forward and backward. Return its share of the loss, followed by its rewards.

        It reads nothing back from the device and depends only on its inputs' sizes, so it can be captured.
        """
        scale, beta, *counts = inputs["figures"]
        found = forward_batch(self._adapter.model, self._base, inputs, fused=self._plan.compile == "full")
        answers = Answers(found, inputs["reference"], inputs["tokens"], beta, inputs["baseline"], *counts)
        loss = self._loss.share(answers)
        (loss * scale).backward()
        return torch.cat([loss[None], self._loss.rewards(answers).flatten()]).detach()
