"""A model whose blocks are split over several devices, in one process.

Everything else stays on the first device: the embeddings, the output head, the batch and the optimizer. So only a
block's inputs and the last block's output have to move, and the rest of the engine sees one device.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from engine.model import anatomy


def block_devices(devices: Sequence[torch.device], layers: Sequence[int]) -> list[torch.device]:
    """Return each block's device, where `layers` is the number of blocks on each."""
    return [device for device, count in zip(devices, layers, strict=False) for _ in range(count)]


def device_map(skeleton: nn.Module, of_blocks: Sequence[torch.device]) -> dict[str, torch.device]:
    """Return `accelerate`'s device map. It names every part, since an entry for a parent would override the blocks'."""
    path = anatomy.blocks_path(skeleton)
    placed = {f"{path}.{index}": device for index, device in enumerate(of_blocks)}
    parent = skeleton
    prefix = ""
    for step in path.split("."):
        parts = (
            *parent.named_children(),
            *parent.named_parameters(recurse=False),
            *parent.named_buffers(recurse=False),
        )
        placed |= {prefix + name: of_blocks[0] for name, _ in parts if name != step}
        parent = parent.get_submodule(step)
        prefix += f"{step}."
    return placed


def _moved(value: Any, device: torch.device) -> Any:
    """Move tensors, also those in tuples. Blocks write to the dictionaries and caches that they are given."""
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) is tuple:
        return tuple(_moved(item, device) for item in value)
    return value


def _bring_inputs(
    device: torch.device, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    moved = {}
    for name, value in options.items():
        # Packed attention reads these on the host, unless FlashAttention runs.
        stays = name.endswith("bounds") and isinstance(value, Tensor) and value.is_cpu
        moved[name] = value if stays else _moved(value, device)
    return _moved(arguments, device), moved


def connect(model: nn.Module, of_blocks: Sequence[torch.device]) -> None:
    """Make tensors follow the blocks. `accelerate`'s own hooks wrap `forward`, which execution plans replace."""
    remove_hook_from_module(model, recurse=True)
    blocks = anatomy.blocks(model)
    first = of_blocks[0]
    for block, device in zip(blocks, of_blocks, strict=True):
        if device != first:
            block.register_forward_pre_hook(partial(_bring_inputs, device), with_kwargs=True)
    blocks[-1].register_forward_hook(lambda _, __, output: _moved(output, first))
