"""Searching, recording and resuming."""

import json
import math
import shutil

import optuna
import pytest

import finesweep
from engine.errors import InputError
from orchestrator.results.ranking import pareto_front, ranked
from orchestrator.spec.objectives import Objective
from orchestrator.store.store import Store
from orchestrator.tracking.connection import Tracking
from tests.support import write_data

LR = {"space.optimizer.lr": {"low": 1e-4, "high": 3e-2, "log": True}, "search.pruner": "none"}
GRID = {"search.sampler": "grid", "search.pruner": "none"}


def losses(trials):
    return [trial.metrics["eval_loss"] for trial in trials]


def test_a_sweep_is_recorded_under_the_public_names(sweeps):
    trials = sweeps.run(LR | {"search.trials": 3})
    public = finesweep.trials("sweep", sweeps.store.root)
    assert [(t["number"], t["state"], t["failure"]) for t in public] == [(n, "complete", None) for n in range(3)]
    for trial, shown in zip(trials, public, strict=True):
        run = sweeps.mlflow.get_run(shown["run_id"])
        assert run.info.status == "FINISHED"
        assert run.info.run_name.startswith(f"{trial.number} lr=")
        assert run.data.params.keys() == {key for key in trial.config.flat() if not key.startswith("command.")}
        assert float(run.data.params["optimizer.lr"]) == shown["params"]["optimizer.lr"]
        assert run.data.params["model.precision"] == "fp32"
        for name in ("eval_loss", "base_eval_loss", "peak_memory_gib", "tokens_per_second", "steps"):
            assert run.data.metrics[name] == shown["metrics"][name] > 0
        for name in ("train_loss", "grad_norm", "lr", "memory_gib"):
            assert list(sweeps.curve(trial, name)) == [1, 2, 3, 4]
        expected = {"trial.state": "complete", "failure.mode": "none", "hardware.backend": "cpu"}
        assert run.data.tags.items() >= (expected | {"hardware": shown["hardware"]}).items()
        assert run.data.tags.keys() >= {"version.torch", "execution.checkpointing", "data.digest", "config.digest"}
        files = {a.path for a in sweeps.mlflow.list_artifacts(trial.run_id)}
        assert files - {"baselines"} == {"adapter", "log.txt", "row_scores.json", "spec.yaml", "system_prompt.json"}
        assert shown["metrics"]["eval_loss"] == min(trial.evaluations.values()) < shown["metrics"]["base_eval_loss"]


def test_a_trials_own_spec_gives_its_result_whatever_ran_before(sweeps):
    space = {"space.adapter.dropout": [0.0, 0.2], "space.adapter.method": ["prefix", "dora", "lora"]}
    last = sweeps.run(GRID | space)[-1]
    spec = finesweep.load_spec(sweeps.adapter(last).parent / "spec.yaml")
    (again,) = finesweep.run(spec, sweeps.store.root)
    assert spec.name == "sweep-trial-5"
    assert again["metrics"]["eval_loss"] == pytest.approx(last.metrics["eval_loss"], abs=1e-6)


def test_a_grid_runs_each_point_once_and_respects_conditions(sweeps):
    space = {
        "space.optimizer.name": ["adamw", "sgd"],
        "space.optimizer.eps": {"choices": [1e-8, 1e-3], "when": {"optimizer.name": "adamw"}},
        "space.adapter.targets": [["q_proj", "v_proj"], "mlp"],
    }
    trials = sweeps.run(GRID | space)
    assert len({json.dumps(trial.params) for trial in trials}) == len(set(losses(trials))) == len(trials) == 6
    assert all(("optimizer.eps" in t.params) == (t.params["optimizer.name"] == "adamw") for t in trials)
    assert sweeps.run(GRID | space) == trials
    wider = sweeps.run(GRID | space | {"space.adapter.targets": ["attention", "mlp", ["q_proj", "v_proj"]]})
    assert [trial.params["adapter.targets"] for trial in wider[6:]] == ["attention"] * 3


def test_a_resumed_sweep_goes_on_as_an_unbroken_one(sweeps):
    random = LR | {"search.sampler": "random"}
    first = sweeps.run(random | {"search.trials": 2})
    resumed = sweeps.run(random | {"search.trials": 4})
    unbroken = sweeps.run(random | {"search.trials": 4}, name="unbroken")
    assert resumed[:2] == first
    assert losses(resumed) == losses(unbroken)
    assert len(set(losses(resumed))) == 4


def test_a_wider_space_extends_the_sweep(sweeps):
    sweeps.run(LR | {"space.adapter.rank": [2, 4], "search.trials": 4})
    wider = {"space.adapter.rank": [8, 4, 2], "space.optimizer.lr": {"low": 1e-5, "high": 0.1}, "search.trials": 7}
    assert [trial.state for trial in sweeps.run(LR | wider)] == ["complete"] * 7
    study = optuna.load_study(study_name="sweep", storage=f"sqlite:///{sweeps.store.optuna_db}")
    assert len(study.trials) == 7


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train.steps": 5}, "train.steps: 4 before, 5 now"),
        ({"search.objective": "eval_bits_per_byte"}, "search.objective"),
        ({"data.train": "other.jsonl"}, "the data's content"),
    ],
)
def test_a_change_that_spoils_comparison_is_refused_until_a_restart(sweeps, change, named):
    write_data(sweeps.folder / "other.jsonl", 41)
    (old,) = sweeps.run()
    with pytest.raises(InputError, match="--restart") as refusal:
        sweeps.run(change)
    assert named in str(refusal.value)
    (new,) = sweeps.run(change, restart=True)
    aside = next(name for name in sweeps.store.names() if name != "sweep")
    assert finesweep.trials(aside, sweeps.store.root) == [old.public()]
    assert sweeps.adapter(old, aside).exists()
    assert sweeps.mlflow.get_run(old.run_id).info.experiment_id != sweeps.mlflow.get_run(new.run_id).info.experiment_id


def test_moved_data_and_new_limits_resume(sweeps, data):
    (first,) = sweeps.run()
    shutil.copy(data, sweeps.folder / "moved.jsonl")
    moved = {"data.train": "moved.jsonl", "limits.trial_time": "1h", "execution.micro_batch_size": 1}
    assert sweeps.run(moved) == [first]
    assert sweeps.run(moved, name="other")[0].config_digest == first.config_digest


@pytest.mark.parametrize("pruner", ["auto", "median", "halving"])
def test_a_hopeless_trial_is_pruned_unless_it_is_a_known_setting(sweeps, pruner):
    known = [{"adapter.alpha": alpha} for alpha in (16, 32, 24, 1e-3)]
    settings = {"space.adapter.alpha": [1e-4, 16, 32, 24, 1e-3], "train.steps": 8, "search.start_with": known}
    settings |= {"search.sampler": "grid"}
    trials = sweeps.run(settings | {"search.trials": 5, "search.pruner": pruner})
    assert [(trial.state, trial.start_with) for trial in trials] == [("complete", True)] * 4 + [("pruned", False)]
    assert trials[4].metrics["steps"] < 8
    assert not sweeps.adapter(trials[4]).exists()


def test_several_objectives_share_one_plan_and_give_a_front(sweeps):
    objectives = ["eval_loss", "tokens_per_second"]
    trials = sweeps.run({"space.adapter.rank": [2, 4, 8], "search.sampler": "grid", "search.objective": objectives})
    assert len({trial.attempts[-1].plan for trial in trials}) == 1
    front = pareto_front(trials, [Objective(name=name) for name in objectives])
    assert front[0].metrics["eval_loss"] == min(losses(trials))
    assert max(trials, key=lambda trial: trial.metrics["tokens_per_second"]) in front


def test_trials_that_share_a_base_follow_each_other(sweeps):
    space = {"space.model.quantization": ["none", "nf4"], "search.sampler": "random", "search.trials": 8}
    kinds = [trial.params["model.quantization"] for trial in sweeps.run(LR | space | {"train.steps": 1})]
    assert sum(kinds[n] != kinds[n + 1] for n in range(7)) == 1


def test_generated_answers_are_scored_and_kept(sweeps):
    (sweeps.folder / "engine.py").write_text("def length(answers, references):\n    return len(references[0])\n")
    objectives = ["rouge_l", "bleu", "exact_match", {"name": "engine:length", "direction": "minimize"}]
    (trial,) = sweeps.run({"search.objective": objectives, "generation.max_new_tokens": 4})
    table = json.loads((sweeps.adapter(trial).parent / "answers.json").read_text())
    assert table["columns"] == ["prompt", "reference", "answer", "ended", "conversation"]
    assert len(table["data"]) == 8
    assert trial.metrics["engine:length"] == len(table["data"][0][1])
    assert trial.metrics.keys() >= {"rouge_l", "bleu", "exact_match"}
    assert "answers.json" in [found.path for found in sweeps.mlflow.list_artifacts(trial.run_id)]


def test_a_nan_fails_one_trial_which_never_ranks_and_is_not_hidden_from_optuna(sweeps):
    half = {"model.precision": "fp16", "adapter.precision": "model", "optimizer.lr": 1e-3}
    bad, good = sweeps.run(GRID | half | {"space.optimizer.eps": [1e-8, 1e-3]})
    assert (bad.state, bad.failure.mode, bad.failure.phase, bad.failure.step) == ("failed", "nonfinite", "train", 1)
    assert ranked([bad, good], [Objective(name="eval_loss")]) == [good]
    run = sweeps.mlflow.get_run(bad.run_id)
    assert (run.info.status, run.data.tags["failure.step"]) == ("FAILED", "1")
    assert math.isnan(run.data.metrics.get("eval_loss", math.nan))
    assert sweeps.curve(bad, "train_loss")
    by_loss = sweeps.mlflow.search_runs([run.info.experiment_id], order_by=["metrics.eval_loss ASC"])
    assert by_loss[0].info.run_id == good.run_id
    study = optuna.load_study(study_name="sweep", storage=f"sqlite:///{sweeps.store.optuna_db}")
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"adapter.targets": ["q_proj", "query"]}, "query matches no linear layer.*q_proj, k_proj"),
        ({"space.adapter.targets": ["all", ["nope"]]}, "nope matches no"),
        ({"model.name": "./no-such-model"}, "no-such-model"),
        ({"data.train": "missing.csv"}, "missing.csv"),
        ({"data.prompt": "{question}", "data.response": "{completion}"}, "question"),
        ({"data.cutoff_len": 8}, "no training example keeps any answer"),
        ({"data.cutoff_len": 40000}, "32,768 positions"),
        ({"search.objective": "nowhere:score"}, "cannot load nowhere:score"),
    ],
)
def test_bad_input_is_refused_before_any_trial(sweeps, settings, named):
    with pytest.raises(InputError, match=named):
        sweeps.run(settings)
    assert not sweeps.store.names()


def test_a_moved_store_keeps_its_artifacts(sweeps):
    (trial,) = sweeps.run()
    old = sweeps.store.root
    sweeps.store = Store(old.rename(sweeps.folder / "moved #2 é"))
    assert "adapter" in [found.path for found in sweeps.mlflow.list_artifacts(trial.run_id)]
    sweeps.run(LR | {"search.trials": 2})
    assert not old.exists()


def test_a_store_from_a_newer_release_is_refused_untouched(tmp_path):
    (tmp_path / "store.json").write_text('{"format": 99, "root": "/elsewhere"}')
    with pytest.raises(InputError, match="newer finesweep"):
        Store(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "store.json": '{"format": 99, "root": "/elsewhere"}'
    }


def test_a_sweep_has_one_owner(sweeps):
    with sweeps.store.own("sweep"), pytest.raises(InputError, match="already running"):
        sweeps.run()


def test_a_resumed_sweep_keeps_its_tracking_address(sweeps, monkeypatch):
    uri = f"sqlite:///{shutil.copy(sweeps.store.mlflow_db, sweeps.folder / 'team.db')}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    sweeps.run({"space.adapter.rank": [2, 4], "search.trials": 1})
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    trials = sweeps.run({"space.adapter.rank": [2, 4], "search.trials": 2})
    team = Tracking(sweeps.store, uri).client
    assert [team.get_run(trial.run_id).info.status for trial in trials] == ["FINISHED"] * 2
    assert not sweeps.mlflow.get_experiment_by_name("sweep")
