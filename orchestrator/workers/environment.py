"""The environment variables of a worker process, which its libraries read once, as they start."""

import json
import math
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

import engine

# Not for the engine, nor for a model's remote code.
_WITHHELD = ("MLFLOW_TRACKING_",)
# An OpenMP thread that waits for another spins before it sleeps, by default for many milliseconds. If the other has
# lost its core to a busy neighbour, every small operation then costs that long. GNU's runtime counts turns of its loop,
# and these are enough to bridge the gap between two operations. LLVM's and Intel's count milliseconds.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}
# oneDNN and PyTorch's wrapper of it each keep code for the last 1,024 shapes, which comes to over a GiB, since nearly
# every micro-batch has new ones. These sizes hold the shapes of one micro-batch.
_FEW_ONEDNN_SHAPES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_WSL_GPU = Path("/dev/dxg")


def _quotas() -> Iterator[float]:
    """Yield the quotas in cores, of this process's control groups and of those above them."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        root = _CGROUPS / "cpu" if controllers else _CGROUPS
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container may be told its group's name on the host, yet see that group as the root.
        group = Path(name.lstrip("/"))
        for folder in (root / part for part in (group, *group.parents)):
            if os.access(folder / files[0], os.R_OK):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota.isdigit():
                    yield int(quota) / int(period)


def _threads(given: Mapping[str, str]) -> dict[str, str]:
    """Return the OpenMP settings: brief spinning, and no more threads than a container's CPU quota.

    PyTorch starts a thread for each of the machine's cores, however few of them a container may keep busy.
    """
    if given.keys() & {"OMP_WAIT_POLICY", *_BRIEF_SPINNING}:
        chosen = {}
    else:
        chosen = dict(_BRIEF_SPINNING)
    quota = min(_quotas(), default=None)
    if quota:
        cores = psutil.cpu_count(logical=False) or math.inf
        if math.ceil(quota) < min(cores, len(psutil.Process().cpu_affinity() or ())):
            chosen["OMP_NUM_THREADS"] = str(math.ceil(quota))
    return chosen


def _allocator(given: Mapping[str, str]) -> dict[str, str]:
    """Ask for expandable segments, which suit micro-batches that vary in size. WSL2's driver cannot map them."""
    in_wsl = "microsoft" in platform.release().lower() or _WSL_GPU.exists()
    if sys.platform != "linux" or in_wsl or "PYTORCH_CUDA_ALLOC_CONF" in given:
        return {}
    return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def _without_a_compiler() -> dict[str, str]:
    """Turn off PyTorch's use of Triton if there is no C compiler or no Python headers, which Triton needs.

    From 2.13, PyTorch sends some ordinary CUDA operations to it.
    """
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang")))
    if has_compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return {}
    return {"TORCH_DISABLE_NATIVE_JIT": "1"}


def worker_environment(inherited: Mapping[str, str], expandable: bool = True) -> dict[str, str]:
    """Return a worker's environment. What the user has set for threads or for the allocator stays as it is."""
    environment = {name: value for name, value in inherited.items() if not name.startswith(_WITHHELD)}
    # The worker runs in another folder, and must find this `engine` whatever else is on the path.
    given = [os.path.abspath(path) for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    root = Path(engine.__file__).parent.parent
    if given or root.name not in ("site-packages", "dist-packages"):
        environment["PYTHONPATH"] = os.pathsep.join([str(root), *given])
    allocator = _allocator(inherited) if expandable else {}
    output = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "TQDM_DISABLE": "1"}
    chosen = _threads(inherited) | _FEW_ONEDNN_SHAPES | allocator | _without_a_compiler() | environment | output
    changed = {name: inherited.get(name) for name, value in chosen.items() if inherited.get(name) != value}
    return chosen | engine.QUIET | {engine.AS_INHERITED: json.dumps(changed)}
