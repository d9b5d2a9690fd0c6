"""Machines that we do not have: an NVIDIA card out of PyTorch's reach, and a Mac."""

import importlib
import platform
import sys
import types

import pytest
import torch
from torch.torch_version import TorchVersion

from engine.errors import InputError
from engine.model import libraries
from engine.model.base import Base
from engine.planning.applicability import inert, unsupported
from engine.runtime import hardware, nvidia
from engine.units import GIB
from tests.engine import plain
from tests.support import fake_nvidia_smi

T4, V100, RTX_5090 = ("Tesla T4", "7.5"), ("Tesla V100", "7.0"), ("RTX 5090", "12.0")
# What `get_arch_list` gives in PyTorch's builds.
KERNELS = {"13.0": (75, 80, 86, 90, 100, 120), "12.6": (50, 60, 70, 75, 80, 86, 90), None: ()}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "_PCI_DEVICES", tmp_path / "bus")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def equip(cards=(), driver="580.65", cuda=None, starts=False, counted=True):
        def capability(index):
            return tuple(map(int, cards[index][1].split(".")))

        def init():
            raise RuntimeError("CUDA unknown error.\nMore")

        if cards:
            fake_nvidia_smi(tmp_path, *cards[0], driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for name, function in {
            "is_available": lambda: starts,
            "device_count": lambda: len(cards) * bool(cuda and counted),
            "get_arch_list": lambda: [f"sm_{code}" for code in KERNELS[cuda]],
            "get_device_capability": capability,
            "get_device_name": lambda index: cards[index][0],
            "set_device": lambda _: None,
            "init": init,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    return equip


@pytest.mark.parametrize(
    ("card", "setup", "why", "install"),
    [
        (T4, {}, "built without CUDA", "Install PyTorch's build for CUDA 13.0"),
        (V100, {}, "built without CUDA", "Install PyTorch's build for CUDA 12.6"),
        (T4, {"cuda": "13.0", "driver": "550.54"}, "550.54 is too old", "Install PyTorch's build for CUDA 12.6"),
        (T4, {"cuda": "13.0", "driver": "470.82"}, "470.82 is too old", "Install NVIDIA driver 580 or newer"),
        (RTX_5090, {"cuda": "13.0", "driver": "570.1"}, "too old", "Install NVIDIA driver 580 or newer"),
        (V100, {"cuda": "13.0", "starts": True}, "no kernels for compute capability 7.0", "build for CUDA 12.6"),
        (RTX_5090, {"cuda": "12.6", "starts": True}, "no kernels for compute capability 12.0", "build for CUDA 13.0"),
        (("Tesla K80", "3.7"), {"driver": "470.82"}, "built without CUDA", "whether any build supports this GPU"),
        (T4, {"cuda": "13.0"}, "does not start (CUDA unknown error)", "install NVIDIA's driver again"),
    ],
)
def test_an_unusable_card_is_named_with_the_reason_and_what_to_install(machine, card, setup, why, install):
    machine([card], **setup)
    device = hardware.describe(*hardware.choose("auto"))
    (notice,) = device.notices
    assert (device.backend, device.gpus) == ("cpu", ())
    assert all(part in notice for part in (card[0], why, install)), notice
    with pytest.raises(InputError) as raised:
        hardware.choose("cuda")
    assert notice in str(raised.value)


def test_a_hidden_card_is_named(machine, monkeypatch):
    machine([T4], cuda="13.0", counted=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES='' hides it" in nvidia.problems()[0]


@pytest.mark.parametrize(
    ("vendor", "kind", "noticed"), [("0x10de", "0x030200", 1), ("0x10de", "0x040300", 0), ("0x8086", "0x030000", 0)]
)
def test_a_card_with_no_driver_is_found_on_the_bus(machine, tmp_path, vendor, kind, noticed):
    machine()
    (slot := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
    (slot / "vendor").write_text(f"{vendor}\n")
    (slot / "class").write_text(f"{kind}\n")
    assert ["Install NVIDIA's driver" in problem for problem in nvidia.problems()] == [True] * noticed


def test_an_amd_gpu_that_goes_unused_is_named(machine, tmp_path):
    machine()
    (slot := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
    (slot / "vendor").write_text("0x1002\n")
    (slot / "class").write_text("0x120000\n")
    assert ["AMD GPU" in problem and "ROCm" in problem for problem in nvidia.problems()] == [True]


@pytest.fixture
def shared_machine(machine, tmp_path, monkeypatch):
    """A V100 that PyTorch has no kernels for, three L4s that are full, idle and a third taken, and a T4."""
    cards = [V100, *[("L4", "8.9")] * 3, T4]
    used = [0, 22, 0, 8, 0]
    machine(cards, cuda="13.0", starts=True)

    def properties(gpu):
        index = getattr(gpu, "index", gpu)
        major, minor = torch.cuda.get_device_capability(index)
        size = (16 if index == 4 else 24) * GIB
        return types.SimpleNamespace(
            name=cards[index][0], uuid=f"u{index}", total_memory=size, major=major, minor=minor
        )

    rows = "\\n".join(f"GPU-u{index}, {gib * 1024}" for index, gib in reversed(list(enumerate(used))))
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\ncase $1 in\n*memory.used) printf '{rows}\\n';;\n"
        "*apps*) echo 'GPU-u3, 4242, 8192, /opt/venv/bin/python';;\nesac\n"
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: ((23 - used[gpu.index]) * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(hardware, "_start", lambda _: None)


def test_a_worker_takes_the_roomiest_gpus_and_plans_by_what_is_free(shared_machine):
    assert nvidia.usable() == (1, 2, 3, 4)
    assert ["V100" in problem for problem in nvidia.problems()] == [True]
    device = hardware.describe(*hardware.choose("auto"))
    assert (device.indices, device.memories) == ((2, 3), (23 * GIB, 15 * GIB))
    assert device.describe_taken() == "other processes hold 8.00 GiB of cuda:3 (python, pid 4242, 8.00 GiB)"
    full = hardware.describe(*hardware.choose("cuda:1"))
    assert (full.memory, full.if_idle().memory, full.is_mostly_taken) == (GIB, 23 * GIB, True)


def test_a_gpu_that_does_not_start_is_passed_over(shared_machine, monkeypatch):
    def start(gpu):
        if gpu.index == 2:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(hardware, "_start", start)
    assert hardware.choose("auto") == [torch.device("cuda:3")]


@pytest.mark.parametrize(
    ("version", "leaks"), [("2.11.0", True), ("2.12.1", True), ("2.13.0", False), ("2.100", False)]
)
def test_half_precision_on_mps_needs_torch_2_13(version, leaks, tiny, machine, monkeypatch):
    config = plain.config_for(tiny, {"model.precision": "fp16"})
    base = plain.load_base(config)
    machine()
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**34)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
    mac, facts = hardware.describe(torch.device("mps")), base.model_info.facts
    assert (mac.default_precision == "fp32") == leaks
    assert bool(unsupported(config, facts, mac)) == leaks
    assert not unsupported(plain.config_for(tiny), facts, mac)
    assert any("Install torch 2.13" in notice for notice in inert(config, facts, mac, ())) == leaks
    if leaks:  # as when exporting or answering
        with pytest.raises(InputError, match="future tokens"):
            Base(base.model, base.model_info, mac)


def test_bitsandbytes_asks_the_hub_for_no_kernel_on_macos(monkeypatch):
    asked = []
    monkeypatch.setitem(sys.modules, "kernels", types.SimpleNamespace(get_kernel=lambda name, **_: asked.append(name)))
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.1", ("", "", ""), "arm64"))
    operations = importlib.import_module("bitsandbytes.backends.mps.ops")
    monkeypatch.setattr(operations, "_kernel_load_failed", False)  # on a Mac, it was imported before this test
    operations._get_kernel()
    assert len(asked) == 1, "bitsandbytes no longer fetches its kernel this way"
    importlib.reload(libraries)
    operations._get_kernel()
    assert len(asked) == 1
