"""No command destroys what a sweep needs, or advises what cannot be done."""

import json
import os
import shlex
from pathlib import Path

import pytest

import finesweep
from engine.errors import InputError
from orchestrator.export.folder import put_in_place
from orchestrator.results.stored import StoredSweep
from orchestrator.store.ledger import read_trials
from tests.support import write_data

GRID = {"search.sampler": "grid", "search.pruner": "none"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("key", "flags"), [("model.name", ["--merged"]), ("adapter.init_from", [])])
def test_an_export_that_a_sweep_builds_on_is_not_replaced(sweeps, command, key, flags):
    sweeps.run(name="first")
    command("export", "first", "--out", "built", *flags)
    sweeps.run({key: "./built"}, name="second")
    (sweeps.folder / "link").symlink_to("built")
    before = contents(sweeps.folder / "built")
    for sweep, out in [("second", "built"), ("first", "built"), ("second", "link")]:
        with pytest.raises(InputError, match=f"would change {key} of the sweep 'second'"):
            command("export", sweep, "--out", out, "--force")
    assert contents(sweeps.folder / "built") == before


def test_answers_are_not_written_over_or_into_the_data(sweeps, command, data):
    (sweeps.folder / "rows").mkdir()
    write_data(sweeps.folder / "rows" / "a.jsonl")
    write_data(sweeps.folder / "dev.jsonl", 4)
    sweeps.run({"data.train": "rows", "data.eval": "dev.jsonl"})
    for out, key in [("rows/a.jsonl", "train"), ("rows/new.csv", "train"), ("dev.jsonl", "eval")]:
        with pytest.raises(InputError, match=f"would change data.{key}"):
            command("predict", "sweep", data, "--out", out, "--force")
    with pytest.raises(InputError, match="not replaced"):
        command("init", "--data", "rows", "--out", "dev.jsonl", "--force")


def test_clean_spares_an_adapter_that_another_sweep_continues(sweeps, command):
    worse, _ = sweeps.run(GRID | {"space.optimizer.lr": [1e-6, 1e-2], "optimizer.lr": None})
    sweeps.run({"adapter.init_from": str(sweeps.adapter(worse))}, name="next")
    command("clean", "sweep", "--keep", 0)
    with pytest.raises(InputError, match=r"adapter\.init_from of the sweep 'next'"):
        command("clean", "sweep", "--all")
    with pytest.raises(InputError, match=r"--restart would move adapter\.init_from"):
        sweeps.run(restart=True)
    assert [sweeps.adapter(trial).exists() for trial in read_trials(sweeps.store, "sweep")] == [True, False]


def test_clean_keeps_tied_trials_and_the_advice_always_works(sweeps, command):
    def follow_the_choice():
        (advice,) = (piece for piece in finesweep.best("sweep")["advice"] if "close rivals" in piece)
        arguments = shlex.split(advice.partition(": finesweep ")[2])
        command(*arguments)
        return arguments[0]

    trials = sweeps.run(GRID | {"space.optimizer.max_grad_norm": [1e3, 1e4]})
    command("clean", "sweep")
    assert finesweep.best("sweep")["tied_with"] == [1]
    assert all(sweeps.adapter(trial).exists() for trial in trials)
    command("clean", "sweep", "--keep", 0)
    assert [follow_the_choice(), follow_the_choice()] == ["replay", "export"]


def test_a_pruned_trial_that_was_replayed_can_be_exported_and_trained_on_all_data(sweeps, command, data):
    settings = {"space.adapter.alpha": [16, 1e-3, 8], "train.steps": 16}
    assert sweeps.run(settings | {"search.sampler": "grid"})[1].state == "pruned"
    with pytest.raises(InputError, match="`finesweep replay` with --trial 1"):
        finesweep.export("sweep", "out", trial=1)
    command("replay", "sweep", "--trial", 1, "--seeds", 2)
    losses = [run.metrics["eval_loss"] for _, run in StoredSweep("sweep", sweeps.store).runs if run.replay]
    assert finesweep.export("sweep", "out", trial=1)["loss"] == pytest.approx(min(losses), abs=1e-5)
    assert json.loads(command("evaluate", "sweep", "--trial", 1, "--data", data, "--json"))["trial"] == 1
    command("final", "sweep", "--trial", 1)
    assert read_trials(sweeps.store, "sweep-final")[0].config.adapter.alpha == 1e-3


def test_a_sweep_confirms_its_leaders_while_a_replay_runs(sweeps):
    settings = GRID | {"space.optimizer.lr": [1e-2, 1e-3], "optimizer.lr": None, "search.confirm": 2}
    with sweeps.store.own("sweep", "replay"):
        sweeps.run(settings)
    assert sum(run.replay is not None for _, run in StoredSweep("sweep", sweeps.store).runs) == 4


def test_replacing_an_export_keeps_backups_and_can_be_interrupted(tmp_path, monkeypatch):
    def files(folder, text, *names):
        folder.mkdir(parents=True)
        for name in ("README.md", *names):
            (folder / name).write_text(text)
        return folder

    backups = ["adapter_model.safetensors.bak", "model_v1_backup.safetensors"]
    out = files(tmp_path / "out", "old", "model-00001-of-00002.safetensors", *backups)
    new = files(tmp_path / "scratch" / "new", "new", "adapter_model.safetensors")
    before, rename = sorted(os.listdir(out)), Path.rename

    def interrupted(source, destination):
        if destination == out / "adapter_model.safetensors":
            raise KeyboardInterrupt
        return rename(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupted)
        put_in_place(new, out, new.parent)
    assert sorted(os.listdir(out)) == before and (out / "README.md").read_text() == "old"
    (new.parent / "replaced").rmdir()
    put_in_place(new, out, new.parent)
    assert sorted(os.listdir(out)) == ["README.md", "adapter_model.safetensors", *backups]
