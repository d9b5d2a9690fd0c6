"""The verdict on a program's sweep, and the one winner that every command takes."""

import json
import sys
from pathlib import Path

import pytest

import finesweep
from orchestrator.results.stored import StoredSweep
from tests.support import ROOT, write_jsonl

GRID = {"search.sampler": "grid", "search.pruner": "none"}


@pytest.fixture
def scripted(sweeps, command):
    def run(story, settings=()):
        sweeps.basics = {}
        words = [sys.executable, str(ROOT / "tests" / "commands" / "scripted.py"), "--story", story, "{args}"]
        trials = sweeps.run(GRID | {"command.run": words, "space.args.lr": [0.1, 0.2]} | dict(settings))
        return trials, command("best", "sweep")

    return run


def test_a_seed_that_is_ignored_confirms_nothing(scripted):
    _, said = scripted("ignores_seed", {"search.confirm": 3})
    assert "unconfirmed" in said and "the seed did not reach the program or had no effect" in said
    assert not any(words in said for words in ("more than luck", "--seeds", "no difference"))


def test_a_lead_that_survives_new_seeds_is_clear_and_says_what_was_not_tested(scripted, command):
    _, said = scripted("uses_seed")
    assert "unconfirmed" in said
    said = command("replay", "sweep", "--seeds", 3)
    assert finesweep.best("sweep")["verdict"] == "clear"
    assert "The held-out sample was not tested, since the program reports no per-example scores" in said


def test_a_learning_rate_that_did_harm_is_lowered(scripted):
    _, said = scripted("harmful", {"space.args.lr": [0.01, 0.1, 1.0], "search.objective": "accuracy"})
    assert "try a lower args.lr:\n    finesweep replay sweep --trial 0 --set args.lr=0.001\n" in said


def test_every_command_takes_the_rival_that_new_seeds_favour(sweeps, scripted, command, monkeypatch):
    (lucky, better), said = scripted("lucky", {"search.confirm": 3})
    assert lucky.metrics["eval_loss"] < better.metrics["eval_loss"]
    assert "Best: trial 1" in said and "Trial 1 is the clear winner" in said and "--trial 0" not in said
    assert command("trials", "sweep").splitlines()[1].startswith("1 ")
    assert finesweep.trials()[0]["best"] == better.metrics["eval_loss"]
    assert finesweep.best("sweep", "empty", tracking=f"sqlite:///{sweeps.store.mlflow_db}")["trial"] == 1
    assert finesweep.replay("sweep")[0]["number"] == 1
    command("report", "sweep", "--out", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<h2>Trial 1 is the clear winner" in page and "against base" not in page and "own base model" not in page
    tags = sweeps.mlflow.get_run(better.run_id).data.tags
    assert (tags["trial.rank"], tags["trial.verdict"]) == ("1", "★ winner, clear")
    assert better.run_id in sweeps.mlflow.get_experiment_by_name("sweep").tags["finesweep.report"]
    command("clean", "sweep", "--keep", 1)
    assert [sweeps.adapter(trial).exists() for trial in (lucky, better)] == [False, True]

    def down(*_):
        raise ConnectionError("connection refused")

    monkeypatch.setattr("mlflow.MlflowClient.get_experiment_by_name", down)
    found = finesweep.best("sweep")
    assert found["trial"] == 1 and sum("MLflow could not be read" in reason for reason in found["reasons"]) == 1
    command("export", "sweep", "--out", "out")
    assert Path("out", "weights.txt").read_text() == "0.2"


def test_the_engines_commands_take_that_rival_too(sweeps, command):
    test = write_jsonl(sweeps.folder / "test.jsonl", [{"prompt": f"Other {n}", "completion": "no"} for n in range(3)])
    settings = GRID | {"space.optimizer.lr": [1e-2, 1e-3], "optimizer.lr": None, "generation.max_new_tokens": 2}
    settings |= {"data.test": str(test), "search.confirm": 2}
    sweeps.run(settings)
    stored = StoredSweep("sweep", sweeps.store)
    assert stored.winner().number == 0
    # No seed does this much to a tiny model, so the leader's replays are given a bad result.
    for replay in (run for run in stored.seed_replays.runs if run.number == 0):
        sweeps.mlflow.set_tag(replay.run_id, "trial.metrics", json.dumps(replay.metrics | {"eval_loss": 9.0}))
    assert "data.test was scored on trial 0" in command("best", "sweep")
    sweeps.run(settings)
    assert finesweep.best("sweep", require="test/eval_loss>0")["trial"] == 1
    assert "Exported trial 1" in command("export", "sweep", "--out", "out")
    assert finesweep.evaluate("sweep", test)["trial"] == 1
    assert finesweep.predict("sweep", test, "answers.jsonl")["trial"] == 1
    command("final", "sweep")
    assert StoredSweep("sweep-final", sweeps.store).winner().config.optimizer.lr == 1e-3
    compared = finesweep.compare(["sweep", "sweep-final"])["sweeps"]
    assert {one["name"]: one["trial"] for one in compared}["sweep"] == 1
