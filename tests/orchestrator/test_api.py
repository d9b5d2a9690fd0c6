"""`import finesweep`."""

import json
import subprocess
import sys

import pytest

import finesweep
from engine.config import nest
from tests.support import ROOT

HOST = """
import json, logging, os, sys
import mlflow, optuna

def state():
    levels = [logging.getLogger(name).level for name in ("mlflow", "optuna", "urllib3")]
    return dict(os.environ), mlflow.get_tracking_uri(), mlflow.get_registry_uri(), list(sys.path), levels

mlflow.set_tracking_uri("sqlite:///own.db")
del os.environ["MLFLOW_TRACKING_URI"], os.environ["USE_HUB_KERNELS"]
before = state()
import finesweep
assert state() == before
(trial,) = finesweep.run(json.loads(sys.argv[1]))
assert state() == before
assert trial["run_id"] and finesweep.trials("sweep", tracking="sqlite:///mlruns/mlflow.db") == [trial]
try:
    finesweep.trials("other")
except finesweep.InputError:
    assert state() == before
    print("unchanged")
"""


def test_a_program_keeps_its_environment_and_its_mlflow_address(sweeps, basics):
    program = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{HOST}", json.dumps(nest(basics))]
    done = subprocess.run(program, cwd=sweeps.folder, capture_output=True, text=True)
    assert done.stdout.endswith("unchanged\n"), done.stderr
    assert [path.name for path in sweeps.folder.iterdir()] == ["mlruns"]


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
