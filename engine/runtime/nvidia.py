"""Which GPUs PyTorch can use, and for the others, why not and what to install."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from engine.runtime import smi

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_AMD = "0x1002"
# Display controllers, and accelerators such as the MI300.
_GPU_CLASSES = ("0x03", "0x12")
_INSTRUCTIONS = "https://pytorch.org/get-started/locally/"
_AMD_UNUSED = (
    "This machine has an AMD GPU that PyTorch cannot use, so trials run on the CPU. PyTorch's build for ROCm may "
    f"support it (see {_INSTRUCTIONS}); finesweep has not been tested with that"
)
_AMD_UNTESTED = "finesweep has not been tested on AMD GPUs, and uses neither FlashAttention nor graphs on them"
# The oldest driver that each major version of CUDA runs on.
_DRIVERS = {12: 525, 13: 580}
# PyTorch's builds, the preferred one first, with the oldest and newest compute capability that each has kernels for.
_BUILDS = {(13, 0): (7.5, 12.9), (12, 6): (5.0, 9.9)}


class Card(NamedTuple):
    name: str
    driver: str
    capability: float | None
    """Old drivers do not say."""


def driver() -> str:
    return smi.of_first_gpu("driver_version")


def _first_card() -> Card | None:
    name = smi.of_first_gpu("name")
    if not name:
        return None
    capability = re.fullmatch(r"\d+\.\d+", smi.of_first_gpu("compute_cap"))
    return Card(name, driver(), float(capability[0]) if capability else None)


def _has_kernels(index: int) -> bool:
    """Return whether this PyTorch build has kernels for the GPU.

    Machine code runs on later GPUs of its own generation, and PTX on all later GPUs.
    """
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(index)
    # AMD's GPUs also go by "cuda", and their kernels by other names.
    return not built or any(
        int(code) <= 10 * major + minor and (kind == "compute" or int(code) // 10 == major) for kind, code in built
    )


def usable() -> tuple[int, ...]:
    """Return the GPUs that PyTorch can use. `device_count` also counts those with too old a driver, or no kernels."""
    if torch.cuda.is_available():
        return tuple(filter(_has_kernels, range(torch.cuda.device_count())))
    return ()


def _is_too_old(version: str, cuda: int) -> bool:
    major = version.partition(".")[0]
    return major.isdigit() and int(major) < _DRIVERS.get(cuda, 0)


def _what_to_install(card: Card) -> str:
    builds = [build for build, (low, high) in _BUILDS.items() if low <= (card.capability or low) <= high]
    if not builds:
        return f"See {_INSTRUCTIONS} for whether any build supports this GPU"
    major, minor = next((build for build in builds if not _is_too_old(card.driver, build[0])), builds[0])
    wanted = [f"NVIDIA driver {_DRIVERS[major]} or newer"] * _is_too_old(card.driver, major)
    if torch.version.cuda != f"{major}.{minor}" or not wanted:
        wanted.append(f"PyTorch's build for CUDA {major}.{minor} (cu{major}{minor}; see {_INSTRUCTIONS})")
    return f"Install {', and '.join(wanted)}"


def _is_on_the_bus(vendor: str) -> bool:
    return any(
        (folder / "vendor").read_text().startswith(vendor) and (folder / "class").read_text().startswith(_GPU_CLASSES)
        for folder in _PCI_DEVICES.glob("*")
    )


def _without_a_driver() -> list[str]:
    if not _is_on_the_bus(_NVIDIA):
        return [_AMD_UNUSED] if _is_on_the_bus(_AMD) else []
    complaint = smi.complaint()
    if complaint:
        said = f"nvidia-smi says: {complaint}"
    else:
        said = "no driver answers"
    return [
        f"PyTorch cannot use this machine's NVIDIA GPU: {said}. Install NVIDIA's driver and restart the machine; "
        "start a container with `--gpus all`"
        + ("" if torch.version.cuda else ". PyTorch must also be a build for CUDA")
    ]


def _why_none_is_seen(card: Card) -> str:
    cuda = torch.version.cuda
    if not cuda:
        return f"this PyTorch is built without CUDA. {_what_to_install(card)}"
    if _is_too_old(card.driver, int(cuda.partition(".")[0])):
        return f"driver {card.driver} is too old for this PyTorch's CUDA {cuda}. {_what_to_install(card)}"
    if not torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            return f"CUDA_VISIBLE_DEVICES={visible!r} hides it. Unset that to use it"
    try:
        torch.cuda.init()
        said = "it reports no device"
    except (RuntimeError, AssertionError) as error:
        said = str(error).strip().partition("\n")[0].rstrip(".")
    return f"CUDA does not start ({said}). Restart the machine, or install NVIDIA's driver again"


def problems() -> list[str]:
    """Return a sentence or two about each kind of GPU that is here and that PyTorch cannot use."""
    if not torch.cuda.is_available():
        card = _first_card()
        if card:
            return [f"PyTorch cannot use the {card.name}: {_why_none_is_seen(card)}"]
        return _without_a_driver()
    found = [_AMD_UNTESTED] if torch.version.hip else []
    for index in sorted(set(range(torch.cuda.device_count())) - set(usable())):
        major, minor = torch.cuda.get_device_capability(index)
        card = Card(torch.cuda.get_device_name(index), driver(), float(f"{major}.{minor}"))
        found.append(
            f"PyTorch cannot use the {card.name}: this build, for CUDA {torch.version.cuda}, has no kernels for "
            f"compute capability {card.capability}. {_what_to_install(card)}"
        )
    return list(dict.fromkeys(found))
