"""Temporary changes to how a model computes, none of which changes what it computes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from engine.facts import Kernel
from engine.model import anatomy, token_rows
from engine.model.adapters import Adapter, lora_layers
from engine.model.base import Base
from engine.model.libraries import peft
from engine.model.matmul import FrozenLinear, LoraLinear, Multiply, frozen_weight, multiply_with
from engine.planning.sizes import TILE_TOKENS, piece
from engine.protocol import Plan


class LeanLora(nn.Module):
    """LoRA in the base's precision. `peft`'s layer keeps an fp32 copy of its input, and runs twice the kernels."""

    def __init__(
        self,
        layer: Any,
        a: Tensor,
        b: Tensor,
        scale: Tensor | float,
        *,
        kept_share: Tensor | None = None,
        multiply: Multiply | None = None,
    ) -> None:
        """`kept_share`, if given, replaces the layer's own dropout, whose rate would be compiled in.

        With `multiply`, there is no dropout, and a layer that `LoraLinear` can take runs as that one operation.
        """
        super().__init__()
        self.base_layer = layer.base_layer
        self.a = a
        self.b = b
        self.scale = scale
        self.kept_share = kept_share
        self.dropout = layer.lora_dropout["default"]
        weight = frozen_weight(self.base_layer) if multiply else None
        self.frozen = None if weight is None else (weight, self.base_layer.bias, multiply)

    def forward(self, x: Tensor) -> Tensor:
        if self.frozen:
            output = LoraLinear.apply(x.flatten(0, -2), self.a, self.b, self.scale, *self.frozen)
            return output.view(*x.shape[:-1], output.shape[1])
        base = self.base_layer(x)
        scale = self.scale
        if self.kept_share is None:
            x = self.dropout(x)
        else:
            x = x * (torch.rand_like(x, dtype=torch.float32) < self.kept_share)
            scale = scale / self.kept_share
        low = functional.linear(x, self.a.to(x.dtype)) * scale
        return torch.addmm(base.flatten(0, -2), low.flatten(0, -2), self.b.to(x.dtype).T).view(base.shape)


@contextmanager
def lean_lora(model: Any, plan: Plan, training: Adapter | None = None) -> Iterator[None]:
    """Compute LoRA with our own kernels. With no adapter in `training`, its weights are cast only once."""
    is_compiled = plan.compile != "none"
    has_dropout = bool(training and training.dropout)
    multiply = None if is_compiled or has_dropout else multiply_with(plan.kernel)
    with ExitStack() as undo:
        for at, (name, layer) in enumerate(lora_layers(model).items()):
            plain = "default" in layer.lora_A and not layer.lora_variant and layer.lora_B["default"].bias is None
            if not plain or isinstance(layer, peft.tuners.lora.ParamWrapper):  # which adapts stacked experts
                continue
            a = layer.lora_A["default"].weight
            b = layer.lora_B["default"].weight
            if training:
                scale = training.buffers.scales[at].to(a.device)
                kept_share = training.buffers.kept_share if is_compiled and has_dropout else None
                lean = LeanLora(layer, a, b, scale, kept_share=kept_share, multiply=multiply)
            else:
                a, b = (weight.detach().to(model.dtype) for weight in (a, b))
                lean = LeanLora(layer, a, b, layer.scaling["default"], multiply=multiply)
            path, _, leaf = name.rpartition(".")
            parent = model.get_submodule(path)
            setattr(parent, leaf, lean)
            undo.callback(setattr, parent, leaf, layer)
        yield


@contextmanager
def _wrapped(modules: list[nn.Module], wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for module in modules:
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:
                undo.callback(delattr, module, "forward")
            module.forward = wrap(module.forward)
        yield


def _frozen_forward(weight: Tensor, bias: Tensor | None, multiply: Multiply, x: Tensor) -> Tensor:
    output = FrozenLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias, multiply)
    return output.view(*x.shape[:-1], len(weight))


@contextmanager
def with_kernel(base: Base, kernel: Kernel) -> Iterator[None]:
    """Run the frozen linear layers, and the head's backward pass, on this kernel."""
    with ExitStack() as undo:
        if kernel != "stock":
            multiply = multiply_with(kernel)
            for layer in base.model.modules():
                weight = frozen_weight(layer)
                if weight is not None and "forward" not in vars(layer):
                    layer.forward = partial(_frozen_forward, weight, layer.bias, multiply)
                    undo.callback(delattr, layer, "forward")
            undo.callback(setattr, base, "head", base.head)
            base.head = replace(base.head, multiply=multiply)
        yield


@contextmanager
def lean_token_rows(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in filter(token_rows.is_wrapped, model.modules()):
            layer.forward = partial(token_rows.forward, layer)
            undo.callback(delattr, layer, "forward")
        yield


def _repeatable_on_mps(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a recomputation drop the same units on MPS. `checkpoint` restores only the CPU's and CUDA's random state."""
    first: list[Tensor] = []

    def run(*arguments: Any, **options: Any) -> Any:
        now = torch.mps.get_rng_state()
        if not first:
            first.append(now)
            return forward(*arguments, **options)
        torch.mps.set_rng_state(first[0])
        try:
            return forward(*arguments, **options)
        finally:
            torch.mps.set_rng_state(now)

    return run


def _recompute(forward: Callable[..., Any], reentrant: bool, x: Tensor, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(x, *arguments, **options)
    if x.is_mps:
        forward = _repeatable_on_mps(forward)
    if reentrant and not x.requires_grad:
        x = x.detach().requires_grad_()
    return checkpoint(lambda given: forward(given, *arguments, **options), x, use_reentrant=reentrant)


def recomputed(model: Any, offload: bool, reentrant: bool) -> AbstractContextManager[None]:
    """Checkpoint each block: it keeps only its input, on the host if `offload`, and runs again in the backward pass.

    int8 layers hold their inputs where only the `reentrant` kind of checkpoint can drop them.
    """
    # That kind would cut the gradient through the keys that Gemma 4's later blocks take from earlier ones.
    reentrant = reentrant and not getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)

    def run(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Not pinned: PyTorch rounds pinned blocks up to a power of two, and never gives them back.
        with torch.autograd.graph.save_on_cpu() if offload else nullcontext():
            return _recompute(forward, reentrant, *arguments, **options)

    return _wrapped(list(anatomy.blocks(model)), lambda forward: partial(run, forward))


def tiled(model: nn.Module, reentrant: bool) -> AbstractContextManager[None]:
    """Run and recompute MLPs and norms a few tokens at a time, which is exact since they treat each token alone."""

    def run(forward: Callable[..., Any], x: Tensor, *arguments: Any, **options: Any) -> Any:
        size = piece(TILE_TOKENS)
        if arguments or options or x.dim() < 3 or x.shape[1] <= size:
            return forward(x, *arguments, **options)
        return torch.cat([_recompute(forward, reentrant, tile.contiguous()) for tile in x.split(size, 1)], 1)

    # gpt-oss calls its MoE layer an MLP, and has it return the router's scores too.
    mlps = [m for m in model.modules() if type(m).__name__.endswith("MLP") and not hasattr(m, "experts")]
    tokenwise = [*filter(anatomy.is_norm, model.modules()), *mlps]
    return _wrapped(tokenwise, lambda forward: partial(run, forward))


@contextmanager
def fused(model: nn.Module) -> Iterator[None]:
    """Compile the blocks. They share one compiled function, whose sizes are symbolic, the LoRA rank among them."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as symbolic

    with (
        config.patch(force_parameter_static_shapes=False, recompile_limit=64),
        symbolic.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        _wrapped(list(anatomy.blocks(model)), lambda forward: torch.compile(forward, dynamic=True)),
    ):
        yield
