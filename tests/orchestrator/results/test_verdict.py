"""`best` on real sweeps. The commands that it advises are run as they are printed."""

import json
import shlex
import tarfile

import numpy as np
import pytest

import finesweep
from engine.errors import InputError
from orchestrator.results.advice import Adviser
from orchestrator.results.commands import Commands
from orchestrator.results.evidence import Evidence
from orchestrator.results.stored import StoredSweep
from orchestrator.sweep.scheduler import TrialScheduler
from tests.support import ROOT, write_jsonl, write_spec

GRID = {"search.sampler": "grid", "search.pruner": "none", "optimizer.lr": None}


@pytest.fixture
def best(command):
    return lambda name="sweep", *more: json.loads(command("best", name, "--json", *more))


@pytest.fixture
def follow(command):
    def paste(advice, words):
        (piece,) = (piece for piece in map(str, advice) if words in piece)
        return command(*shlex.split(piece.partition(": finesweep ")[2]))

    return paste


def test_one_seed_is_unconfirmed_until_the_advised_command_has_run(sweeps, command, best, follow):
    spec = write_spec(sweeps.folder / "my sweep.yaml", sweeps.basics | GRID | {"optimizer.lr": 1, "name": "sweep"})
    output = command("run", spec, "--set", "space.optimizer.lr=[1e-4, 3e-3]", "--set", "train.steps=8")
    found = best()
    assert output.count("Next step: ") == 1 and f"Next step: {found['advice'][0][:40]}" in output
    assert (found["trial"], found["params"], found["verdict"]) == (1, {"optimizer.lr": 3e-3}, "unconfirmed")
    assert "Trial 1 leads, but that is unconfirmed" in output and all(one in output for one in found["commands"])
    stored = StoredSweep("sweep", sweeps.store)
    rows = stored.row_scores(stored.winner()).held_out
    assert sum(rows.nats) / sum(rows.tokens) == pytest.approx(found["metrics"]["eval_loss"])

    assert "Trial 1 is the clear winner" in follow(found["advice"], "To settle it")
    found = best()
    assert (found["verdict"], found["tied_with"]) == ("clear", []) and finesweep.best("sweep") == found
    elsewhere = best("sweep", "--tracking", f"sqlite:///{sweeps.store.mlflow_db}", "--store", "empty")
    assert elsewhere["leads"] == found["leads"] and all("--tracking" in one for one in elsewhere["commands"])

    assert "Against the sweep sweep, eval_loss went from" in follow(found["advice"], "still improving")
    compared = json.loads(command("compare", "sweep", "sweep-longer", "--json"))
    assert [one["name"] for one in compared["sweeps"]] == ["sweep-longer", "sweep"] and compared["comparable"]
    longer, shorter = (one["metrics"]["eval_loss"] for one in compared["sweeps"])
    assert compared["leads"][0]["size"] == pytest.approx(shorter - longer) and compared["leads"][0]["sample_margin"]
    assert [one["best"] for one in finesweep.trials()] == [shorter, longer]
    assert {trial["metrics"]["steps"] for trial in finesweep.trials("sweep-longer")} == {16}
    follow(found["advice"], "at the edge of its range")
    assert [trial["params"]["optimizer.lr"] for trial in finesweep.trials("sweep")] == [1e-4, 3e-3, 9e-3, 2.7e-2]


def test_confirm_trains_the_leaders_once_even_if_one_was_pruned(sweeps, best, monkeypatch):
    settings = GRID | {"space.optimizer.lr": [1e-2, 1e-6], "search.pruner": "auto", "train.steps": 16}
    with monkeypatch.context() as patch:  # as `finesweep stop --trial 1` does
        patch.setattr(TrialScheduler, "is_to_be_pruned", lambda _, trial: trial.number == 1 and bool(trial.rungs))
        assert [trial.state for trial in sweeps.run(settings)] == ["complete", "pruned"]
    assert best()["verdict"] == "unconfirmed" and "--trial 0 --trial 1 --seeds 3" in str(best()["commands"])
    for _ in range(2):
        sweeps.run(settings | {"search.confirm": 3})
    replays = [run for _, run in StoredSweep("sweep", sweeps.store).runs if run.replay]
    assert sorted((run.number, run.config.seed) for run in replays) == [(n, s) for n in (0, 1) for s in (1, 2, 3)]
    assert best()["verdict"] == "clear"
    with pytest.raises(InputError, match="at least 2"):
        sweeps.run(settings | {"search.confirm": 1})


def test_a_setting_without_effect_is_a_tie_in_which_groups_stay_together(sweeps, best, follow):
    rows = ({"prompt": f"Say {n // 2}.", "completion": f"{n} " * 4, "shop": n // 4} for n in range(80))
    (sweeps.folder / "shops.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    data = {"data.train": "shops.jsonl", "data.group_by": "shop", "data.eval": 0.3, "generation.examples": 6}
    swept = {"space.optimizer.max_grad_norm": [1e3, 1e4], "optimizer.lr": 0.01, "generation.max_new_tokens": 1}
    trial, _ = sweeps.run(GRID | data | swept)
    kept = StoredSweep("sweep", sweeps.store).row_scores(trial)
    groups = kept.held_out.groups
    assert len(groups) == 24 and [groups.count(group) for group in groups] == [4] * 24
    assert kept.answer_groups == groups[:6]
    found = best()
    assert (found["verdict"], found["tied_with"]) == ("tied", [1])
    assert any("optimizer.max_grad_norm made no difference" in piece for piece in found["advice"])
    follow(found["advice"], "Export it")
    assert (sweeps.folder / "adapter" / "adapter_config.json").exists()


def test_a_range_is_widened(sweeps, best, follow):
    starts = [{"optimizer.lr": lr} for lr in (1e-4, 1e-3)]
    space = {"space.optimizer.lr": {"low": 1e-4, "high": 1e-3, "log": True}, "optimizer.lr": None}
    search = {"search.start_with": starts, "search.trials": 2, "search.pruner": "none", "search.time": "1h"}
    sweeps.run(space | search | {"train.steps": 2})
    follow(best()["advice"], "at the edge of its range")
    assert max(trial["params"]["optimizer.lr"] for trial in finesweep.trials("sweep")) > 1e-3


def test_an_idle_setting_is_fixed(sweeps, best, follow):
    starts = [{"optimizer.lr": 0.01, "optimizer.max_grad_norm": norm} for norm in (1e3, 1e4)]
    space = {"space.optimizer.lr": {"low": 1e-4, "high": 0.1, "log": True}, "optimizer.lr": None}
    search = {"search.start_with": starts, "search.trials": 2, "search.pruner": "none"}
    sweeps.run(space | search | {"space.optimizer.max_grad_norm": [1e3, 1e4], "train.steps": 2})
    follow(best()["advice"], "made no difference")
    assert [list(trial["params"]) for trial in finesweep.trials("sweep")[2:]] == [["optimizer.lr"]] * 6


def test_too_few_examples_and_a_useless_rate_are_named(sweeps, best, follow):
    sweeps.run(GRID | {"space.optimizer.lr": [1e-9, 1e-8], "data.eval": 0.05, "train.steps": 2})
    found = best()
    assert found["verdict"] == "unconfirmed" and "too small to test" in found["reasons"][-1]
    assert "optimizer.lr=1e-07" in follow(found["advice"], "Nothing beat the base model")
    follow(found["advice"], "too few held-out examples")
    assert best("sweep-rescored")["leads"][0]["sample_margin"] is not None
    compared = finesweep.compare(["sweep", "sweep-rescored"])
    assert not compared["comparable"] and "different examples" in compared["reasons"][0]


@pytest.mark.parametrize("limit", [{"data.max_eval_examples": 12}, {"data.eval": 0.05}], ids=str)
def test_scoring_more_scores_more_where_prompts_have_several_references(sweeps, best, follow, limit):
    rows = ({"prompt": f"Say {n // 6}.", "completion": f"{n} "} for n in range(240))
    data = {"data.train": str(write_jsonl(sweeps.folder / "many.jsonl", rows)), "data.eval": 0.1} | limit
    sweeps.run(GRID | data | {"space.optimizer.lr": [1e-3, 1.1e-3], "train.steps": 1})
    follow(best()["advice"], "Score more of them")
    before, after = (StoredSweep(name, sweeps.store) for name in ("sweep", "sweep-rescored"))
    assert len(after.row_scores(after.winner()).held_out.groups) >= 2 * len(
        before.row_scores(before.winner()).held_out.groups
    )


def test_widening_drops_what_always_failed_and_keeps_conditions_whole(sweeps, best, follow):
    cases = [{"choices": [0.0, 1e-8], "when": {"adapter.rank": [1, 2, 4]}}]
    space = {"space.adapter.rank": [1, 2, 4], "space.optimizer.eps": cases, "adapter.alpha_ratio": 8}
    sweeps.run(GRID | space | {"optimizer.lr": 1e-3, "train.steps": 2})
    found = best()
    assert found["warnings"][0].startswith("3 of 6 trials failed (nonfinite)")
    output = follow(found["advice"], "highest adapter.rank")
    assert "trials failed" not in output.partition("Best: ")[2]
    later = finesweep.trials("sweep")[6:]
    assert [trial["params"] for trial in later] == [{"adapter.rank": rank, "optimizer.eps": 1e-8} for rank in (8, 16)]


def test_a_lower_learning_rate_is_not_offered_where_lower_ones_failed_alike(sweeps, command):
    trials = sweeps.run(GRID | {"space.optimizer.lr": [1e-3, 1e-5], "optimizer.eps": 0})
    assert "optimizer.lr" in trials[0].failure.remedy and "optimizer.lr" not in trials[1].failure.remedy
    assert "optimizer.lr" not in command("trials", "sweep").partition("Remedy:")[2]


def test_leakage_is_said_before_the_verdict_and_a_test_set_is_known_as_used(sweeps, command, data, tmp_path):
    test = write_jsonl(
        tmp_path / "test.jsonl", [{"prompt": f"Other {n}", "completion": f"it is {n}"} for n in range(3)]
    )
    settings = {"data.eval": str(data), "data.test": str(test), "train.steps": 1, "generation.max_new_tokens": 2}
    sweeps.run(settings)
    output = command("best", "sweep")
    assert 0 <= output.index("Warning: The prompts or groups of 40 held-out examples") < output.index("Verdict")
    sweeps.run(settings | {"data.eval": 0.2, "data.test": str(data)}, name="leaky")
    assert "in data.test were also trained on" in finesweep.best("leaky")["warnings"][0]
    sweeps.run(settings | {"train.steps": 2}, name="sweep-longer")
    assert "also scored on a trial of the sweep sweep" in command("trials", "sweep-longer")


def test_a_single_training_is_given_rivals(sweeps, best, follow):
    sweeps.run({"train.steps": 2})
    follow(best()["advice"], "Give it a rival")
    assert len(finesweep.trials("sweep")) == 3 and best()["leads"][0]["seeds"] == 3


@pytest.mark.parametrize("objective", ["preference_accuracy", "eval_bits_per_byte", "retain_loss", "rouge_l"])
def test_the_rows_of_each_kind_of_objective_give_its_score(sweeps, data, objective):
    rows = ({"prompt": f"Say {n // 2}.", "completion": f"{n} a", "label": n % 2 == 0} for n in range(40))
    (sweeps.folder / "thumbs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    given = {"data.train": "thumbs.jsonl", "data.retain": str(data), "generation.max_new_tokens": 2, "train.steps": 2}
    sweeps.run(given | {"search.objective": objective})
    ((run,),) = (one.runs for one in Evidence(StoredSweep("sweep", sweeps.store)).contenders())
    assert run.statistic(np.ones(len(run.groups), int)) == pytest.approx(run.score)
    assert len(set(run.groups)) == (40 if objective == "retain_loss" else 4)


def test_overfitting_is_read_from_the_curve(sweeps, follow, monkeypatch):
    sweeps.run()
    stored = StoredSweep("sweep", sweeps.store)
    stored.trials[0].metrics["best_step"] = 2
    monkeypatch.setattr(stored, "curve", lambda *_: [(1, 3.0), (2, 2.0), (3, 2.1), (4, 2.5)])
    follow(Adviser(stored, Commands(stored)).advice(), "overfitted early")
    assert finesweep.trials("sweep-shorter")[0]["metrics"]["steps"] == 2


def test_the_first_releases_trials_are_unconfirmed(tmp_path):
    with tarfile.open(ROOT / "tests" / "releases" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    found = finesweep.best("old", tmp_path / "mlruns")
    assert found["verdict"] == "unconfirmed" and "replay old --trial 0 --trial 1 --seeds 3" in str(found["commands"])
