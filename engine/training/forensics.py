"""Finding where a pass first went non-finite, by running it again with a hook on every module."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from engine.model.adapters import short_name


def first_nonfinite(model: nn.Module, run: Callable[[], Any]) -> str | None:
    found: list[str] = []

    def look(where: str, tensor: Tensor | None) -> None:
        if not found and tensor is not None and not tensor.isfinite().all():
            found.append(where.format("NaN" if tensor.isnan().any() else "infinite"))

    def after(name: str, _: nn.Module, __: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) and output else output
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            look(f"in the forward pass, the output of {name} was the first to be {{}}", tensor)
            if tensor.requires_grad:
                tensor.register_hook(
                    partial(look, f"in the backward pass, the gradient at {name} was the first to be {{}}")
                )

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(after, short_name(name))))
        run()
    return found[0] if found else None
