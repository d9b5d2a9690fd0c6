"""Scores from two versions of a metric never rank together."""

import json

import pytest
from mlflow.utils.validation import _validate_metric_name

import finesweep
from engine.errors import InputError, OutsideError
from orchestrator.store.journal import metric_key
from tests.support import write_jsonl

SEARCH = {
    "optimizer.lr": None,
    "space.optimizer.lr": {"low": 1e-3, "high": 1e-1},
    "search.pruner": "none",
    "search.objective": "mine:score",
    "generation.max_new_tokens": 2,
    "train.steps": 2,
}


def write_metric(sweeps, value):
    text = (
        f"import pathlib, random\ncalls = []\ndef score(answers, references):\n    calls.append(1)\n    return {value}"
    )
    (sweeps.folder / "mine.py").write_text(text)


def run(sweeps, trials, settings=(), **options):
    return sweeps.run(SEARCH | {"search.trials": trials} | dict(settings), **options)


def test_an_edit_is_refused_only_if_it_changes_a_score(sweeps, command):
    write_metric(sweeps, "len(answers)")
    run(sweeps, 1)
    write_metric(sweeps, "len(references)")
    assert len(run(sweeps, 2)) == 2

    write_metric(sweeps, "len(answers) / 100")
    reason = "mine:score has been edited: the answers of trial 0 had mine:score 8, and now have 0.08"
    with pytest.raises(InputError, match=reason):
        run(sweeps, 3)
    with pytest.raises(InputError, match=reason):
        command("replay", "sweep")
    assert "no longer gives the scores" in command("best", "sweep")
    assert finesweep.evaluate("sweep", top=1)[0]["metrics"]["mine:score"]["adapter"] == 0.08
    run(sweeps, 1, name="new")
    assert "different versions of mine:score" in " ".join(command("compare", "sweep", "new").split())


def test_a_change_in_what_the_function_reads_is_refused_and_noise_is_not(sweeps):
    weight = sweeps.folder / "weight.txt"
    weight.write_text("1")
    write_metric(sweeps, f"int(pathlib.Path({str(weight)!r}).read_text()) or random.random()")
    run(sweeps, 1)
    weight.write_text("2")
    with pytest.raises(InputError, match="had mine:score 1, and now have 2"):
        run(sweeps, 2)
    weight.write_text("0")
    assert len(run(sweeps, 2)) == 2


def test_the_scores_of_an_unfinished_trial_count_too(sweeps):
    write_metric(sweeps, "5 if len(calls) < 3 else None")  # the check before the sweep, and one evaluation
    with pytest.raises(OutsideError):
        run(sweeps, 1)
    write_metric(sweeps, "1")
    with pytest.raises(InputError, match="had mine:score 5, and now have 1"):
        run(sweeps, 1)
    write_metric(sweeps, "5")
    assert run(sweeps, 1)[0].state == "complete"


def test_a_sweep_from_before_a_correction_opens_and_does_not_go_on(sweeps, command):
    rows = ({"prompt": f"Item {n}?", "completion": str(n)} for n in range(40))
    settings = {"search.objective": "numeric_match", "data.train": str(write_jsonl(sweeps.folder / "n.jsonl", rows))}
    run(sweeps, 1, settings)
    run(sweeps, 2, settings)
    sweeps.store.save(sweeps.store.info("sweep").model_copy(update={"made_in_format": 3, "metric_revisions": {}}))
    with pytest.raises(InputError, match="scores numeric_match differently"):
        run(sweeps, 3, settings)
    with pytest.raises(InputError, match="scores numeric_match differently"):
        command("replay", "sweep")
    assert finesweep.best("sweep")["leads"][0]["sample_margin"] is not None
    assert "on the held-out data" in command("export", "sweep", "--out", "out")


def test_evaluate_minimizes_and_keeps_a_functions_name_apart_from_ours(sweeps, command):
    write_metric(sweeps, "sum(map(ord, ''.join(answers)))")
    trials = run(sweeps, 2, {"space.optimizer.lr": [0.1, 1e-5], "search.objective": "eval_loss"})
    up, down = (
        json.loads(command("evaluate", "sweep", "--top", 2, option, "mine:score", "--json"))
        for option in ("--metric", "--minimize")
    )
    assert [one["trial"] for one in up] == [one["trial"] for one in down][::-1]
    assert down[0]["metrics"]["mine:score"]["direction"] == "minimize"
    with pytest.raises(InputError, match="--minimize is for your own metrics"):
        command("evaluate", "sweep", "--minimize", "rouge_l")

    ours = finesweep.evaluate("sweep", trial=0, metrics="rouge_l")["metrics"]["rouge_l"]["adapter"]
    own = {"rouge_l": lambda *_: 2, "examples": lambda *_: 3, "a@1": lambda *_: 4, "a#1": lambda *_: 5}
    assert finesweep.evaluate("sweep", trial=0, metrics=own)["metrics"]["rouge_l"]["adapter"] == 2
    logged = sweeps.mlflow.get_run(trials[0].run_id).data.metrics
    found = {key.rpartition("/")[2]: value for key, value in logged.items() if key.startswith("evaluate/")}
    expected = {"rouge_l": ours, "own_rouge_l": 2, "examples": 8, "own_examples": 3, "a_1": 4, "own_a_1": 5}
    assert found.items() >= expected.items()


def test_mlflow_takes_the_key_of_any_name():
    names = ["mine:अंक", "mine:अंके", "mine:" + "a" * 300, "ndcg@10", "ndcg#10", "a//b", "/a", "../a", "a/"]
    keys = [metric_key(name) for name in names]
    assert len(set(keys)) == len(names) and metric_key("mine:größe") == "mine.größe"
    for key in keys:
        _validate_metric_name(key)
