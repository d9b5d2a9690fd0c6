"""What this device is and can do."""

import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import psutil
import torch

from engine.errors import InputError
from engine.facts import Device
from engine.planning.sizes import CUDA_CONTEXT_BYTES
from engine.runtime import nvidia

_LIBRARIES = ("finesweep", "torch", "transformers", "peft", "bitsandbytes", "accelerate")
_OLD_MPS = (
    "On MPS, half-precision attention sees future tokens before PyTorch 2.13, so only fp32 trains here. "
    "Install torch 2.13 or newer"
)


def choose(name: str) -> torch.device:
    cards = [f"cuda:{index}" for index in nvidia.usable()]
    available = [*cards, *["mps"] * torch.backends.mps.is_available(), "cpu"]
    name = {"auto": available[0], "cuda": next(iter(cards), "cuda:0")}.get(name, name)
    if name not in available:
        reasons = nvidia.problems() if name.startswith("cuda") else []
        raise InputError(". ".join([f"there is no device {name!r} here; there is {', '.join(available)}", *reasons]))
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def describe(device: torch.device) -> Device:
    host_memory = _host_memory()
    cpu = Device(
        backend="cpu",
        name=_processor(),
        memory=host_memory,
        host_memory=host_memory,
        resident=psutil.Process().memory_info().rss,
        capability=torch.backends.cpu.get_cpu_capability(),
        host=platform.node(),
        gpus=nvidia.usable(),
        notices=tuple(nvidia.problems()),
        versions=_versions(),
    )
    if device.type == "cpu":
        return cpu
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
        card = torch.cuda.get_device_properties(device)
        found = {
            "memory": card.total_memory - CUDA_CONTEXT_BYTES,
            "capability": f"{card.major}.{card.minor}",
            "driver": nvidia.driver(),
            "native_bf16": torch.cuda.is_bf16_supported(including_emulation=False),
            "flash_attention": card.major >= 8 and torch.backends.cuda.is_flash_attention_available(),
            "name": card.name,
            "uuid": str(card.uuid),
        }
    return cpu.model_copy(update=found | {"backend": device.type, "resident": 0})


def _host_memory() -> int:
    """Return the machine's RAM, or a container's share of it."""
    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0].strip()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    return " ".join((name or _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()).split())


def _versions() -> dict[str, str]:
    versions = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return (
        versions | {"python": platform.python_version()} | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
    )
