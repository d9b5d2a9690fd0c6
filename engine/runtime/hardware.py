"""What this device is and can do."""

import platform
from typing import Any

import torch

from engine.errors import InputError
from engine.facts import Device
from engine.model.matmul import fastest_kernel
from engine.planning.sizes import CUDA_CONTEXT_BYTES
from engine.runtime import nvidia, sharing
from engine.runtime.host import describe_host
from engine.units import GIB

_OLD_MPS = (
    "On MPS, half-precision attention sees future tokens before PyTorch 2.13, so only fp32 trains here. "
    "Install torch 2.13 or newer"
)


def choose(name: str) -> list[torch.device]:
    """Return a worker's own device, then the GPUs that it may split a model over.

    `name` is one device, several GPUs joined by commas, or `auto`.
    """
    gpus = [f"cuda:{index}" for index in nvidia.usable()]
    available = [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    if name in ("auto", "cuda") and gpus:
        return _roomiest_gpus()
    names = {"auto": available[0], "cuda": "cuda:0"}.get(name, name).split(",")
    for each in names:
        if each not in available:
            reasons = nvidia.problems() if each.startswith("cuda") else []
            there_is = f"there is no device {each!r} here; there is {', '.join(available)}"
            raise InputError(". ".join([there_is, *reasons]))
    if len(names) > 1 and (len(set(names)) < len(names) or not set(names) <= set(gpus)):
        raise InputError(f"{name}: a model can only be split over different CUDA GPUs")
    devices = list(map(torch.device, names))
    if devices[0].type == "cuda":
        _start(devices[0])
    return devices


def _start(gpu: torch.device) -> None:
    """Use the GPU once, so that one that is broken, or refuses our allocator's settings, says so before any trial."""
    torch.cuda.set_device(gpu)
    torch.empty(1, device=gpu)


def _roomiest_gpus() -> list[torch.device]:
    """Return the GPU with the most free memory that starts, then those of its model that are at least half free."""
    properties = {index: torch.cuda.get_device_properties(index) for index in nvidia.usable()}
    free = {index: gpu.total_memory - sharing.taken_before_use(index) for index, gpu in properties.items()}
    first, *others = sorted(free, key=lambda index: -round(free[index] / GIB))
    while True:
        try:
            _start(torch.device("cuda", first))
            break
        except RuntimeError:
            if not others:
                raise
            first, *others = others
    alike = [index for index in others if properties[index].name == properties[first].name]
    peers = [index for index in alike if 2 * free[index] >= properties[index].total_memory]
    return [torch.device("cuda", index) for index in (first, *peers)]


def _gpu_facts(gpus: list[torch.device]) -> dict[str, Any]:
    properties = [torch.cuda.get_device_properties(gpu) for gpu in gpus]
    taken = [sharing.taken_now(gpus[0]), *(sharing.taken_before_use(gpu.index) for gpu in gpus[1:])]
    memories = []
    holders = []
    for gpu, each, held in zip(gpus, properties, taken, strict=True):
        memories.append(max(1, each.total_memory - CUDA_CONTEXT_BYTES - held))
        if held:
            holders += sharing.holders(gpu.index)
    own = properties[0]
    # ROCm calls its GPUs "cuda" too, and claims a capability of 8 or more for any recent one.
    has_flash_attention = not torch.version.hip and torch.backends.cuda.is_flash_attention_available()
    return {
        "memory": memories[0],
        "peers": tuple(memories[1:]),
        "indices": tuple(gpu.index for gpu in gpus),
        "taken": tuple(taken),
        "holders": "; ".join(holders),
        "capability": f"{own.major}.{own.minor}",
        "driver": nvidia.driver(),
        "native_bf16": torch.cuda.is_bf16_supported(including_emulation=False),
        "flash_attention": has_flash_attention and all(each.major >= 8 for each in properties),
        "name": own.name,
        "uuid": str(own.uuid),
    }


def describe(device: torch.device, *peers: torch.device) -> Device:
    host = describe_host()
    seen_by_torch = {
        "capability": torch.backends.cpu.get_cpu_capability(),
        "gpus": nvidia.usable(),
        "notices": tuple(nvidia.problems()),
        "versions": host.versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {}),
    }
    cpu = host.model_copy(update=seen_by_torch)
    if device.type == "cpu":
        return cpu.model_copy(update={"kernel": fastest_kernel()})
    if device.type == "mps":
        leaks = torch.__version__ < "2.13"  # PyTorch's version compares as a version, not as text
        found = {
            "memory": torch.mps.recommended_max_memory(),
            "capability": "Metal",
            "driver": f"macOS {platform.mac_ver()[0]}",
            "native_bf16": torch.backends.mps.is_macos_or_newer(14, 0) and "M1" not in cpu.name,
            "name": f"{cpu.name} (MPS)",
            "half_attention_leaks": leaks,
            "uuid": "mps",  # a Mac has one
            "notices": (_OLD_MPS,) if leaks else (),
        }
    else:
        found = _gpu_facts([device, *peers])
    return cpu.model_copy(update=found | {"backend": device.type, "resident": 0})
