"""`import finesweep`."""

import json
import pickle
import signal
import subprocess
import sys

import psutil
import pytest

import finesweep
from engine.config import nest
from finesweep.cli import app
from tests.support import ROOT, wait_for

HOST = """
import contextlib, io, json, logging, os, sys, time
from concurrent.futures import ThreadPoolExecutor
import mlflow, optuna


def state():
    levels = [logging.getLogger(name).level for name in ("mlflow", "optuna", "urllib3")]
    environment = {name: value for name, value in os.environ.items() if name != "MINE"}
    return environment, mlflow.get_tracking_uri(), mlflow.get_registry_uri(), list(sys.path), levels


def count(answers, references):
    return len(answers)


mlflow.set_tracking_uri("sqlite:///own.db")
del os.environ["MLFLOW_TRACKING_URI"], os.environ["USE_HUB_KERNELS"]
before = state()
import finesweep

spec = finesweep.load_spec(json.loads(sys.argv[1]), {"search.objective": "__main__:count"})
with ThreadPoolExecutor() as pool, contextlib.redirect_stdout(io.StringIO()) as printed:
    calls = [pool.submit(finesweep.run, spec), pool.submit(finesweep.trials, "other", "elsewhere")]
    time.sleep(0.5)
    os.environ["MINE"] = "set meanwhile"
    while not all(call.done() for call in calls):
        assert state() == before
        time.sleep(0.005)
(trial,) = calls[0].result()
assert trial["metrics"]["__main__:count"] == 8 and "Trial 0 complete" in printed.getvalue()
assert isinstance(calls[1].exception(), finesweep.InputError) and "no sweep 'other'" in str(calls[1].exception())

asked = []
found = finesweep.evaluate("sweep", spec.data.train, metrics={"mine": lambda a, r: asked.append(r) or 0.5})
assert found["metrics"]["mine"]["adapter"] == 0.5 and asked
assert state() == before and os.environ["MINE"] == "set meanwhile"
print("unchanged")
"""
INTERRUPTED = """
import json, sys
import finesweep

try:
    finesweep.run(json.loads(sys.argv[1]))
except KeyboardInterrupt:
    print("interrupted")
"""


def program(code, settings):
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}", json.dumps(nest(settings))]


def test_calls_from_threads_leave_the_programs_state_alone(sweeps, basics):
    command = program(HOST, basics | {"generation.max_new_tokens": 1})
    done = subprocess.run(command, cwd=sweeps.folder, capture_output=True, text=True)
    assert done.stdout.endswith("unchanged\n"), done.stderr
    assert [path.name for path in sweeps.folder.iterdir()] == ["mlruns"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_sweep_ends_with_the_program_that_called_it(sweeps, basics, number):
    command = program(INTERRUPTED, basics | {"train.steps": 100_000})
    journal = sweeps.store.trial("sweep", 0) / "journal.jsonl"
    with subprocess.Popen(command, cwd=sweeps.folder, stdout=subprocess.PIPE, text=True) as host:
        wait_for(lambda: journal.exists() and "train_loss" in journal.read_text())
        children = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(number)
        printed = host.communicate(timeout=60)[0]
    wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert printed.endswith("Stopped. To resume, run it again.\ninterrupted\n") == (number == signal.SIGINT)
    assert finesweep.trials("sweep", sweeps.store.root)[0]["state"] == "interrupted"


def test_an_error_crosses_processes_with_its_kind_and_its_words():
    error = finesweep.OutsideError("no disk", "Add one.")
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again)) == (finesweep.OutsideError, str(error))


def test_a_dict_reads_as_the_same_file_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.yaml").write_text(
        "model: {name: a/b}\ndata: {train: rows.csv, prompt: '{q}', response: '007'}\n"
        "space: {optimizer.lr: {low: 1e-5, high: 1e-3, log: true}, adapter.rslora: [true, false]}\n"
    )
    space = {"optimizer.lr": {"low": 1e-5, "high": 1e-3, "log": True}, "adapter.rslora": (True, False)}
    data = {"train": tmp_path / "rows.csv", "prompt": "{q}", "response": "007"}
    given = finesweep.load_spec({"model.name": "a/b", "data": data, "space": space}, {"seed": 3})
    assert given == finesweep.load_spec("sweep.yaml", {"seed": 3})


def test_a_wrong_dict_names_the_key():
    with pytest.raises(finesweep.InputError, match=r"the spec: optimizer\.lrr: .*optimizer\.lr"):
        finesweep.load_spec({"model": {"name": "a/b"}, "data": {"train": "d.csv"}, "optimizer": {"lrr": 1}})


def test_every_command_is_a_function():
    assert {command.callback.__name__ for command in app.registered_commands} <= set(finesweep.__all__)


def test_the_function_fails_as_the_command_does_when_no_trial_completes(sweeps, basics):
    with pytest.raises(finesweep.FinesweepError, match="no trial completed") as raised:
        finesweep.run(basics | {"optimizer.lr": 1e30}, sweeps.store.root)
    again = pickle.loads(pickle.dumps(raised.value))
    assert [trial["failure"]["mode"] for trial in again.result] == ["nonfinite"]
