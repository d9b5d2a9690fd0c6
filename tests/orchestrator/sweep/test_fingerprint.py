"""A stored trial goes on, or is replayed, only while today's code would train and score it as before."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

from engine.errors import FinesweepError, InputError
from orchestrator.base.reporter import Reporter
from orchestrator.results import comparison
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine.fingerprint import TrainingCheck
from orchestrator.runners.engine.preflight import run_preflight
from orchestrator.spec.loading import load_spec

SEARCH = {"space.optimizer.lr": {"low": 1e-3, "high": 1e-2}, "search.pruner": "none", "train.steps": 1}
DATED = "{{ strftime_now('%d %b %Y') }}{% for message in messages %}{{ message['content'] }}<end>{% endfor %}"


def rewrite_record(sweeps, change):
    """Makes the stored trial look as if other code had run it."""
    with closing(sqlite3.connect(sweeps.store.optuna_db)) as database, database:
        ((text,),) = database.execute("SELECT value_json FROM trial_user_attributes")
        record = json.loads(text)
        change(record)
        database.execute("UPDATE trial_user_attributes SET value_json = ?", [json.dumps(record)])


def other(part):
    return lambda record: record["fingerprint"].update({part: "other"})


def older(section=None, **values):
    def change(record):
        del record["fingerprint"]
        if section:
            record[section].update(values)

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (other("train"), "other tokens"),
        (other("held_out"), "other tokens"),
        (other("adapter"), "other layers"),
        (older("counts", tokens=7), "other tokens: 7 before"),
        (older("metrics", base_eval_loss=5.0), "held-out loss was 5.0000"),
    ],
)
def test_a_trial_that_would_run_differently_is_not_resumed_or_replayed(sweeps, command, change, reason):
    sweeps.run(SEARCH | {"search.trials": 1})
    rewrite_record(sweeps, change)
    with pytest.raises(InputError, match=reason):
        sweeps.run(SEARCH | {"search.trials": 2})
    with pytest.raises(InputError, match=reason):
        command("replay", "sweep")
    assert "on the held-out data" in command("export", "sweep", "--out", "out")


def test_an_older_trial_that_runs_as_it_did_goes_on(sweeps):
    sweeps.run(SEARCH | {"search.trials": 1})
    rewrite_record(sweeps, older())
    assert [trial.state for trial in sweeps.run(SEARCH | {"search.trials": 2})] == ["complete"] * 2


@pytest.mark.parametrize(
    ("settings", "today", "reason"),
    [
        ({}, {"adapter.targets": "attention"}, "other layers"),
        ({"model.chat_template": DATED}, {"model.template_date": None}, "date, which was not pinned"),
        ({"adapter.train_tokens": ["<|yes|>"], "generation.examples": 1}, {}, r"lacked <\|yes\|>"),
    ],
)
def test_what_else_tells_that_an_older_trial_ran_differently(sweeps, warm_pool, settings, today, reason):
    (trial,) = sweeps.run(settings | {"generation.max_new_tokens": 1})
    preflight = run_preflight(
        load_spec(sweeps.folder / "sweep.yaml"), warm_pool.first(), sweeps.store.cache, Reporter()
    )
    config = trial.config.with_values(today)
    old = trial.model_copy(update={"fingerprint": None, "config": config})
    check = TrainingCheck(StoredSweep("sweep", sweeps.store), preflight.held_out, warm_pool.first())
    assert re.search(reason, check.difference(old, config, preflight.train_file(config)))


def test_an_adapter_whose_held_out_tokens_have_changed_is_checked_on_its_own_text(sweeps, command):
    sweeps.run()
    rewrite_record(sweeps, lambda record: record["metrics"].update(eval_loss=1.0))
    with pytest.raises(FinesweepError, match="Nothing was exported"):
        command("export", "sweep", "--out", "out")
    rewrite_record(sweeps, other("held_out"))
    printed = command("export", "sweep", "--out", "out")
    assert "the text saved with it" in printed and "other tokens" in printed


def test_compare_gives_no_difference_between_runs_on_other_tokens(sweeps):
    (trial,) = sweeps.run()
    alike = trial.model_copy(update={"hardware": "another"})
    changed = alike.model_copy(update={"fingerprint": trial.fingerprint.model_copy(update={"held_out": "other"})})
    old = alike.model_copy(update={"fingerprint": None, "metrics": trial.metrics | {"base_eval_loss": 1.0}})
    (compared,) = comparison.configurations([("a", trial), ("b", alike), ("c", changed), ("d", old)])
    assert [compared.difference(result, "eval_loss") for result in (alike, changed, old)] == [0, None, None]
    assert "scored on other tokens on another" in comparison.notices([compared])[0]
