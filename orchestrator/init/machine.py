"""A first look at this machine, without the seconds that importing torch takes."""

import os
import platform
from dataclasses import dataclass
from typing import Literal

import psutil

from engine.runtime import smi
from engine.units import GIB


@dataclass(frozen=True)
class Machine:
    backend: Literal["cpu", "mps", "cuda"]
    name: str
    memory_gib: float


def this_machine() -> Machine:
    gpus = visible_gpus()
    if gpus:
        # Any of them may get any trial.
        return min(gpus, key=lambda gpu: gpu.memory_gib)
    memory_gib = psutil.virtual_memory().total / GIB
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return Machine("mps", "Apple silicon", memory_gib)
    return Machine("cpu", "a CPU", memory_gib)


def visible_gpus() -> list[Machine]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = [name.strip() for name in (visible or "").split(",") if name.strip()]
    gpus = []
    for index, uuid, mib, name in smi.query("gpu", "index", "uuid", "memory.total", "name"):
        if visible is None or any(index == one or uuid.startswith(one) or one.startswith("MIG") for one in wanted):
            # A GPU that shares the host's memory reports none of its own.
            memory = smi.mib_to_bytes(mib) or psutil.virtual_memory().total
            gpus.append(Machine("cuda", name, memory / GIB))
    return gpus
