"""A worker that only runs the user's program has no torch, and so no CUDA context."""

import os
import sys
import time

import psutil
import pytest

from engine import protocol
from engine.errors import InputError
from orchestrator.spec.loading import load_spec
from orchestrator.workers.local import LocalWorker

pytestmark = [pytest.mark.e2e, pytest.mark.skipif(sys.platform != "linux", reason="reads a process's libraries")]

# Stands in for the part of the engine that needs torch and a GPU, and notes the process that uses it.
STAND_IN = """
import os, sys, types
from engine.errors import InputError
from engine.facts import Device

def choose(name):
    if name == "cuda:7":
        raise InputError("there is no device")
    open(os.environ["LOOKED"], "w").write(str(os.getpid()))
    return []

hardware = sys.modules["engine.runtime.hardware"] = types.ModuleType("hardware")
hardware.choose = choose
hardware.describe = lambda: Device(backend="cuda", name="made up", memory=1, host_memory=1, indices=(1,))
"""


def has_torch(worker):
    return any("libtorch" in region.path for region in psutil.Process(worker._process.pid).memory_maps())


def seen_gpus(worker, folder):
    program = "import os; open('gpus', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])"
    config = load_spec({"command.run": [sys.executable, "-c", program], "command.folder": str(folder)})
    (folder / "trial").mkdir()
    job = protocol.RunCommand(
        config=config,
        folder=str(folder / "trial"),
        objective="x",
        needs_evaluation=False,
        wants_answers=False,
        run_started=time.time(),
    )
    worker.ask(job, protocol.Trained)
    return (folder / "gpus").read_text()


def test_the_process_that_looked_at_the_gpu_has_ended_before_the_program_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "LOOKED": str(tmp_path / "pid"), "CUDA_VISIBLE_DEVICES": "4,6"}
    worker, missing = (LocalWorker(name, tmp_path, tmp_path, env) for name in ("cuda:1", "cuda:7"))
    worker.only_commands = missing.only_commands = True
    try:
        assert worker.ready().name == "made up"
        assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
        assert seen_gpus(worker, tmp_path) == "6" and not has_torch(worker)
        with pytest.raises(InputError, match="no device"):
            missing.ready()
    finally:
        worker.close()
        missing.close()


def test_a_worker_changes_its_process_for_an_engines_job_and_gives_its_gpu_up_for_a_command(tmp_path):
    worker = LocalWorker("cpu", tmp_path, tmp_path)
    worker.only_commands = True
    try:
        worker.ask(protocol.MakeTinyModel(), protocol.Made)
        assert has_torch(worker)
        worker.device = worker.device.model_copy(update={"backend": "cuda"})
        seen_gpus(worker, tmp_path)
        assert not has_torch(worker)
    finally:
        worker.close()
