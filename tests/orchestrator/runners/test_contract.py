"""What holds for every kind of trial."""

import json
import sys
from pathlib import Path

import pytest

import finesweep
from engine.errors import InputError
from orchestrator.runners.kinds import kind_of
from tests.support import ROOT

PLAIN = [sys.executable, str(ROOT / "tests" / "commands" / "plain.py"), "{args}"]


@pytest.fixture(params=["engine", "command"])
def kind(request, sweeps):
    """Gives the key of the learning rate, the key of the length, and a learning rate that fails."""
    if request.param == "engine":
        sweeps.basics = sweeps.basics | {"optimizer.lr": None}
        return "optimizer.lr", "train.steps", 1e30
    sweeps.basics = {"command.run": PLAIN, "args.steps": 4}
    return "args.lr", "args.steps", "nan"


def grid(key, values):
    return {f"space.{key}": values, "search.sampler": "grid", "search.pruner": "none"}


def test_a_sweep_is_planned_run_extended_replayed_and_exported(sweeps, command, kind):
    rate, length, _ = kind
    first = sweeps.run(grid(rate, [0.001, 0.01]))
    assert json.loads(command("plan", "sweep.yaml", "--json"))["space"]["keys"] == [rate]
    assert [(trial.state, trial.learning_rate, trial.total_steps) for trial in first] == [
        ("complete", 0.001, 4),
        ("complete", 0.01, 4),
    ]
    for trial in first:
        assert trial.key_of("learning_rate") == rate and trial.hardware
        assert set(sweeps.curve(trial, "train_loss")) >= {1, 2, 3, 4}
        assert sweeps.mlflow.get_run(trial.run_id).data.metrics["eval_loss"] == trial.metrics["eval_loss"]

    *old, new = sweeps.run(grid(rate, [0.001, 0.01, 0.0001]))
    assert old == first and new.params == {rate: 0.0001}
    assert finesweep.best("sweep")["trial"] == 1
    with pytest.raises(InputError, match=f"{length}: 4 before, 5 now"):
        sweeps.run(grid(rate, [0.001, 0.01]) | {length: 5})

    sweeps.run(grid(rate, [0.001, 0.01]))
    (replay,) = finesweep.replay("sweep")
    assert replay["metrics"]["eval_loss"] == pytest.approx(first[1].metrics["eval_loss"], abs=1e-5)
    assert finesweep.export("sweep", "out")["trial"] == 1 and len(list(Path("out").iterdir())) > 1
    assert Path("out/spec.yaml").exists() == kind_of(new.config).has_portable_spec
    assert not list(sweeps.store.root.glob("sweeps/*/trials/*/checkpoint*"))


def test_a_nonfinite_trial_is_named_and_never_ranks(sweeps, command, kind):
    rate, _, broken = kind
    failed, complete = sweeps.run(grid(rate, [broken, 0.01]))
    assert failed.failure.mode == "nonfinite" and failed.failure.remedy and "eval_loss" not in failed.metrics
    assert finesweep.best("sweep")["trial"] == complete.number
    with pytest.raises(InputError, match="failed, so it has no adapter"):
        finesweep.export("sweep", "out", trial=failed.number)
