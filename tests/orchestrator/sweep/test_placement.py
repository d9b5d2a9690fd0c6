from types import SimpleNamespace

import pytest

from engine import protocol
from engine.config import TrialConfig, nest
from engine.facts import Device
from engine.failures.modes import Failure
from engine.units import GIB
from orchestrator.sweep.placement import Placement
from orchestrator.workers.dask.remote import RemoteWorker


def card(name, gib, host_gib=64):
    return Device(backend="cuda", name=name, memory=int(gib * GIB), host_memory=host_gib * GIB)


def failed(mode, settings=()):
    config = TrialConfig.model_validate(nest({"model.name": "any", "data.train": "any.jsonl"} | dict(settings)))
    return SimpleNamespace(
        number=0, config=config, failure=Failure(mode=mode, phase="train", step=1, evidence="", remedy="")
    )


@pytest.mark.parametrize(
    ("mode", "settings", "other", "suits"),
    [
        ("oom_device", {}, card("A100", 80), True),
        ("oom_device", {}, card("A10", 24.1), False),
        ("oom_device", {}, card("T4", 16), False),
        ("oom_device", {"limits.memory": "20GiB"}, card("A100", 80), False),
        ("oom_device", {}, card("L4", 24, host_gib=256), False),
        ("oom_host", {}, card("L4", 24, host_gib=256), True),
        ("oom_host", {}, card("L4", 24), False),
        ("unsupported", {}, card("T4", 16), True),
        ("unsupported", {}, card("L4", 24), False),
    ],
)
def test_only_a_device_that_might_do_better_gets_an_offer(mode, settings, other, suits):
    offers, trial, first = Placement(), failed(mode, settings), card("L4", 24)
    assert offers.refused(trial, first)
    assert offers.suits(trial, other) == suits
    assert offers.final_failure(trial, [first, other]) == (None if suits else trial.failure)


def test_a_worker_that_is_starting_is_waited_for():
    offers, trial = Placement(), failed("oom_device")
    offers.refused(trial, card("L4", 24))
    assert offers.final_failure(trial, [card("L4", 24), None]) is None


def test_a_failure_of_the_settings_is_not_offered():
    assert not Placement().refused(failed("nonfinite"), card("L4", 24))


@pytest.mark.parametrize(("limit", "gib"), [(None, 1.5), ("4GiB", 1.5), ("1GiB", 1)])
def test_a_workers_memory_cap_holds_its_jobs(limit, gib):
    calls = []
    scheduler = SimpleNamespace(check=lambda: None, run=lambda *call: calls.append(call))
    worker = RemoteWorker(scheduler, "", {"name": "capped", "resources": {"finesweep-memory-gib": 1.5}}, print)
    config, file = failed("oom_host", {"limits.memory": limit}).config, protocol.DataFile(path="", digest="")
    worker.send(protocol.Train(config=config, plan=protocol.Plan(micro_batch_size=1), train=file, held_out=None))
    (line,) = calls[0][-1]
    assert protocol.decode(line).config.limits.memory_bytes == gib * GIB
