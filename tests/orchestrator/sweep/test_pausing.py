"""Real trials that pause at rungs."""

import subprocess

import pytest
from typer.testing import CliRunner

import finesweep
from engine.errors import InputError
from finesweep.cli import app
from orchestrator.report.progress import SweepProgress
from orchestrator.store.ledger import read_trials
from orchestrator.store.store import Store
from orchestrator.sweep import budget
from tests.orchestrator.clusters import Cluster
from tests.orchestrator.trials import TRAIN, WORSENING, write_pairs
from tests.support import COMMAND, write_spec

# The rungs are at steps 2 and 4, and neither has an evaluation of its own. The first trial is a whole run.
FIVE = {"space.adapter.alpha": [4, 16, 1, 32, 2], "search.sampler": "grid", "train.steps": 16, "train.eval_every": 8}
FIVE |= {"adapter.dropout": 0.1, "train.batch_size": 2, "data.max_eval_examples": 2}
ENDS = [("complete", 16), ("pruned", 2), ("pruned", 2), ("complete", 16), ("pruned", 2)]
OPEN_ENDED = FIVE | {"search.sampler": None, "space.adapter.alpha": None, "optimizer.lr": None, "train.steps": 8}
OPEN_ENDED |= {"space.optimizer.lr": [0.004, 0.01, 3.0], "space.adapter.targets": ["attention", "all"]}


def ends(trials):
    return [(trial.state, trial.metrics["steps"]) for trial in trials]


def results(store, name="sweep"):
    def adapter(trial):
        file = store.trial(name, trial.number) / "artifacts" / "adapter" / "adapter_model.safetensors"
        return file.read_bytes() if trial.state == "complete" else None

    return [
        (t.params, t.state, t.metrics["eval_loss"], t.metrics["best_step"], t.evaluations, adapter(t))
        for t in read_trials(store, name)
    ]


def checkpoints(sweeps):
    return sorted(sweeps.store.sweep("sweep").rglob("checkpoint.pt"))


def stop_when(sweeps, settings, monkeypatch, event, wanted):
    """Ctrl-C, at the first such event of a trial that `wanted` accepts."""
    told = getattr(SweepProgress, event)

    def stop(progress, trial, *rest):
        if wanted(trial):
            monkeypatch.setattr(SweepProgress, event, told)
            raise KeyboardInterrupt
        told(progress, trial, *rest)

    monkeypatch.setattr(SweepProgress, event, stop)
    with pytest.raises(KeyboardInterrupt):
        sweeps.run(settings)
    return read_trials(sweeps.store, "sweep")


def test_a_promoted_trial_ends_as_an_unbroken_one_though_a_rung_scored_better(sweeps):
    data = {"data.train": write_pairs(sweeps.folder / "train.jsonl", TRAIN), "adapter.dropout": 0.2}
    data |= {"data.eval": write_pairs(sweeps.folder / "eval.jsonl", WORSENING), "search.sampler": "grid"}
    settings = data | {
        "space.adapter.alpha": [16, 12],
        "optimizer.lr": 0.002,
        "train.steps": 24,
        "train.eval_every": 12,
    }
    trials = sweeps.run(settings)
    assert "continuing from its checkpoint at step 2" in sweeps.output
    sweeps.run(settings | {"search.pruner": "none"}, name="unbroken")
    assert results(sweeps.store) == results(sweeps.store, "unbroken")
    for trial in trials:
        assert min(trial.rungs.values()) < trial.metrics["eval_loss"]
        assert list(sweeps.curve(trial, "rung_eval_loss")) == [2, 6]
        assert list(sweeps.curve(trial, "train_loss")) == list(range(1, 25))
        assert sweeps.mlflow.get_run(trial.run_id).data.metrics["eval_loss"] == trial.metrics["eval_loss"]


def test_a_sweep_that_is_stopped_and_robbed_of_its_checkpoints_and_ledger_ends_as_an_unbroken_one(sweeps, monkeypatch):
    assert ends(sweeps.run(FIVE, name="unbroken")) == ENDS
    stop_when(sweeps, FIVE, monkeypatch, "evaluated", lambda trial: trial.number == 0)
    trials = stop_when(sweeps, FIVE, monkeypatch, "taken", lambda trial: trial.number == 4)
    assert [trial["state"] for trial in finesweep.trials("sweep", sweeps.store.root)][:4] == ["complete"] + [
        "paused"
    ] * 3
    run = sweeps.mlflow.get_run(trials[1].run_id)
    assert (run.info.status, run.data.tags["trial.state"]) == ("SCHEDULED", "paused")
    assert "paused" in CliRunner().invoke(app, ["trials", "sweep", "--store", str(sweeps.store.root)]).stdout

    stop_when(sweeps, FIVE, monkeypatch, "taken", lambda trial: trial.number == 3 and trial.promoted_at == 2)
    assert checkpoints(sweeps)
    for file in (*checkpoints(sweeps), sweeps.store.optuna_db):
        file.unlink()
    trials = sweeps.run(FIVE)
    assert results(sweeps.store) == results(sweeps.store, "unbroken")
    assert [sweeps.mlflow.get_run(trial.run_id).info.status for trial in trials] == ["FINISHED"] * 5
    assert not checkpoints(sweeps)


def test_a_search_that_stops_by_itself_says_why_resumes_as_an_unbroken_one_and_can_be_extended(
    sweeps, command, monkeypatch
):
    unbroken = sweeps.run(OPEN_ENDED, name="unbroken")
    assert [trial.runs_whole for trial in unbroken] == [True, True, True, False]
    reason = sweeps.store.info("unbroken").stop_reason
    assert "optimizer.lr 0.01 was not beaten by 0.004 or 3" in reason and reason in " ".join(sweeps.output.split())
    assert "Tried only in short runs: adapter.targets attention" in reason
    assert reason in " ".join(command("best", "unbroken").split())
    assert "until the search stops by itself" in command("plan", "unbroken.yaml")

    stop_when(sweeps, OPEN_ENDED, monkeypatch, "evaluated", lambda trial: trial.number == 1)
    sweeps.store.optuna_db.unlink()
    trials = sweeps.run(OPEN_ENDED)
    assert [(t.params, t.state, t.evaluations) for t in trials] == [
        (t.params, t.state, t.evaluations) for t in unbroken
    ]
    assert sweeps.run(OPEN_ENDED) == trials
    assert sweeps.run(OPEN_ENDED | {"search.trials": 5})[:-1] == trials
    assert not sweeps.store.info("sweep").stop_reason


def test_only_contenders_keep_a_checkpoint_and_a_larger_budget_revives_no_trial(sweeps, monkeypatch):
    settings = FIVE | {"space.adapter.alpha": [4, 1, 32, 2, 3, 64], "search.trials": 5}
    stop_when(sweeps, settings, monkeypatch, "taken", lambda trial: trial.number == 4)
    assert [file.parent.name for file in checkpoints(sweeps)] == ["2"]
    first = sweeps.run(settings)
    *old, new = sweeps.run(settings | {"search.trials": 6})
    assert (old, new.finished) == (first, True)


def test_paused_trials_run_to_their_end_once_pruning_is_turned_off(sweeps, monkeypatch):
    settings = FIVE | {"search.trials": 3, "train.steps": 4}
    assert stop_when(sweeps, settings, monkeypatch, "taken", lambda trial: trial.number == 2)[1].state == "paused"
    assert ends(sweeps.run(settings | {"search.pruner": "none"})) == [("complete", 4)] * 3


def test_time_is_a_ceiling_that_leaves_room_for_a_promotion(sweeps, monkeypatch):
    # On this clock a trial takes a minute to its first rung.
    folder = sweeps.store.sweep("sweep") / "trials"
    clock = type("Clock", (), {"monotonic": lambda: 60.0 * len(list(folder.glob("*")))})
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(budget, "median", lambda seconds: 100 * bool(seconds[0]))
    assert ends(sweeps.run(FIVE | {"search.time": "250s"})) == [("complete", 16), ("complete", 16), ("pruned", 2)]
    assert "search.time (250s) leaves too little for another whole run" in sweeps.output


def test_an_earlier_sweep_guides_a_new_one_on_other_data(sweeps):
    settings = {"space.adapter.alpha": [1, 16, 4], "train.steps": 2, "search.trials": 9}
    assert len(sweeps.run(settings, name="last-week")) == 3
    assert "Every point of the space has been tried" in sweeps.output
    settings |= {"data.train": write_pairs(sweeps.folder / "new.jsonl", TRAIN), "data.eval": 0.25, "search.trials": 1}
    (trial,) = sweeps.run(settings | {"search.learn_from": ["last-week"]})
    assert trial.params == {"adapter.alpha": 16} != sweeps.run(settings, name="alone")[0].params
    with pytest.raises(InputError, match="did you mean last-week"):
        sweeps.run(settings | {"search.learn_from": ["last-weak"]})


@pytest.mark.xdist_group("cluster")
def test_trials_pass_between_the_devices_of_a_cluster_and_survive_kill(sweeps, basics):
    sweeps.run(FIVE)
    spec, store = write_spec(sweeps.folder / "spread.yaml", basics | FIVE), Store(sweeps.store.root)
    with Cluster(sweeps.folder) as cluster:
        cluster.add("one")
        cluster.add("two")
        command = [*COMMAND, "run", spec, "--store", store.root, "--cluster", cluster.address]
        process = cluster.processes["run"] = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert any("Trial 3 paused" in line for line in process.stdout)
        cluster.kill("run")
    assert {trial.state for trial in read_trials(store, "spread")} >= {"paused"}
    sweeps.run(FIVE, name="spread")
    assert results(store, "spread") == results(store)
