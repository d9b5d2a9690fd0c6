"""`replay` and `compare` on a copy of a store, and what they conclude."""

import json
import re
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from engine.config import TrialConfig, nest
from engine.errors import InputError
from engine.failures.modes import Failure
from finesweep.cli import app
from orchestrator.results import comparison
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from orchestrator.sweep.replay import select
from tests.support import COMMAND, finesweep, wait_for, write_data, write_spec

pytestmark = [pytest.mark.xdist_group("team"), pytest.mark.e2e]

LOSS = Objective(name="eval_loss")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def moved(tiny, basics, tmp_path_factory):
    """A folder with a sweep's store, model and data, none of them where the sweep ran."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(tiny, home / "model")
    write_data(home / "pairs.jsonl")
    settings = {key: value for key, value in basics.items() if key != "optimizer.lr"} | {
        "model.name": "model",
        "data.train": {"path": "pairs.jsonl", "columns": {"prompt": "completion", "completion": "prompt"}},
        "space.optimizer.lr": [1e-2, 1e-6, 1e30],
        "search.sampler": "grid",
        "search.pruner": "none",
    }
    invoke("run", write_spec(home / "rates.yaml", settings), "--hardware", "first", "--store", home / "mlruns")
    return home.rename(home.with_name("moved"))


@pytest.fixture
def here(moved, tmp_path, monkeypatch):
    folder = shutil.copytree(moved, tmp_path / "copy")
    monkeypatch.chdir(folder)
    by_rate = {trial.params["optimizer.lr"]: trial for trial in stored().trials}
    return SimpleNamespace(folder=folder, best=by_rate[1e-2], second=by_rate[1e-6], failed=by_rate[1e30])


PATHS = ("--set", "data.train=pairs.jsonl", "--set", "model.name=model")


def stored():
    return StoredSweep("rates", Store("mlruns"))


def test_selection(here):
    def chosen(top=None, numbers=(), failed=False, default_top=1):
        return select(stored(), top, numbers, failed, default_top)

    assert chosen() == [here.best]
    assert chosen(default_top=2) == chosen(top=9) == [here.best, here.second]
    assert chosen(failed=True) == [here.failed]
    assert chosen(top=1, numbers=[here.failed.number, here.best.number], failed=True) == [here.best, here.failed]


def test_a_replay_reproduces_its_original_and_leaves_the_sweep_alone(here):
    ranking, study = invoke("trials", "rates", "--json"), (here.folder / "mlruns/optuna.db").read_bytes()
    changes = ("--set", "limits.stall_time=5m", "--set", "execution.micro_batch_size=2")
    output = invoke("replay", "rates", "--top", 1, "--failed", "--hardware", "second", *PATHS, *changes)
    assert here.failed.failure.remedy in output
    compared = {one["config_digest"]: one for one in json.loads(invoke("compare", "rates", "--json"))}
    assert len(compared) == 3
    best, failed = compared[here.best.config_digest], compared[here.failed.config_digest]
    assert best["params"] == {"optimizer.lr": 0.01} and list(best["hardware"]) == ["first", "second"]
    (again,) = best["hardware"]["second"]
    assert (again["state"], again["failure_mode"], again["versions"]) == ("complete", None, here.best.versions)
    assert again["metrics"]["eval_loss"] == pytest.approx(here.best.metrics["eval_loss"], rel=1e-4)
    assert again["replay"] == {"limits.stall_time": "5m", "execution.micro_batch_size": 2}
    assert [result["failure_mode"] for result in failed["hardware"]["second"]] == [here.failed.failure.mode]
    assert invoke("trials", "rates", "--json") == ranking
    assert (here.folder / "mlruns/optuna.db").read_bytes() == study
    assert not list(here.folder.glob("mlruns/replays/*"))


def test_a_killed_replay_is_closed_by_the_next_which_tests_the_lead_over_seeds(here):
    command = [*COMMAND, "replay", "rates", *PATHS, "--set", "train.steps=1000000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as endless:
        try:
            wait_for(lambda: endless.poll() is not None or any(t.replay and t.hardware for _, t in stored().runs), 300)
            with pytest.raises(InputError, match="already"):
                invoke("replay", "rates", *PATHS)
        finally:
            endless.kill()
    assert endless.returncode == -signal.SIGKILL

    output = finesweep("replay", "rates", "--seeds", 3, *PATHS).stdout
    killed, *replays = (trial for _, trial in stored().runs if trial.replay is not None)
    assert (killed.state, stored().tracking.client.get_run(killed.run_id).info.status) == ("interrupted", "KILLED")
    assert not list(here.folder.glob("mlruns/replays/*"))
    assert [(t.number, t.config.seed) for t in replays] == [
        (original.number, seed) for original in (here.best, here.second) for seed in (1, 2, 3)
    ]
    losses = [trial.metrics["eval_loss"] for trial in replays[:3]]
    assert len(set(losses)) == 3 and f"{sum(losses) / 3:.4f}" in output
    gap = rf"Trial {here.second.number} is [\d.]+ behind in eval_loss, over 3 seeds\."
    assert re.search(rf"{gap} That is more than luck with the seeds", output), output
    assert "with seed=2" in invoke("compare", "rates")
    changed = finesweep("replay", "rates", "--seeds", 2, "--set", "train.steps=2", *PATHS).stdout
    assert f"Trial {here.best.number} in these replays" in changed and "Verdict" not in changed


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--trial", 7], "has no trial 7"),
        (["--seeds", 2, "--set", "seed=4"], "cannot go with"),
        (["--set", "name=other"], "belongs to the sweep"),
        (["--set", "search.trials=2"], "belongs to the sweep"),
        (["--set", "space.adapter.rank=[2, 4]"], "belongs to the sweep"),
        (["--set", "tracking.uri=sqlite:///other.db"], "pass --tracking"),
        (["--set", "data.seed=1"], "changes what is scored"),
        (["--set", "optimizer.lrr=1"], "did you mean optimizer.lr"),
        ([], "--set data.train=PATH"),
        (PATHS[:2], "--set model.name=PATH"),
        ([*PATHS, "--set", "data.eval=0.5"], "not the data that trial"),
    ],
)
def test_bad_input(here, arguments, reason):
    with pytest.raises(InputError, match=reason):
        invoke("replay", "rates", *arguments)


def test_other_data_is_refused(here):
    write_data(here.folder / "pairs.jsonl", count=41)
    with pytest.raises(InputError, match=f"the trial's is {here.best.data_digest[:12]}"):
        invoke("replay", "rates", *PATHS)


def result(digest="a", hardware="old card", loss=None, number=0, seed=0, **fields):
    """Complete with a loss, else failed."""
    config = TrialConfig.model_validate(nest({"model.name": "a/b", "data.train": "/data.csv", "seed": seed}))
    failure = Failure(mode="unsupported", phase="train", step=5, evidence="no bf16", remedy="Use fp16.")
    outcome = {"state": "complete", "metrics": {"eval_loss": loss}} if loss else {"state": "failed", "failure": failure}
    known = {"number": number, "params": {"adapter.rank": 8}, "config": config, "data_digest": "d"}
    return Trial(config_digest=digest, hardware=hardware, **known | outcome | fields)


def compare(*results):
    return comparison.configurations(("sweep", one) for one in results)


def test_a_changed_replay_stands_beside_its_original_with_the_difference():
    compared = compare(
        result("a", "new card", 1.0, versions={"torch": "2.13", "peft": "0.22"}),
        result("b", "new card", 2.0, number=1),
        result("a", "old card", replay={}, replay_of="a", versions={"torch": "2.11", "peft": "0.22"}),
        result("c", "old card", 1.25, replay={"model.precision": "fp16"}, replay_of="a"),
    )
    assert [one.digest for one in compared] == ["a", "c", "b"]
    changed = compared[1].public("eval_loss")
    assert (changed["replay_of"], changed["params"]) == ("a", {"adapter.rank": 8, "model.precision": "fp16"})
    assert changed["hardware"]["old card"][0]["difference"] == 0.25
    row = comparison.table(compared, [LOSS])[1][2]
    assert row[:6] == ["0", "with model.precision=fp16", "old card", "complete", "1.2500", "+0.2500"]
    assert comparison.notices(compared) == [
        "Trial 0 fails on old card (unsupported) and works on new card",
        "Trial 0 fails on old card (unsupported) and works there with model.precision=fp16",
        "torch differs: 2.13 on new card; 2.11 on old card",
    ]


def test_only_a_newest_result_that_got_far_enough_counts_as_working():
    mended = compare(result(), result(hardware="new card", loss=1.0), result(loss=1.0, replay={}))
    assert [one["state"] for one in mended[0].public("eval_loss")["hardware"]["old card"]] == ["failed", "complete"]
    assert comparison.notices(mended) == []
    for steps, remarks in ((2, 0), (8, 1)):
        pruned = result(hardware="new card", loss=1.0, state="pruned", metrics={"steps": steps})
        assert len(comparison.notices(compare(pruned, result()))) == remarks
