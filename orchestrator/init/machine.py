"""A first look at this machine, without the seconds that importing torch takes."""

import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from typing import Literal

import psutil

from engine.units import GIB


@dataclass(frozen=True)
class Machine:
    backend: Literal["cpu", "mps", "cuda"]
    name: str
    memory_gib: float


def this_machine() -> Machine:
    gpus = _gpus()
    if gpus:
        # Any of them may get any trial.
        return min(gpus, key=lambda gpu: gpu.memory_gib)
    memory_gib = psutil.virtual_memory().total / GIB
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return Machine("mps", "Apple silicon", memory_gib)
    return Machine("cpu", "a CPU", memory_gib)


def _gpus() -> list[Machine]:
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    query = [program, "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = [name.strip() for name in (visible or "").split(",") if name.strip()]
    gpus = []
    for index, uuid, mib, name in (line.split(", ", 3) for line in listing.splitlines() if line.count(", ") >= 3):
        if visible is None or any(index == one or uuid.startswith(one) or one.startswith("MIG") for one in wanted):
            # A GPU that shares the host's memory reports none of its own.
            gpus.append(
                Machine("cuda", name, int(mib) / 1024 if mib.isdigit() else psutil.virtual_memory().total / GIB)
            )
    return gpus
