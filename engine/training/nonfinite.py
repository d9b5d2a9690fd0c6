"""Explaining a non-finite number, by running its pass again with a hook on every module."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from engine.failures.modes import TrialError
from engine.model.adapters import Adapter, short_name
from engine.training.state import TrialState

_IN_LOGITS = "in the forward pass, the logits overflowed"


def _first_nonfinite(model: nn.Module, run: Callable[[], Any]) -> str | None:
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


def in_update(state: TrialState) -> TrialError:
    step = state.totals.step
    name = state.adapter.first_nonfinite()
    if not step:
        return TrialError("nonfinite", f"{name} is non-finite before any update", step=0)
    evidence = f"the update at step {step} made {name} non-finite; that step's loss and gradient were finite"
    return TrialError("nonfinite", evidence, step=step, in_update=True)


def in_step(state: TrialState, run: Callable[[], Any], loss: float, grad_norm: float) -> TrialError:
    where = _first_nonfinite(state.adapter.model, run)
    if not where:
        name = state.adapter.first_nonfinite(gradients=True)
        if name:
            where = f"in the backward pass, the gradient of {name} was the first to be non-finite"
    where = where or ("the gradient's norm overflowed" if math.isfinite(loss) else _IN_LOGITS)
    scaler = ""
    if state.scales_loss and math.isfinite(loss):
        scaler = "; the fp16 loss scale fell to 1 without settling"
    figures = f"the loss was {loss:.4g} and the gradient norm {grad_norm:.4g}"
    return TrialError("nonfinite", f"at step {state.totals.step + 1} {figures}: {where}{scaler}")


def in_scoring(adapter: Adapter, run: Callable[[], Any], step: int, loss: float) -> TrialError:
    where = _first_nonfinite(adapter.model, run) or _IN_LOGITS
    return TrialError("nonfinite", f"the held-out loss at step {step} was {loss}: {where}")
