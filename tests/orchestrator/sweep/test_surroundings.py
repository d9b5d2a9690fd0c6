"""What changes around a running sweep, and is no fault of its settings."""

import errno
import json
import shutil

import httpx2 as httpx
import pytest

from engine.config import DataConfig
from engine.data.split import prepare, sampled
from engine.errors import InputError, OutsideError
from engine.failures.modes import outside_cause
from orchestrator.report.progress import SweepProgress
from orchestrator.store.ledger import read_trials
from tests.support import write_data

GRID = {"search.sampler": "grid", "search.pruner": "none"}


def after_trial(monkeypatch, number, act):
    def ended(_, trial):
        if trial.number == number and trial.finished:
            act()

    monkeypatch.setattr(SweepProgress, "ended", ended)


def states(trials):
    return [trial.state for trial in trials]


@pytest.mark.parametrize("most", [1, 7, 31, 32, 500])
def test_a_sample_of_the_split_is_the_sample_that_reading_gives(data, tmp_path, most):
    config = DataConfig(train=str(data), eval=0.2, seed=3)
    read = prepare(config.model_copy(update={"max_train_examples": most}), tmp_path)
    whole = prepare(config, tmp_path)
    taken = sampled(whole, most, 3)
    noticed = {"notices", "eval_recalled"}
    assert taken.model_dump(exclude=noticed) == read.model_dump(exclude=noticed)
    assert taken.model_dump(include=noticed) == whole.model_dump(include=noticed)


def test_data_that_is_edited_during_a_sweep_is_not_read_again(sweeps, monkeypatch):
    file = write_data(sweeps.folder / "data.jsonl")
    settings = GRID | {"data.train": str(file), "space.data.max_train_examples": [30, 20, 10]}
    undisturbed = sweeps.run(settings, name="undisturbed")
    after_trial(monkeypatch, 0, lambda: write_data(file, 90))
    edited = sweeps.run(settings)
    assert [trial.counts.examples for trial in edited] == [30, 20, 10]
    assert [(t.data_digest, t.evaluations) for t in edited] == [(t.data_digest, t.evaluations) for t in undisturbed]


def test_a_model_that_goes_missing_stops_the_sweep_and_costs_no_trial(sweeps, tiny, monkeypatch):
    model = shutil.copytree(tiny, sweeps.folder / "model")
    settings = GRID | {"model.name": str(model), "space.adapter.rank": [2, 4, 8]}
    undisturbed = sweeps.run(settings, name="undisturbed")
    after_trial(monkeypatch, 0, lambda: model.rename(sweeps.folder / "away"))
    with pytest.raises(OutsideError, match="model is gone"):
        sweeps.run(settings)
    assert states(read_trials(sweeps.store, "sweep")) == ["complete"]
    (sweeps.folder / "away").rename(model)
    assert [(t.config_digest, t.evaluations) for t in sweeps.run(settings)] == [
        (t.config_digest, t.evaluations) for t in undisturbed
    ]


def test_a_model_that_is_overwritten_stops_the_sweep(sweeps, tiny, monkeypatch):
    model = shutil.copytree(tiny, sweeps.folder / "model")
    config = json.loads((model / "config.json").read_text()) | {"rms_norm_eps": 0.1}
    after_trial(monkeypatch, 0, lambda: (model / "config.json").write_text(json.dumps(config)))
    with pytest.raises(OutsideError, match="has changed"):
        sweeps.run(GRID | {"model.name": str(model), "space.adapter.rank": [2, 4]})


def test_a_file_that_the_worker_cannot_read_interrupts_the_trial(sweeps, monkeypatch):
    settings = GRID | {"data.train": str(write_data(sweeps.folder / "own.jsonl", 47))}
    settings |= {"space.adapter.rank": [2, 4], "generation.examples": 1, "generation.max_new_tokens": 1}
    after_trial(monkeypatch, 0, lambda: shutil.rmtree(sweeps.store.cache))
    with pytest.raises(OutsideError, match="FileNotFoundError"):
        sweeps.run(settings)
    assert states(read_trials(sweeps.store, "sweep")) == ["complete", "interrupted"]
    assert states(sweeps.run(settings)) == ["complete", "complete"]


def answered(status):
    request = httpx.Request("GET", "http://127.0.0.1/model")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status, request=request))


@pytest.mark.parametrize(
    ("cause", "outside"),
    [
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (httpx.ConnectError("refused"), True),
        (answered(503), True),
        (answered(429), True),
        (answered(404), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (ValueError("a wrong shape"), False),
    ],
)
def test_an_outage_is_told_from_a_refusal(cause, outside):
    wrapped = OSError("the library's own words")
    wrapped.__cause__ = cause
    assert outside_cause(wrapped) is (cause if outside else None)


def test_failed_settings_are_tried_again_as_new_trials(sweeps):
    settings = GRID | {"space.optimizer.eps": [0.0, 1e-8], "search.trials": 2}
    first = sweeps.run(settings)
    assert states(first) == ["failed", "complete"]
    assert sweeps.run(settings) == first
    *old, again = sweeps.run(settings, retry_failed=True)
    assert old == first
    assert (again.number, again.retry_of, again.config_digest) == (2, 0, first[0].config_digest)
    assert sweeps.mlflow.get_run(again.run_id).data.tags["trial.retry_of"] == "0"
    assert [trial.retry_of for trial in sweeps.run(settings, retry_failed=True)] == [None, None, 0, 2]
    wider = sweeps.run(settings | {"space.optimizer.eps": [0.0, 1e-8, 1e-6, 1e-4], "search.trials": 3})
    assert [trial.params["optimizer.eps"] for trial in wider[4:]] == [1e-6]


SCORED = {"search.objective": "mine:score", "generation.max_new_tokens": 3}


def write_metric(sweeps, body):
    (sweeps.folder / "mine.py").write_text(f"def score(answers, references):\n    {body}\n")


@pytest.mark.parametrize("body", ["return answers.mean()", "return None", "return float('nan')"])
def test_a_metric_that_cannot_work_is_refused_before_any_trial(sweeps, body):
    write_metric(sweeps, body)
    with pytest.raises(InputError, match="mine:score failed"):
        sweeps.run(SCORED)
    assert not sweeps.store.names()


def test_a_metric_that_fails_only_on_perfect_answers_is_accepted(sweeps):
    write_metric(sweeps, "return 1 / sum(a != r for a, r in zip(answers, references))")
    assert sweeps.run(SCORED)[0].metrics["mine:score"] == 1 / 8


def test_a_metric_that_raises_later_loses_no_training(sweeps):
    write_metric(sweeps, "return {text: 1 for text in references}[answers[0]]")
    with pytest.raises(OutsideError, match="KeyError"):
        sweeps.run(SCORED)
    (stopped,) = read_trials(sweeps.store, "sweep")
    write_metric(sweeps, "return len(answers)")
    (trial,) = sweeps.run(SCORED)
    assert (stopped.state, trial.state, trial.metrics["mine:score"]) == ("interrupted", "complete", 8)
    assert "continuing from its checkpoint at step 1" in sweeps.output and list(trial.scores) == [1, 2, 3, 4]
    assert sweeps.mlflow.get_run(trial.run_id).data.metrics["mine.score"] == 8
