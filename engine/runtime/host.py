"""What can be known of this machine without torch."""

import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

from engine.facts import Device

_LIBRARIES = ("finesweep", "torch", "transformers", "peft", "bitsandbytes", "accelerate")
# The drivers of NVIDIA, AMD, WSL2 and Jetsons.
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")


def describe_host() -> Device:
    host_memory = _host_memory()
    return Device(
        backend="cpu",
        name=_processor(),
        memory=host_memory,
        host_memory=host_memory,
        resident=psutil.Process().memory_info().rss,
        host=platform.node(),
        versions=_versions(),
    )


def may_have_gpu() -> bool:
    has_driver = shutil.which("nvidia-smi") or any(Path(file).exists() for file in _GPU_FILES)
    return bool(has_driver) or platform.system() == "Darwin"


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
    return versions | {"python": platform.python_version()}
