"""What other processes hold of this machine's GPUs."""

import os
from pathlib import PurePath

import torch

from engine.planning.sizes import CUDA_CONTEXT_BYTES
from engine.runtime import nvidia
from engine.units import GIB, format_bytes

# Up to this much is a desktop or an idle process, which the allowance for our own CUDA context covers.
_IDLE_BYTES = GIB // 2
_MOST_NAMED = 3


def _rounded(taken: int) -> int:
    """Round up to whole GiB, so that small changes leave a GPU with the same room, and its trials comparable."""
    return 0 if taken <= _IDLE_BYTES else -(-taken // GIB) * GIB


def _rows(query: str, index: int) -> list[list[str]]:
    """Return `nvidia-smi`'s rows for one GPU. It numbers them otherwise than PyTorch, so they are matched by UUID."""
    worked, printed = nvidia.smi(query, "--format=csv,noheader,nounits")
    uuid = str(torch.cuda.get_device_properties(index).uuid)
    rows = ([cell.strip() for cell in line.split(",")] for line in printed.splitlines() if worked)
    return [cells[1:] for cells in rows if cells[0].endswith(uuid)]


def taken_before_use(index: int) -> int:
    """Return what is held of a GPU that this process has not used. Asking PyTorch would take memory there."""
    rows = _rows("--query-gpu=uuid,memory.used", index)
    if not rows or not rows[0][0].isdigit():
        return 0
    return _rounded(int(rows[0][0]) * 2**20)


def taken_now(gpu: torch.device) -> int:
    """Return what others hold of a GPU that this process uses."""
    free, total = torch.cuda.mem_get_info(gpu)
    beyond_ours = total - free - torch.cuda.memory_reserved(gpu) - CUDA_CONTEXT_BYTES
    return _rounded(beyond_ours)


def holders(index: int) -> list[str]:
    """Name the largest other processes on a GPU. Inside a container, the driver may name none."""
    rows = _rows("--query-compute-apps=gpu_uuid,pid,used_memory,process_name", index)
    others = [row for row in rows if len(row) >= 3 and row[1].isdigit() and row[0] != str(os.getpid())]
    others.sort(key=lambda row: -int(row[1]))
    return [
        f"{PurePath(name).name}, pid {pid}, {format_bytes(int(size) * 2**20)}"
        for pid, size, name, *_ in others[:_MOST_NAMED]
    ]
