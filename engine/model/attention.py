"""Attention over examples packed into one row: it stays inside each example, and builds no length-squared mask.

An example with a shared prefix has more keys than queries. Its queries are always those of its last positions.
"""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from engine.data.batches import ROUNDED_LENGTH, fixed_size
from engine.model.kv_cache import AnswerCache
from engine.model.libraries import transformers
from engine.planning.sizes import ATTENTION_BLOCK, piece

_NAME = "finesweep_packed"
# Where the stock model runs on SDPA it applies no soft cap, and so neither may we.
_NAME_UNCAPPED = "finesweep_packed_uncapped"


def _flash(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, key_bounds: Tensor, scale: float, window: int | None
) -> Tensor:
    # The operator behind `torch.nn.attention.varlen`, whose own signature differs between releases.
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, bounds, key_bounds, query.shape[0], key.shape[0], 0.0, True, False, scale=scale, **sides
    )[0][None]


def _block(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
    positions = torch.arange(key.shape[2], device=key.device)
    distance = positions[-query.shape[2] :, None] - positions
    visible = (distance >= 0) & (distance < (window or key.shape[2]))
    if not cap:
        return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=query.is_cpu)
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / cap)) * cap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _example(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
    length = key.shape[2]
    block = piece(ATTENTION_BLOCK)
    shared = length - query.shape[2]
    if cap or not query.is_cpu:  # outside FlashAttention, grouped heads would send CUDA to its length-squared kernel
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    # MPS has no fused backward pass, so it would keep every score.
    whole = not cap and length <= (piece(window) if window else length) and (not query.is_mps or length <= block)
    if whole and 2 * shared <= length:  # idle queries for a short prefix cost less than a mask does
        query = pad(query, (0, 0, shared, 0)) if shared else query
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=query.is_cpu)
        return output[:, :, shared:]
    if query.shape[2] <= block:
        return _block(query, key, value, scale, window, cap)
    outputs = []
    for start, queries in zip(range(shared, length, block), query.split(block, 2), strict=True):
        seen = slice(max(0, start - window + 1) if window else 0, start + block)
        arguments = queries, key[:, :, seen], value[:, :, seen], scale, window, cap
        outputs.append(checkpoint(_block, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs, 2)


def _rounded_example(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    """Attend with the lengths padded to one of a few sizes, since MPS builds a graph for each new shape.

    No real query sees the keys that are added at the end.
    """
    own = query.shape[2]
    size = fixed_size(key.shape[2], ROUNDED_LENGTH)
    after = size - key.shape[2]
    before = min(size, fixed_size(own + after, ROUNDED_LENGTH)) - own - after
    key, value = (pad(tensor, (0, 0, 0, after)) for tensor in (key, value))
    return _example(pad(query, (0, 0, before, after)), key, value, *options)[:, :, before : before + own]


def _split(tensor: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
    return tensor.split([end - start for start, end in pairwise(bounds.tolist()) if end > start], 2)


@torch.compiler.disable
def _each_example(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, key_bounds: Tensor, *options: Any
) -> Tensor:
    attend = _rounded_example if query.is_mps else _example
    examples = zip(_split(query, bounds), _split(key, key_bounds), _split(value, key_bounds), strict=True)
    outputs = [attend(q, k, v, *options).transpose(1, 2) for q, k, v in examples]
    if len(outputs) > 1:
        return torch.cat(outputs, 1)
    return outputs[0].contiguous()


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    example_bounds: Tensor | None,
    spread: Tensor | None = None,
    spread_bounds: Tensor | None = None,
    answer_cache: AnswerCache | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend within each example of a packed row.

    Bounds on a GPU select FlashAttention. Bounds on the host are read without waiting for the device. With no bounds,
    the row is the next token of each answer in `answer_cache`.
    """
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if example_bounds is None:
        assert answer_cache
        return answer_cache.attend(module, query, key, value, scale, sliding_window, softcap), None
    if spread is not None:  # the row has each shared prefix once: see `batches.share`
        key, value = (tensor.transpose(1, 2).index_select(1, spread).transpose(1, 2) for tensor in (key, value))
    if answer_cache:
        answer_cache.keep(module, key, value)
    # Fused kernels take heads of one size, a multiple of 8, and latent attention's values are narrower than its keys.
    # Zeros change no score, and their share of the output is dropped.
    own = value.shape[-1]
    width = (max(query.shape[-1], value.shape[-1]) + 7) // 8 * 8
    query, key, value = (t if t.shape[-1] == width else pad(t, (0, width - t.shape[-1])) for t in (query, key, value))
    bounds = example_bounds, example_bounds if spread_bounds is None else spread_bounds
    if example_bounds.is_cuda:
        output = _flash(query, key, value, *bounds, scale, sliding_window)
    else:
        output = _each_example(query, key, value, *bounds, scale, sliding_window, softcap)
    return output if own == width else output[..., :own].contiguous(), None


def _attend_uncapped(*arguments: Any, softcap: float | None = None, **options: Any) -> tuple[Tensor, None]:
    return _attend(*arguments, **options)


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionInterface.register(_NAME_UNCAPPED, _attend_uncapped)

_stock_sdpa = importlib.import_module("transformers.integrations.sdpa_attention")
_stock_keeps_groups = _stock_sdpa.use_gqa_in_sdpa


def _keeps_groups(attention_mask: Tensor | None, key: Tensor, *others: Any, **options: Any) -> bool:
    """Return whether the model's own attention may pass grouped heads to SDPA. On CUDA it may not.

    `transformers` counts on FlashAttention to take them. On a T4, or in fp32, they get the length-squared kernel
    instead. When this returns False, `transformers` repeats the heads, which every kernel takes.
    """
    return not key.is_cuda and _stock_keeps_groups(attention_mask, key, *others, **options)


_stock_sdpa.use_gqa_in_sdpa = _keeps_groups  # type: ignore[attr-defined]


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


def _implementation(model: Any, name: str) -> AbstractContextManager[None]:
    return _replaced(model.config.get_text_config(), "_attn_implementation", name)


def packed_attention(model: Any) -> AbstractContextManager[None]:
    """Return a context in which the model takes `example_bounds`."""
    stock = model.config.get_text_config()._attn_implementation
    return _implementation(model, _NAME_UNCAPPED if stock == "sdpa" else _NAME)


def padded_attention() -> AbstractContextManager[None]:
    """Return a context in which `transformers` does not look for packed sequences in a row.

    A padded row is one example, and finding that out would synchronise with the device in every forward pass.
    """
    masks = importlib.import_module("transformers.masking_utils")
    return _replaced(masks, "find_packed_sequence_indices", lambda _: None)


@torch.no_grad()
def announces_window(model: Any) -> bool:
    """Return False for a model that has a sliding window but puts it only in the mask, where we would never see it."""
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if not getattr(config, "sliding_window", None) or "sliding_attention" not in layer_types:
        return True
    windows = []

    def listen(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
        windows.append(options.get("sliding_window"))
        return _attend(*arguments, example_bounds=torch.tensor([0, 2], dtype=torch.int32), **options)

    transformers.AttentionInterface.register("finesweep_listening", listen)
    with _implementation(model, "finesweep_listening"):
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    return any(windows)
