"""Matrix multiplications in fp32 on a CPU, by the faster of the two libraries that PyTorch ships.

`torch.nn.Linear` always calls the BLAS library, which on x86 is MKL. On some processors oneDNN is up to twice as fast.
"""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engine.facts import Kernel

Multiply = Callable[..., Tensor]
"""Has the arguments and the result of `torch.nn.functional.linear`."""

# A call to oneDNN has a fixed cost, which fewer multiply-adds than this do not repay.
_LEAST_WORK = 2**21
# Reading a weight takes about as long as multiplying it by this many rows.
_LEAST_ROWS = 8
_TIMED_WEIGHT = (2048, 1024)
# The rows of a step of generation, and of a small micro-batch.
_TIMED_ROWS = (16, 128)
_TIMED_ROUNDS = 4
# oneDNN must win by more than the measurement's noise. Its lead also shrinks as micro-batches grow.
_LEAST_SPEEDUP = 1.15


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = math.prod(x.shape[:-1])
    is_small = not rows or max(rows, _LEAST_ROWS) * weight.numel() < _LEAST_WORK
    if is_small or x.dtype != torch.float32:
        return functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def multiply_with(kernel: Kernel) -> Multiply:
    """Return the kernel's function. oneDNN's operator is private, and some builds lack it, such as those for a Mac."""
    if kernel == "onednn" and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return _onednn_linear
    return functional.linear


@cache
def fastest_kernel() -> Kernel:
    """Time a frozen layer's forward and backward pass with each kernel. This takes about a tenth of a second."""
    candidate = multiply_with("onednn")
    if candidate is functional.linear:
        return "stock"
    random = torch.Generator().manual_seed(0)
    weight = torch.rand(_TIMED_WEIGHT, generator=random)
    inputs = [torch.rand(rows, weight.shape[1], generator=random) for rows in _TIMED_ROWS]

    def both_passes(multiply: Multiply, x: Tensor) -> Tensor:
        return multiply(multiply(x, weight), weight.T)

    try:
        if not all(torch.allclose(both_passes(candidate, x), both_passes(functional.linear, x)) for x in inputs):
            return "stock"
    except RuntimeError:  # another release of PyTorch may take other arguments
        return "stock"

    # They take turns, and each one's best time counts, so that other work on the machine favours neither.
    best = {multiply: [math.inf] * len(inputs) for multiply in (functional.linear, candidate)}
    for _ in range(_TIMED_ROUNDS):
        for multiply, seconds in best.items():
            for at, x in enumerate(inputs):
                began = time.perf_counter()
                both_passes(multiply, x)
                seconds[at] = min(seconds[at], time.perf_counter() - began)
    if sum(best[functional.linear]) > _LEAST_SPEEDUP * sum(best[candidate]):
        return "onednn"
    return "stock"


def frozen_weight(layer: nn.Module) -> Tensor | None:
    """Return the weight as (outputs, inputs), if this is an ordinary frozen linear layer in fp32 on a CPU."""
    is_transposed = type(layer).__name__ == "Conv1D"  # GPT-2's linear layer
    if type(layer) is not nn.Linear and not is_transposed:
        return None
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.dtype != torch.float32 or not weight.is_cpu:
        return None
    if any(parameter.requires_grad for parameter in layer.parameters()):
        return None
    return weight.T if is_transposed else weight


class FrozenLinear(torch.autograd.Function):
    """A frozen layer on (tokens, inputs). oneDNN's operator has no backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, multiply: Multiply) -> Tensor:
        # Not `save_for_backward`, whose tensors an offloading plan would copy.
        ctx.weight = weight
        ctx.multiply = multiply
        return multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.multiply(gradients[0], ctx.weight.T), None, None, None


class LoraLinear(torch.autograd.Function):
    """A frozen layer and its LoRA update on (tokens, inputs): `x Wᵀ + bias + scale · x Aᵀ Bᵀ`.

    The update is added in place in both directions, where autograd would make a tensor for it and then a sum.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        scale: Tensor | float,
        weight: Tensor,
        bias: Tensor | None,
        multiply: Multiply,
    ) -> Tensor:
        low = multiply(x, a).mul_(scale)
        ctx.save_for_backward(x, low)
        ctx.constants = a, b, scale, weight, multiply
        return multiply(x, weight, bias).addmm_(low, b.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, low = ctx.saved_tensors
        a, b, scale, weight, multiply = ctx.constants
        at_output = gradients[0].contiguous()
        at_low = multiply(at_output, b.T).mul_(scale)
        at_a = multiply(at_low.T, x.T)
        at_b = multiply(low.T, at_output.T).T
        at_x = None
        if ctx.needs_input_grad[0]:
            at_x = multiply(at_output, weight.T).addmm_(at_low, a)
        return at_x, at_a, at_b, None, None, None, None
