"""What each release stored still opens whole. `tests/releases/make_store.py` says how the archives are made."""

import json
import tarfile

import pytest
from pydantic import create_model
from typer.testing import CliRunner

import finesweep
from engine import config
from engine.errors import InputError
from finesweep.cli import app
from orchestrator.results.stored import StoredSweep
from orchestrator.store import identity
from orchestrator.store.store import FORMAT, Store
from orchestrator.tracking.sharing import shared_copy
from tests.support import ROOT, use_pool

ARCHIVES = ROOT / "tests" / "releases"
MOVED = ("--set", "model.name=./model")
only_format_1 = pytest.mark.parametrize("release", [1], indirect=True)
only_format_2 = pytest.mark.parametrize("release", [2], indirect=True)
only_format_3 = pytest.mark.parametrize("release", [3], indirect=True)
from_format_2 = pytest.mark.parametrize("release", [2, 3], indirect=True)


@pytest.fixture(params=[1, 2, 3], ids="format {}".format)
def release(request, tmp_path, warm_pool, monkeypatch):
    """Works in a copy of the release's folder, and gives what its commands printed there."""
    with tarfile.open(ARCHIVES / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    use_pool(monkeypatch, warm_pool)
    files = [*tmp_path.glob("*.json"), *tmp_path.glob("printed/*.json")]
    return {path.stem.removesuffix("-old"): json.loads(path.read_bytes()) for path in files}


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_holds(now, then):
    """Fields may have been added since, and none may have changed."""
    if isinstance(then, dict):
        for key in then.keys() - {"rendering"}:  # a version number of ours, which `compare` printed
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_it_opens_whole(release):
    assert [trial["state"] for trial in release["trials"][:3]] == ["complete", "pruned", "failed"]
    assert_holds(json.loads(command("trials", "old", "--json")), release["trials"])
    assert_holds(json.loads(command("compare", "old", "--json")), release["compare"])
    stored = StoredSweep("old", Store("mlruns"))
    assert [trial.replay is not None for _, trial in stored.runs].count(True) == 1
    assert len(stored.curve(stored.trial(0), "train_loss")) == 120
    assert len(stored.answers(stored.trial(0))) == 2
    assert "adapter" in [found.path for found in stored.tracking.client.list_artifacts(stored.trial(0).run_id)]
    command("report", "old", "--out", "report.html")


@only_format_1
def test_it_resumes_through_the_documented_calls(release, capsys):
    spec = finesweep.load_spec("old.yaml", {"search.trials": 4})
    trials = finesweep.run(spec, store="mlruns", devices=(), cluster=None, hardware="third", restart=False)
    assert trials == finesweep.trials("old", store="mlruns", tracking=None)
    assert_holds(trials[:3], release["trials"][:3])
    assert "continuing from its checkpoint" in capsys.readouterr().out
    unbroken = release["unbroken"][3]
    assert (trials[3]["state"], trials[3]["run_id"]) == (unbroken["state"], release["trials"][3]["run_id"])
    assert trials[3]["metrics"]["eval_loss"] == pytest.approx(unbroken["metrics"]["eval_loss"], abs=1e-4)
    assert finesweep.run("old.yaml")[4]["params"] == release["unbroken"][4]["params"]
    assert json.loads((Store("mlruns").root / "store.json").read_bytes())["format"] == FORMAT
    assert issubclass(finesweep.InputError, finesweep.FinesweepError)
    with pytest.raises(finesweep.InputError, match="seed: 0 before, 1 now"):
        finesweep.run(finesweep.load_spec("old.yaml", ["seed=1"]))


def test_a_replay_lines_up_with_the_old_runs(release):
    command(
        "replay",
        "old",
        "--hardware",
        "third",
        *MOVED,
        "--set",
        f"data.train={finesweep.load_spec('old.yaml').data.train}",
    )
    compared = json.loads(command("compare", "old", "--json"))
    assert len(compared) == len(release["compare"])
    runs = [trial for _, trial in StoredSweep("old", Store("mlruns")).runs if trial.number == 0]
    assert [trial.hardware for trial in runs] == ["first", "second", "third"]
    assert len({trial.config_digest for trial in runs}) == 1
    assert runs[2].metrics["eval_loss"] == pytest.approx(runs[0].metrics["eval_loss"], abs=1e-4)


def test_it_exports(release):
    printed = command("export", "old", "--out", "adapter", "--set", "model.name=./model")
    assert f"on the held-out data is {release['trials'][0]['metrics']['eval_loss']:.4f}" in printed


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
    changed = stored.source.identity.model_copy(update={"settings": identity.learned_settings(other)})
    with pytest.raises(InputError, match=r"train\.novelty: 7 before, 8 now"):
        identity.refuse_changes(stored.source.identity, changed)


@only_format_1
def test_a_file_that_is_read_differently_now_is_given_as_the_reason(release):
    # The first release passed over this column, so the stored sweep is just what it made of such a file.
    data = Store(".").root / "data.jsonl"
    rows = [json.loads(line) | {"label": number % 3 > 0} for number, line in enumerate(data.read_text().splitlines())]
    data.write_text("\n".join(map(json.dumps, rows)))
    reason = "If the files are unchanged, this one reads them differently"
    with pytest.raises(InputError, match=reason):
        finesweep.run("old.yaml")
    with pytest.raises(InputError, match=reason):
        command("replay", "old", "--set", "model.name=./model", "--set", "data.train=data.jsonl")
    assert_holds(json.loads(command("trials", "old", "--json")), release["trials"])
    command("report", "old", "--out", "report.html")
    printed = command("export", "old", "--out", "adapter", "--set", "model.name=./model")
    assert f"on the held-out data is {release['trials'][0]['metrics']['eval_loss']:.4f}" in printed


@from_format_2
def test_its_other_sweeps_open_whole(release):
    assert [trial["state"] for trial in release["trials-paused"]] == ["paused"] * 3 + ["interrupted"]
    for name in ("paused", "pairs", "folder", "old-final"):
        assert_holds(json.loads(command("trials", name, "--json")), release[f"trials-{name}"])
        command("report", name, "--out", "report.html")
    best = json.loads(command("best", "old", "--json"))
    assert (best["trial"], best["verdict"]) == (release["best"]["trial"], release["best"]["verdict"])
    assert best["leads"] == [pytest.approx(lead) for lead in release["best"]["leads"]]
    for name in ("pairs", "folder", "old-final"):
        command("export", name, "--out", f"{name}-out", *MOVED)


@from_format_2
def test_its_paused_trials_end_as_unbroken_ones_and_its_preference_sweep_goes_on(release):
    # Which of them are promoted is today's decision.
    resumed = zip(finesweep.run("paused.yaml"), release["unbroken"], strict=True)
    complete = [(now, unbroken) for now, unbroken in resumed if now["state"] == unbroken["state"] == "complete"]
    assert len(complete) == sum(trial["state"] == "complete" for trial in release["unbroken"])
    for now, unbroken in complete:
        # The release's own code differs by 8e-4 on another CPU, after 120 steps at the highest learning rate.
        assert now["metrics"]["eval_loss"] == pytest.approx(unbroken["metrics"]["eval_loss"], abs=2e-3)
    trials = finesweep.run(finesweep.load_spec("pairs.yaml", {"search.trials": 3}))
    assert_holds(trials[:2], release["trials-pairs"])
    assert trials[2]["state"] == "complete"


@only_format_2
def test_a_sweep_keeps_its_split_and_is_told_of_the_overlap(release):
    printed = command("run", "old.yaml", "--set", "space.optimizer.lr=[0.01, 0.012]", "--set", "search.pruner=none")
    assert "data.eval overlaps data.train" in printed
    old, *_, new = StoredSweep("old", Store("mlruns")).trials
    assert (new.number, new.data_digest) == (5, old.data_digest)
    assert new.metrics["base_eval_loss"] == pytest.approx(old.metrics["base_eval_loss"], abs=1e-5)
    assert all(lead["sample_margin"] < 0.05 for lead in finesweep.best("old")["leads"])

    # The sweep's data is now known to be here, so its system prompt is too.
    assert (
        json.loads(command("generate", "old", "Hi", "--trial", "0", "--json", *MOVED))["messages"][0]["content"]
        == "Be exact."
    )


@only_format_2
def test_a_sweep_that_trained_on_its_held_out_file_is_not_resumed(release):
    with pytest.raises(InputError, match="this one reads them differently"):
        finesweep.run("folder.yaml")


@only_format_2
def test_its_final_sweep_is_known_by_its_settings(release):
    assert "today's winner" not in command("best", "old-final")
    command("run", "old.yaml", "--restart", "--set", "space.optimizer.lr=[0.03]", "--set", "train.steps=2")
    assert "optimizer.lr 0.03, not 0.01" in command("best", "old-final")


@only_format_2
def test_its_examples_do_not_follow_its_adapters_to_a_server(release):
    stored = StoredSweep("old", Store("mlruns"))
    with shared_copy(stored.files(stored.winner())) as copy:
        sent = {path.name for path in copy.rglob("*.*")}
    assert sent == {"adapter_config.json", "adapter_model.safetensors", "row_scores.json", "spec.yaml"}


@only_format_3
def test_its_commands_sweeps_open_export_and_go_on(release):
    for name in ("trainer", "plain"):
        assert_holds(json.loads(command("trials", name, "--json")), release[f"trials-{name}"])
        assert finesweep.best(name)["trial"] == release[f"best-{name}"]["trial"]
        command("report", name, "--out", "report.html")
    command("export", "plain", "--out", "plain-out")
    assert "Reloaded with peft" in command("export", "trainer", "--out", "trainer-out", *MOVED)
    assert "did not record the program's files" in command("run", "plain.yaml", "--set", "search.trials=3")
    *old, new = finesweep.trials("plain")
    assert_holds(old, release["trials-plain"])
    assert new["state"] == "complete"
