"""The output head, in chunks and on labelled positions only: the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engine.data.batches import IGNORED
from engine.model.matmul import Multiply
from engine.model.token_rows import own_logits, trained_rows
from engine.planning.sizes import loss_rows

# Config keys that scale the logits, and the power that each is applied with.
_SCALES = {"logit_scale": 1, "logits_scaling": -1, "lm_head_multiplier": 1, "output_multiplier_scale": 1}
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
# Keeps small probabilities from vanishing in fp16, before the loss scale is applied.
_SLOPE_SCALE = 256.0


@dataclass(frozen=True)
class Head:
    """A model's output layer, with its scale and soft cap.

    With no `linear`, the model's own logits stand in for the hidden states.
    """

    linear: nn.Linear | None = None
    scale: float = 1.0
    cap: float | None = None
    layer: Callable[[], Any] = lambda: None
    """Gives what stands in the place of `linear` just now: `peft` wraps it to train tokens' rows."""
    multiply: Multiply = functional.linear
    """The kernel of the backward pass."""

    def inputs(self, model: Callable[..., Any], **arguments: Any) -> Tensor:
        """Run the model, and return what it would have given its head, one row a token.

        The logits of any trained tokens follow as further columns, so that autograd takes care of their rows.
        """
        if self.linear is None:
            return model(**arguments).logits.flatten(0, 1)
        seen = []

        def divert(_: nn.Module, given: tuple[Tensor]) -> Tensor:
            seen.append(given[0])
            return given[0].detach()[:, :0]

        with self.layer().register_forward_pre_hook(divert):
            model(**arguments)
        hidden = seen.pop().flatten(0, 1)
        rows = trained_rows(self.layer())
        if rows:
            return torch.cat([hidden, own_logits(self.linear, rows, hidden)], 1)
        return hidden

    def _project(self, states: Tensor, trained: Tensor | None) -> Tensor:
        if self.linear is None:
            return states
        if trained is None:
            return self.linear(states)
        return self.linear(states[:, : -len(trained)]).index_copy_(1, trained, states[:, -len(trained) :])

    def _project_back(self, gradient: Tensor, trained: Tensor | None) -> Tensor:
        if self.linear is None:
            return gradient
        if trained is None:
            return self.multiply(gradient, self.linear.weight.T)
        own = gradient.index_select(1, trained)
        return torch.cat([self.multiply(gradient.index_fill_(1, trained, 0), self.linear.weight.T), own], 1)

    def finish(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits of a few of the rows that `inputs` gave."""
        rows = trained_rows(self.layer())
        return self.finish(self._project(states, rows.ids if rows else None))

    def chunk(
        self, hidden: Tensor, targets: Tensor, with_slopes: bool, trained: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return each target's log-probability, and `_SLOPE_SCALE` times the gradient of its negative at `hidden`."""
        logits = self.finish(self._project(hidden, trained))
        labelled = (targets != IGNORED)[:, None]
        index = targets.clamp(min=0)[:, None]
        log_probabilities = logits.log_softmax(-1)
        found = (log_probabilities.gather(1, index) * labelled).squeeze(1)
        if not with_slopes:
            return found, None
        gradient = log_probabilities.exp_().scatter_add_(1, index, -torch.ones_like(index, dtype=torch.float32))
        if self.cap:
            gradient *= logits.div_(self.cap).square_().neg_().add_(1)
        del logits
        gradient = gradient.mul_(labelled * (_SLOPE_SCALE * self.scale)).to(hidden.dtype)
        return found, self._project_back(gradient, trained)

    def log_probabilities(self, hidden: Tensor, targets: Tensor, fused: bool = False) -> Tensor:
        """Return the log-probability of each target, in fp32; 0 where it is `IGNORED`.

        Any function of them can be backpropagated, once.
        """
        vocabulary = hidden.shape[1] if self.linear is None else self.linear.out_features
        chunk = torch.compile(self.chunk, dynamic=True) if fused else self.chunk
        rows = trained_rows(self.layer())
        if rows:
            chunk = partial(chunk, trained=rows.ids)
        return _InChunks.apply(hidden, targets, chunk, loss_rows(vocabulary, hidden.device.type))


class _InChunks(torch.autograd.Function):
    """Each token's gradient is worked out while its logits exist, and the loss later only says how much it counts.

    So no logits are kept, and none are computed twice.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, chunk: Callable[..., Any], rows: int) -> Tensor:
        found = torch.empty(len(targets), device=hidden.device)
        ctx.slopes = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        for start in range(0, len(targets), rows):
            span = slice(start, start + rows)
            found[span], slopes = chunk(hidden[span].detach(), targets[span], ctx.slopes is not None)
            if slopes is not None:
                ctx.slopes[span] = slopes
        return found

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor, None, None, None]:
        slopes = ctx.slopes
        ctx.slopes = None
        return slopes.mul_(weights[0][:, None] / -_SLOPE_SCALE), None, None, None


@torch.no_grad()
def find_head(model: Any) -> Head:
    """Return the model's output layer with the scale and soft cap that its config states.

    These are checked by planting known logits in that layer, and comparing what the model makes of them. If they do not
    match, with or without the scale and cap, return an empty `Head`, which uses the model's own logits.
    """
    layer = model.get_output_embeddings
    linear = layer()
    config = model.config.get_text_config()
    if type(linear) is not nn.Linear:
        return Head()
    scale = 1.0
    for key, power in _SCALES.items():
        scale *= (getattr(config, key, None) or 1) ** power
    cap = next(filter(None, (getattr(config, key, None) for key in _CAPS)), None)
    planted = torch.linspace(-40, 40, 3 * linear.out_features).to(linear.weight).view(1, 3, -1)
    shapes = []

    def plant(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return planted.clone()

    with linear.register_forward_hook(plant):
        logits = model(input_ids=torch.ones(1, 3, dtype=torch.long, device=planted.device), use_cache=False).logits
    if shapes == [planted.shape] == [logits.shape]:
        for head in (Head(linear, scale, cap, layer), Head(linear, layer=layer)):
            if torch.allclose(head.finish(planted), logits.float(), rtol=0.02, atol=0.02):
                return head
    return Head()
