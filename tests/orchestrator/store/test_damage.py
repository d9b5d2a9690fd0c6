"""Stores that lose a file, or outlive the libraries that wrote them."""

import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace

import alembic.command
import pytest
import sqlalchemy

import finesweep
from engine.errors import FinesweepError, InputError
from orchestrator.results.stored import StoredSweep
from orchestrator.store.databases import revision_of
from orchestrator.store.ledger import read_trials
from orchestrator.store.store import Store
from orchestrator.tracking.connection import Tracking

RATES = {"space.optimizer.lr": [0.01, 1e-7, 1e30, 0.02], "search.sampler": "grid", "search.pruner": "auto"}
RATES |= {"search.trials": 3, "train.steps": 8}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def essentials(trials):
    return [(t.public(), t.config, t.config_digest, t.evaluations, t.total_steps, t.counts) for t in trials]


def test_a_lost_ledger_is_rebuilt_from_the_journals(sweeps):
    before = sweeps.run(RATES)
    assert [trial.state for trial in before] == ["complete", "complete", "failed"]
    adapter = files(sweeps.adapter(before[0]))
    sweeps.store.optuna_db.unlink()
    assert essentials(read_trials(sweeps.store, "sweep")) == essentials(before)
    *old, new = sweeps.run(RATES | {"search.trials": 4})
    assert essentials(old) == essentials(before)
    assert (new.number, new.params) == (3, {"optimizer.lr": 0.02})
    assert files(sweeps.adapter(before[0])) == adapter
    assert "had lost 3" in sweeps.output


def test_a_rebuilt_ledger_goes_on_as_the_lost_one_would_have(sweeps):
    space = {"space.optimizer.lr": {"low": 1e-4, "high": 0.1, "log": True}, "space.optimizer.beta1": [0.5, 0.7, 0.9]}
    settings = space | {"search.pruner": "none", "train.steps": 1}
    for name in ("sweep", "lost"):
        drawn = sweeps.run(settings | {"search.trials": 5}, name=name)
    assert any(trial.runs_whole for trial in drawn)
    unbroken = sweeps.run(settings | {"search.trials": 7})
    sweeps.store.optuna_db.unlink()
    rebuilt = sweeps.run(settings | {"search.trials": 7}, name="lost")
    assert [(t.params, t.runs_whole) for t in rebuilt] == [(t.params, t.runs_whole) for t in unbroken]


def test_an_older_copy_of_the_ledger_catches_up(sweeps):
    sweeps.run(RATES | {"search.trials": 1})
    older = sweeps.store.optuna_db.read_bytes()
    before = sweeps.run(RATES)
    sweeps.store.optuna_db.write_bytes(older)
    assert essentials(sweeps.run(RATES)) == essentials(before)


def lose_a_trial_everywhere(store):
    store.optuna_db.unlink()
    shutil.rmtree(store.trial("sweep", 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lose_a_trial_everywhere, "has trial 1"),
        (lambda store: store.optuna_db.write_text("not a database" * 99), "move it away"),
        (lambda store: (store.sweep("sweep") / "sweep.json").unlink(), "sweep.json is missing"),
        (lambda store: (store.sweep("sweep") / "sweep.json").write_text("{"), "is damaged"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_untouched(sweeps, damage, message):
    sweeps.run(RATES)
    damage(sweeps.store)
    before = files(sweeps.store.sweep("sweep") / "trials")
    with pytest.raises(InputError, match=message):
        sweeps.run(RATES | {"search.trials": 4})
    assert files(sweeps.store.sweep("sweep") / "trials") == before


def test_a_name_that_the_file_system_takes_for_another_is_refused(sweeps, monkeypatch):
    sweeps.run(name="Mine")
    before = files(sweeps.store.sweep("Mine"))
    monkeypatch.setattr(Store, "sweep", lambda store, name: store.root / "sweeps" / name.capitalize())
    with pytest.raises(InputError, match="cannot tell 'mine' from the existing sweep 'Mine'"):
        sweeps.run(name="mine")
    assert files(sweeps.store.sweep("Mine")) == before


def collect_garbage(client, run):
    client.delete_run(run.run_id)
    client._tracking_client.store._hard_delete_run(run.run_id)


def test_whatever_mlflow_loses_is_sent_again(sweeps):
    losses = {
        "the database": lambda client, run: sweeps.store.mlflow_db.unlink(),
        "a run": lambda client, run: client.delete_run(run.run_id),
        "a run, for good": collect_garbage,
        "the experiment": lambda client, run: client.delete_experiment(run.experiment_id),
        "its name": lambda client, run: client.rename_experiment(run.experiment_id, "renamed"),
    }
    first, *_ = sweeps.run(RATES)
    curve = sweeps.curve(first, "train_loss")
    for what, lose in losses.items():
        lose(sweeps.mlflow, sweeps.mlflow.get_run(first.run_id).info)
        assert "no run of trial 0" in StoredSweep("sweep", sweeps.store).not_in_mlflow(), what
        trials = first, *_ = sweeps.run(RATES)
        stored = StoredSweep("sweep", sweeps.store)
        assert sorted((run.public() for _, run in stored.runs), key=str) == [t.public() for t in trials], what
        assert stored.not_in_mlflow() is None
        assert sweeps.curve(first, "train_loss") == curve
        assert len(sweeps.mlflow.get_metric_history(first.run_id, "train_loss")) == len(curve)
        assert "adapter" in [found.path for found in sweeps.mlflow.list_artifacts(first.run_id)]


def test_metrics_arrive_though_files_cannot_be_uploaded(sweeps):
    blocked = sweeps.folder / "blocked"
    blocked.write_text("a file where the folder should be")
    sweeps.mlflow.create_experiment("sweep", (blocked / "artifacts").as_uri())
    (trial,) = sweeps.run()
    run = sweeps.mlflow.get_run(trial.run_id)
    assert (run.info.status, run.data.metrics["eval_loss"]) == ("FINISHED", trial.metrics["eval_loss"])
    assert sweeps.output.count("could not be uploaded") == 1
    assert "Not a directory" in sweeps.output
    blocked.unlink()
    sweeps.run()
    assert "adapter" in [found.path for found in sweeps.mlflow.list_artifacts(trial.run_id)]
    assert "could not be uploaded" not in sweeps.output and "not reached MLflow" not in sweeps.output


def test_a_missing_storage_library_is_named(sweeps, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)  # so that nothing is ever sent
    sweeps.mlflow.create_experiment("sweep", "s3://bucket/folder")
    (trial,) = sweeps.run()
    assert sweeps.mlflow.get_run(trial.run_id).data.metrics["eval_loss"] == trial.metrics["eval_loss"]
    assert "Install boto3" in sweeps.output


def step_back(store, steps):
    """Undoes MLflow's own latest migrations, which leaves what an earlier MLflow would have written."""
    from mlflow.store.db.utils import _get_alembic_config

    uri = f"sqlite:///{store.mlflow_db}"
    config = _get_alembic_config(uri)
    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).begin() as connection:
        config.attributes["connection"] = connection
        alembic.command.downgrade(config, f"-{steps}")


@pytest.mark.parametrize("steps", [1, 2])
def test_an_earlier_mlflows_database_is_migrated_on_a_copy(sweeps, steps):
    (trial,) = sweeps.run()
    head = revision_of(sweeps.store.mlflow_db)
    step_back(sweeps.store, steps)
    old, original = revision_of(sweeps.store.mlflow_db), sweeps.store.mlflow_db.read_bytes()

    def die_halfway(uri):
        with closing(sqlite3.connect(uri.removeprefix("sqlite:///"))) as database:
            database.execute("DROP TABLE metrics")
        raise RuntimeError("cut short")

    with pytest.raises(FinesweepError, match="untouched"):
        sweeps.store.database(sweeps.store.mlflow_db, replace(Tracking(sweeps.store)._schema(), upgrade=die_halfway))
    assert sweeps.store.mlflow_db.read_bytes() == original

    assert [run.public() for _, run in StoredSweep("sweep", sweeps.store).runs] == [trial.public()]
    (kept,) = sweeps.store.root.glob("mlflow.db.before-*")
    assert (revision_of(kept), revision_of(sweeps.store.mlflow_db)) == (old, head)
    assert old != head


@pytest.mark.parametrize(("file", "library"), [("mlflow.db", "MLflow"), ("optuna.db", "Optuna")])
def test_a_later_librarys_database_is_refused_untouched(sweeps, file, library):
    sweeps.run()
    with closing(sqlite3.connect(sweeps.store.root / file)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'tomorrow'")
    before = (sweeps.store.root / file).read_bytes()
    with pytest.raises(InputError, match=f"newer {library}"):
        finesweep.trials("sweep", sweeps.store.root)
        StoredSweep("sweep", sweeps.store).not_in_mlflow()
    assert (sweeps.store.root / file).read_bytes() == before
