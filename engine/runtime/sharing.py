"""What other processes hold of this machine's GPUs."""

import os
from pathlib import PurePath

import torch

from engine.planning.sizes import CUDA_CONTEXT_BYTES
from engine.runtime import smi
from engine.units import GIB, format_bytes

# Up to this much is a desktop or an idle process, which the allowance for our own CUDA context covers.
_IDLE_BYTES = GIB // 2
_MOST_NAMED = 3


def _rounded(taken: int) -> int:
    """Round up to whole GiB, so that small changes leave a GPU with the same room, and its trials comparable."""
    return 0 if taken <= _IDLE_BYTES else -(-taken // GIB) * GIB


def _rows_of(index: int, rows: list[list[str]]) -> list[list[str]]:
    """Return one GPU's rows, less the UUID that leads them. `nvidia-smi` numbers GPUs otherwise than PyTorch."""
    uuid = str(torch.cuda.get_device_properties(index).uuid)
    return [row[1:] for row in rows if row[0].endswith(uuid)]


def taken_before_use(index: int) -> int:
    """Return what is held of a GPU that this process has not used. Asking PyTorch would take memory there."""
    rows = _rows_of(index, smi.query("gpu", "uuid", "memory.used"))
    if not rows:
        return 0
    return _rounded(smi.mib_to_bytes(rows[0][0]) or 0)


def taken_now(gpu: torch.device) -> int:
    """Return what others hold of a GPU that this process uses."""
    free, total = torch.cuda.mem_get_info(gpu)
    beyond_ours = total - free - torch.cuda.memory_reserved(gpu) - CUDA_CONTEXT_BYTES
    return _rounded(beyond_ours)


def holders(index: int) -> list[str]:
    """Name the largest other processes on a GPU. Inside a container, the driver may name none."""
    others = []
    for pid, mib, name in _rows_of(index, smi.query("compute-apps", "gpu_uuid", "pid", "used_memory", "process_name")):
        size = smi.mib_to_bytes(mib)
        if size is not None and pid != str(os.getpid()):
            others.append((size, f"{PurePath(name).name}, pid {pid}, {format_bytes(size)}"))
    others.sort(key=lambda other: -other[0])
    return [description for _, description in others[:_MOST_NAMED]]
