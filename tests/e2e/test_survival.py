"""The command, stopped in every way."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from benchmarks.kills import check_store
from orchestrator.store.ledger import read_trials
from orchestrator.store.store import Store
from tests.support import COMMAND, finesweep, wait_for, write_spec

GRID = {"search.sampler": "grid", "search.pruner": "none", "space.seed": [0, 1, 2], "train.steps": 40}


def start(spec, store):
    return subprocess.Popen(
        [*COMMAND, "run", spec, "--store", store], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def stop_at(process, words, number):
    assert any(words in line for line in process.stdout)
    workers = psutil.Process(process.pid).children()
    assert workers
    process.send_signal(number)
    printed, errors = process.communicate(timeout=60)
    assert ("To resume, run it again." in printed) == (number != signal.SIGKILL)
    wait_for(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers), 30)
    assert errors.strip() == ""
    return process.returncode


def test_a_sweep_survives_kill_and_sigterm_beside_another_on_the_same_store(sweeps, basics):
    settings = basics | GRID | {"execution.save_every": "0.05s"}
    spec, store = write_spec(sweeps.folder / "stopped.yaml", settings), sweeps.store
    process = start(spec, store.root)
    assert stop_at(process, "Trial 1: step 10", signal.SIGKILL) == -signal.SIGKILL
    assert [trial.state for trial in read_trials(store, "stopped")] == ["complete", "interrupted"]
    assert stop_at(start(spec, store.root), "Trial 2: step 10", signal.SIGTERM) == 130
    assert sweeps.mlflow.get_run(read_trials(store, "stopped")[2].run_id).info.status == "KILLED"

    process = start(spec, store.root)
    assert any("Resuming stopped: 2 of 3" in line for line in process.stdout)
    undisturbed = sweeps.run(settings)
    printed, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    assert re.search(r"finesweep export stopped --trial \d --out adapter", printed)
    check_store(store, "stopped", read_trials(store, "stopped"), undisturbed)


def test_a_half_built_database_is_built_again(sweeps):
    sweeps.store.optuna_db.unlink()
    (sweeps.store.root / ".optuna.db.partial").write_text("cut short")
    assert [trial.state for trial in sweeps.run()] == ["complete"]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", disk]).returncode:
        pytest.skip("cannot mount a small disk")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_a_full_disk_stops_the_sweep_and_it_resumes(small_disk, sweeps, basics):
    spec = write_spec(sweeps.folder / "full.yaml", basics | GRID)
    process = start(spec, small_disk)
    assert any("Trial 1: step 10" in line for line in process.stdout)
    with pytest.raises(OSError, match="No space"), (small_disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**20))
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, errors[:23], errors.count("\n")) == (1, "error: the disk is full", 1)
    (small_disk / "filler").unlink()
    finesweep("run", spec, "--store", small_disk)
    store = Store(small_disk)
    check_store(store, "full", read_trials(store, "full"), sweeps.run(GRID))
