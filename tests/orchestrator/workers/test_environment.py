"""What a worker's libraries are told as they start, and what a worker says about its machine."""

import json
import os
import platform
import subprocess
import sys

import psutil
import pytest
import torch

from orchestrator.workers import environment
from orchestrator.workers.environment import worker_environment
from tests.support import fake_nvidia_smi, finesweep, write_spec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups, WSL and libgomp are Linux's")


@pytest.mark.parametrize(
    ("kernel", "given", "expected"),
    [
        ("6.8.0-45-generic", {}, "expandable_segments:True"),
        ("5.15.167.4-microsoft-standard-WSL2", {}, None),
        ("6.8.0-45-generic", {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, None),
        ("6.8.0-45-generic", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64"),
    ],
)
def test_expandable_segments_are_left_off_under_wsl2(kernel, given, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: kernel)
    monkeypatch.setattr(environment, "_WSL_GPU", tmp_path / "absent")
    assert worker_environment(given).get("PYTORCH_ALLOC_CONF") == expected


V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "given", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, {}, "2"),
        ("0::/", {"cpu.max": "50000 100000\n"}, {}, "1"),
        ("0::/", {"cpu.max": "max 100000\n"}, {}, None),
        ("0::/", {"cpu.max": "6400000 100000\n"}, {}, None),
        ("0::/", {"cpu.max": "200000 100000\n"}, {"OMP_NUM_THREADS": "8"}, "8"),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000\n", "pod/job/cpu.max": "800000 100000\n"}, {}, "3"),
        ("4:memory:/a\n3:cpu,cpuacct:/docker/1f\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, {}, "4"),
        ("3:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, {}, None),
    ],
)
def test_threads_keep_to_the_cpu_quota(groups, files, given, expected, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(environment, "_CGROUPS", tmp_path)
    monkeypatch.setattr(environment, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(64)))
    assert worker_environment(given).get("OMP_NUM_THREADS") == expected


def spin_count(given):
    """As the OpenMP runtime that PyTorch loads reports it."""
    library = next((m.path for m in psutil.Process().memory_maps() if "libgomp" in m.path), None)
    if not library:
        pytest.skip("this PyTorch uses another OpenMP runtime")
    command = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library]
    printed = subprocess.run(command, env=given | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True).stderr
    return int(printed.partition("GOMP_SPINCOUNT = '")[2].partition("'")[0])


def test_openmp_spins_briefly_unless_the_user_has_chosen():
    assert 0 < spin_count(worker_environment({})) <= spin_count({}) / 50
    assert spin_count(worker_environment({"OMP_WAIT_POLICY": "ACTIVE"})) > spin_count({})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch that cannot use a card")
def test_doctor_says_why_the_card_is_not_used(tmp_path, basics):
    fake_nvidia_smi(tmp_path, "Tesla T4", "7.5", "470.82")
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = finesweep("doctor", write_spec(tmp_path / "a.yaml", basics), "--json", env=os.environ | path)
    (notice,) = json.loads(done.stdout)["notices"]
    assert "cannot use the Tesla T4" in notice
    assert "Install NVIDIA driver 580" in notice
    assert "cannot use the Tesla T4" in done.stderr


def test_run_says_it_once(sweeps, warm_pool, monkeypatch):
    worker = warm_pool.first()
    monkeypatch.setattr(worker, "device", worker.ready().model_copy(update={"notices": ("Install a driver",)}))
    sweeps.run({"space.adapter.rank": [2, 4], "search.sampler": "grid", "train.steps": 1})
    assert sweeps.output.count("Install a driver") == 1


@pytest.mark.parametrize(("compiler", "disabled"), [(True, None), (False, "1")])
def test_with_no_c_compiler_pytorch_is_told_to_compile_nothing(tmp_path, monkeypatch, compiler, disabled):
    (tmp_path / "Python.h").touch()
    if compiler:
        (tmp_path / "gcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    assert worker_environment({}).get("TORCH_DISABLE_NATIVE_JIT") == disabled
