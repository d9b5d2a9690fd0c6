"""Computing with `peft`'s trainable token rows, without the copy of the whole table that it makes in every pass."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from engine.model.libraries import peft


@dataclass(frozen=True)
class TokenRows:
    ids: Tensor
    values: Tensor


@cache
def _on_device(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the ids as a tensor on the device.

    It is cached, since a captured graph needs it at one address, and cannot copy it from the host.
    """
    return torch.tensor(ids, device=device)


def is_wrapped(layer: Any) -> bool:
    return isinstance(layer, peft.utils.TrainableTokensWrapper)


def trained_rows(layer: Any) -> TokenRows | None:
    """Return the rows that stand in for an input or output layer's own just now."""
    if not is_wrapped(layer) or layer.token_adapter.disable_adapters:
        return None
    values = layer.token_adapter.trainable_tokens_delta["default"]
    return TokenRows(_on_device(tuple(layer.token_adapter.token_indices["default"]), values.device), values)


def own_logits(linear: nn.Linear, rows: TokenRows, hidden: Tensor) -> Tensor:
    bias = None if linear.bias is None else linear.bias[rows.ids]
    return nn.functional.linear(hidden, rows.values.to(hidden.dtype), bias)


def forward(layer: Any, given: Tensor) -> Tensor:
    """Compute what `peft`'s wrapper of an input or output layer computes."""
    table = layer.original_module
    rows = trained_rows(layer)
    stock = table(given)
    if rows is None:
        return stock
    if isinstance(table, nn.Linear):
        return stock.index_copy(-1, rows.ids, own_logits(table, rows, given))
    matches = given[..., None] == rows.ids
    own = (matches.to(rows.values.dtype) @ rows.values).to(stock.dtype)
    scale = getattr(table, "embed_scale", None)  # Gemma's
    if scale is not None:
        own = own * (scale.to(stock.dtype) if isinstance(scale, Tensor) else scale)
    return torch.where(matches.any(-1, keepdim=True), own, stock)
