"""Sweeps on a machine with several GPUs, which other people use too.

Real workers train on the CPU. Only what they say of their device, and their running out of memory, is made up.
"""

import threading
from dataclasses import dataclass, field

import pytest

from engine import protocol
from engine.errors import OutsideError
from engine.facts import Device
from engine.failures.modes import Finding
from engine.units import GIB
from orchestrator.runners.engine.preflight import _common_precision
from orchestrator.workers import local, local_pool
from orchestrator.workers.local import LocalWorker

pytestmark = pytest.mark.e2e

GRID = {"search.sampler": "grid", "search.pruner": "none", "space.seed": [0, 1, 2], "model.precision": "fp32"}
REAL_POOL = local_pool.LocalPool


@dataclass
class Machine:
    gpus: int = 2
    taken: dict = field(default_factory=dict)
    broken: set = field(default_factory=set)
    runs_out: object = lambda indices, plan: False
    trained_on: list = field(default_factory=list)

    def device(self, name):
        if name == "auto":
            indices = [index for index in range(self.gpus) if self.taken.get(index, 0) < 12 * GIB] or [0]
        else:
            indices = [int(each.removeprefix("cuda:")) for each in name.split(",")]
        taken = [self.taken.get(index, 0) for index in indices]
        memory, *peers = (max(1, 23 * GIB - held) for held in taken)
        known = {"gpus": tuple(range(self.gpus)), "indices": indices, "taken": taken, "holders": "python, pid 7"}
        return Device(backend="cuda", name="L4", memory=memory, peers=peers, host_memory=64 * GIB, **known)


@pytest.fixture
def machine(sweeps, warm_pool, monkeypatch):
    """Every GPU's worker hands its jobs to the one warm process, in turn."""
    made_up, real, turn = Machine(), warm_pool.first(), threading.Lock()
    real.ready()
    receive, submit = LocalWorker.receive, LocalWorker.submit

    def fake_receive(self, timeout):
        if self is real:
            return receive(self, timeout)
        if self._ready:
            return None
        if self.name in made_up.broken:
            return protocol.Failed(finding=Finding("crash", "ECC error"), phase="load", step=0, cause="error")
        return protocol.Ready(device=made_up.device(self.name))

    def fake_submit(self, job):
        indices = self.ready().indices
        if isinstance(job, protocol.Train):
            if made_up.runs_out(indices, job.plan):
                self.stop()
                taken = [made_up.taken.get(index, 0) for index in indices]
                finding = Finding("oom_device", "CUDA out of memory")
                yield protocol.Failed(finding=finding, phase="load", step=0, cause="error", taken=taken)
                return
            made_up.trained_on.append(indices[: job.plan.devices])
            job = job.model_copy(update={"plan": job.plan.model_copy(update={"layers": ()})})
        with turn:
            for message in submit(real, job):
                if isinstance(message, protocol.Trained):
                    kept = self._scratch / f"adapter-{job.attempt}"
                    real.fetch(message.adapter, kept)
                    message = message.model_copy(update={"adapter": str(kept)})
                if isinstance(message, protocol.Result):
                    break
                yield message
        yield message

    for kind in (local_pool._FirstWorker, local_pool._OptionalWorker):
        monkeypatch.setattr(kind, "launch", lambda _: None)
        monkeypatch.setattr(kind, "send", lambda _, message: real.send(message))
        monkeypatch.setattr(kind, "receive", fake_receive)
        monkeypatch.setattr(kind, "submit", fake_submit)
    monkeypatch.setattr(local_pool, "LocalPool", REAL_POOL)
    return made_up


def states(trials):
    return [trial.state for trial in trials]


def test_gpus_that_are_too_full_or_do_not_start_are_left_out(sweeps, machine):
    machine.gpus, machine.taken, machine.broken = 3, {0: 20 * GIB}, {"cuda:2"}
    assert states(sweeps.run(GRID)) == ["complete"] * 3
    assert set(machine.trained_on) == {(1,)}
    assert "cuda:0 is left out: other processes hold 20.00 GiB of cuda:0 (python, pid 7)" in sweeps.output
    assert "cuda:2 is left out" in sweeps.output and "ECC error" in sweeps.output


def test_an_oom_that_another_process_caused_costs_no_trial_and_teaches_nothing(sweeps, machine):
    def neighbour_arrives(indices, _):
        if indices == (1,):
            machine.taken[1] = 22 * GIB
        return indices == (1,)

    machine.runs_out = neighbour_arrives
    trials = sweeps.run(GRID)
    assert states(trials) == ["complete"] * 3
    assert machine.taken and "another process has taken memory on cuda:1" in sweeps.output
    assert len({attempt.plan for trial in trials for attempt in trial.attempts}) == 1


def test_the_only_gpu_being_full_stops_the_sweep_and_costs_no_trial(sweeps, machine):
    machine.gpus, machine.taken = 1, {0: 23 * GIB}
    with pytest.raises(OutsideError, match="python, pid 7"):
        sweeps.run(GRID)
    machine.taken = {}
    assert states(sweeps.run(GRID)) == ["complete"] * 3


@pytest.mark.parametrize("wanted", ["auto", 2])
def test_eight_gpus_at_two_a_trial_run_four_trials_at_once(sweeps, machine, wanted):
    machine.gpus, machine.runs_out = 8, lambda _, plan: plan.devices < 2
    trials = sweeps.run(GRID | {"space.seed": list(range(8)), "execution.devices_per_trial": wanted})
    assert states(trials) == ["complete"] * 8
    assert set(machine.trained_on) == {(0, 1), (2, 3), (4, 5), (6, 7)}


def test_a_gpu_without_bf16_decides_the_precision():
    a100 = Device(backend="cuda", name="A100", memory=1, host_memory=1, native_bf16=True)
    t4 = a100.model_copy(update={"native_bf16": False})
    assert (_common_precision(a100, [a100]), _common_precision(a100, [a100, t4])) == ("bf16", "fp16")


def test_a_worker_starts_again_without_expandable_segments_if_they_are_refused(tmp_path, monkeypatch):
    """The interpreter is replaced by a script that fails as a virtual GPU's first allocation does."""
    ready = protocol.encode(protocol.Ready(device=Device(backend="cuda", name="A10-4Q", memory=1, host_memory=1)))
    (tmp_path / "ready").write_text(ready)
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\nif [ -n "$PYTORCH_ALLOC_CONF" ]; then\n'
        "echo 'RuntimeError: CUDA driver error: operation not supported' >&2; exit 1; fi\n"
        f"cat {tmp_path}/ready; cat\n"
    )
    python.chmod(0o755)
    monkeypatch.setattr(local.sys, "executable", str(python))
    worker = LocalWorker("cuda:0", tmp_path, tmp_path)
    assert worker.ready().name == "A10-4Q"
    worker.close()
