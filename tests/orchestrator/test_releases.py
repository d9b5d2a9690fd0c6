"""What each release stored still opens whole. `tests/releases/make_store.py` says how the archives are made."""

import json
import tarfile

import pytest
from pydantic import create_model
from typer.testing import CliRunner

import orchestrator
from engine import config
from engine.errors import InputError
from orchestrator.cli import app
from orchestrator.replay import runner as replay_runner
from orchestrator.store import identity
from orchestrator.store.store import FORMAT, Store
from orchestrator.sweep import runner
from orchestrator.sweep.stored import StoredSweep
from orchestrator.workers import temporary
from tests.support import ROOT

ARCHIVES = sorted((ROOT / "tests" / "releases").glob("format-*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def release(request, tmp_path, warm_pool, monkeypatch):
    """Works in a copy of the release's folder, and gives what its commands printed there."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for module, name in ((runner, "_pool"), (replay_runner, "LocalPool"), (temporary, "LocalPool")):
        monkeypatch.setattr(module, name, lambda *_: warm_pool)
    return {path.stem: json.loads(path.read_bytes()) for path in tmp_path.glob("*.json")}


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_holds(now, then):
    """Fields may have been added since, and none may have changed."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_it_opens_whole(release):
    assert [trial["state"] for trial in release["trials"]] == ["complete", "pruned", "failed", "interrupted"]
    assert_holds(json.loads(command("trials", "old", "--json")), release["trials"])
    assert_holds(json.loads(command("compare", "old", "--json")), release["compare"])
    stored = StoredSweep("old", Store("mlruns"))
    assert [trial.replay is not None for _, trial in stored.runs].count(True) == 1
    assert len(stored.curve(stored.trial(0), "train_loss")) == 120
    assert len(stored.answers(stored.trial(0))) == 2
    assert "adapter" in [found.path for found in stored.tracking.client.list_artifacts(stored.trial(0).run_id)]
    command("report", "old", "--out", "report.html")


def test_it_resumes_through_the_documented_calls(release, capsys):
    spec = orchestrator.load_spec("old.yaml", {"search.trials": 4})
    trials = orchestrator.run(spec, store="mlruns", devices=(), cluster=None, hardware="third", restart=False)
    assert trials == orchestrator.trials("old", store="mlruns", tracking=None)
    assert_holds(trials[:3], release["trials"][:3])
    assert "continuing from its checkpoint" in capsys.readouterr().out
    unbroken = release["unbroken"][3]
    assert (trials[3]["state"], trials[3]["run_id"]) == (unbroken["state"], release["trials"][3]["run_id"])
    assert trials[3]["metrics"]["eval_loss"] == pytest.approx(unbroken["metrics"]["eval_loss"], abs=1e-4)
    assert orchestrator.run("old.yaml")[4]["params"] == release["unbroken"][4]["params"]
    assert json.loads((Store("mlruns").root / "store.json").read_bytes())["format"] == FORMAT
    assert issubclass(orchestrator.InputError, orchestrator.FinesweepError)
    with pytest.raises(orchestrator.InputError, match="seed: 0 before, 1 now"):
        orchestrator.run(orchestrator.load_spec("old.yaml", ["seed=1"]))


def test_a_replay_lines_up_with_the_old_runs(release):
    command("replay", "old", "--hardware", "third", "--set", "model.name=./model", "--set", "data.train=data.jsonl")
    compared = json.loads(command("compare", "old", "--json"))
    assert len(compared) == len(release["compare"])
    runs = [trial for _, trial in StoredSweep("old", Store("mlruns")).runs if trial.number == 0]
    assert [trial.hardware for trial in runs] == ["first", "second", "third"]
    assert len({trial.config_digest for trial in runs}) == 1
    assert runs[2].metrics["eval_loss"] == pytest.approx(runs[0].metrics["eval_loss"], abs=1e-4)


def test_it_exports(release):
    printed = command("export", "old", "--out", "adapter", "--set", "model.name=./model")
    assert f"scores {release['trials'][0]['metrics']['eval_loss']:.4f} on the held-out data" in printed


def test_a_setting_that_is_added_counts_only_away_from_its_default(release, monkeypatch):
    stored = StoredSweep("old", Store("mlruns"))
    old = stored.trial(0)
    train = create_model("Train", __base__=config.TrainConfig, novelty=(int, 7))
    later = create_model("Later", __base__=config.TrialConfig, train=(train, ...))
    monkeypatch.setitem(config.DEFAULTS, "train.novelty", 7)
    settings = old.config.flat() | {"model.name": str(Store(".").root / "model")}
    same, other = (later.model_validate(config.nest(settings | {"train.novelty": value})) for value in (7, 8))
    assert identity.config_digest(same, old.data_digest) == old.config_digest
    assert identity.config_digest(other, old.data_digest) != old.config_digest
    changed = stored.info.model_copy(update={"settings": identity.learned_settings(other)})
    with pytest.raises(InputError, match=r"train\.novelty: 7 before, 8 now"):
        identity.refuse_changes(stored.info, changed)


def test_a_file_that_is_read_differently_now_is_given_as_the_reason(release):
    # The first release passed over this column, so the stored sweep is just what it made of such a file.
    data = Store(".").root / "data.jsonl"
    rows = [json.loads(line) | {"label": number % 3 > 0} for number, line in enumerate(data.read_text().splitlines())]
    data.write_text("\n".join(map(json.dumps, rows)))
    reason = "finesweep reads this data differently now .*marked as bad"
    with pytest.raises(InputError, match=reason) as refusal:
        orchestrator.run("old.yaml")
    assert "the data's content" not in str(refusal.value)
    with pytest.raises(InputError, match=reason):
        command("replay", "old", "--set", "model.name=./model", "--set", "data.train=data.jsonl")
    assert_holds(json.loads(command("trials", "old", "--json")), release["trials"])
    command("report", "old", "--out", "report.html")
    printed = command("export", "old", "--out", "adapter", "--set", "model.name=./model")
    assert f"scores {release['trials'][0]['metrics']['eval_loss']:.4f} on the held-out data" in printed
