"""A team's MLflow server, on a real PostgreSQL."""

import json
import math
import os
import shutil
import subprocess
from collections import Counter
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from typer.testing import CliRunner

from engine.config import TrialConfig, nest
from engine.errors import FinesweepError, InputError
from engine.failures.modes import Failure
from finesweep.cli import app
from orchestrator.results.stored import StoredSweep
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from orchestrator.store.trial_files import Cursor
from orchestrator.tracking import runs
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.writer import Writer
from tests.plugins import ARN
from tests.servers import HOST, PASSWORD, TOKEN, USER, Gate, free_port, mlflow_server, postgres
from tests.support import COMMAND, finesweep, wait_for, write_data, write_spec

pytestmark = pytest.mark.xdist_group("team")

SECRETS = (PASSWORD, quote(PASSWORD), TOKEN)
CREDENTIALS = {"MLFLOW_TRACKING_USERNAME": USER, "MLFLOW_TRACKING_PASSWORD": PASSWORD}
OBJECTIVE = """
from pathlib import Path
Path("imported").touch()
def length(answers, references):
    return sum(map(len, answers))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    with postgres() as database, mlflow_server(database, folder, port), Gate(port) as gate:
        yield SimpleNamespace(gate=gate, address=gate.address, folder=folder, database=database)


def with_password(address, password=PASSWORD):
    return address.replace("://", f"://{USER}:{quote(password)}@")


@pytest.fixture(scope="module")
def swept(server, tiny, tmp_path_factory):
    """A sweep over two chat templates, whose server went down in the first trial and came back after the last."""
    home = tmp_path_factory.mktemp("home")
    for name in ("terse", "wordy"):
        shutil.copytree(tiny, home / "models" / name)
    template = home / "models/wordy/chat_template.jinja"
    template.write_text(template.read_text().replace("{{ bos_token }}", "{{ bos_token }}Be very brief."))
    write_data(home / "models/pairs.jsonl")
    (home / "scores.py").write_text(OBJECTIVE)
    settings = {
        "space.model.name": ["models/terse", "models/wordy"],
        "model.trust_remote_code": True,
        "data.train": "models/pairs.jsonl",
        "data.eval": 0.2,
        "data.cutoff_len": 64,
        "train.steps": 4,
        "generation.examples": 1,
        "generation.max_new_tokens": 2,
        "search.sampler": "grid",
        "search.objective": ["eval_bits_per_byte", "scores:length"],
    }
    write_spec(home / "shared.yaml", settings)
    paths, log = [], home / "output"
    server.gate.is_down = lambda path: paths.append(path) or any("log-batch" in seen for seen in paths)
    with log.open("w") as output:
        environment = os.environ | {"MLFLOW_TRACKING_URI": with_password(server.address), "PYTHONUNBUFFERED": "1"}
        command = [*COMMAND, "run", "shared.yaml", "--hardware", "first"]
        run = subprocess.Popen(command, cwd=home, env=environment, stdout=output, stderr=output)
    try:
        signs = ("Trial 1 complete", "does not answer")
        wait_for(lambda: run.poll() is not None or all(sign in log.read_text() for sign in signs), 300)
        server.gate.is_down = lambda path: False
        assert run.wait(300) == 0, log.read_text()
    finally:
        run.kill()
    # A colleague has the files in another place.
    files = shutil.move(home / "models", tmp_path_factory.mktemp("colleague") / "files")
    return SimpleNamespace(home=home, files=files, output=log.read_text(), store=Store(home / "mlruns"))


@pytest.fixture
def colleague(tmp_path, monkeypatch):
    """An empty working folder, and credentials in the variables."""
    monkeypatch.chdir(tmp_path)
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    return tmp_path


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def leaks(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path for path in files if any(secret.encode() in path.read_bytes() for secret in SECRETS)]


def test_an_outage_costs_no_trial_and_no_metric(server, swept, colleague):
    assert "does not answer" in swept.output and "answers again" in swept.output
    local, remote = StoredSweep("shared", swept.store), StoredSweep("shared", Store("mlruns"), server.address)
    assert [trial.state for trial in remote.trials] == ["complete", "complete"]
    for own, read in zip(local.trials, remote.trials, strict=True):
        assert read.public() == own.public()
        assert [step for step, _ in remote.curve(read, "train_loss")] == [1, 2, 3, 4]
        assert remote.curve(read, "eval_loss") == local.curve(own, "eval_loss")
        assert remote.answers(read) == local.answers(own) != []


def test_reading_needs_only_the_address(server, swept, colleague, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_PASSWORD")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", TOKEN)
    assert [sweep["name"] for sweep in json.loads(invoke("trials", "--json", "--tracking", server.address))] == [
        "shared"
    ]
    assert "Best: trial" in invoke("trials", "shared", "--tracking", server.address)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)
    assert len(json.loads(invoke("compare", "shared", "--json"))) == 2
    with pytest.raises(InputError, match="did you mean shared"):
        invoke("compare", "sharde")
    assert list(colleague.iterdir()) == []


def test_a_server_cannot_turn_on_remote_code(server, swept, colleague):
    with pytest.raises(InputError, match=r"--set model\.trust_remote_code=true"):
        invoke("replay", "shared", "--tracking", server.address)


def test_a_colleague_replays_on_the_same_text_without_importing_the_objective(server, swept, colleague):
    (colleague / "scores.py").write_text(OBJECTIVE)
    stored = StoredSweep("shared", Store("mlruns"), server.address)
    terse = next(trial for trial in stored.trials if trial.params["model.name"] == "models/terse")
    done = finesweep(
        *("replay", "shared", "--trial", terse.number, "--hardware", "second"),
        *("--tracking", with_password(server.address), "--set", "model.trust_remote_code=true"),
        *("--set", f"data.train={swept.files}/pairs.jsonl", "--set", f"model.name={swept.files}/terse"),
    )
    assert "scores:length is not scored" in done.stdout and not (colleague / "imported").exists()
    assert not any(secret in done.stdout + done.stderr for secret in SECRETS) and not leaks(colleague)
    compared = json.loads(invoke("compare", "shared", "--json", "--tracking", server.address))
    hardware = next(one["hardware"] for one in compared if one["config_digest"] == terse.config_digest)
    (first,), (second,) = hardware["first"], hardware["second"]
    for metric in ("base_eval_bits_per_byte", "eval_bits_per_byte"):
        assert second["metrics"][metric] == pytest.approx(first["metrics"][metric], rel=1e-5)


def test_a_colleague_exports_and_registers(server, swept, colleague):
    stored = StoredSweep("shared", Store("mlruns"), server.address)
    model = swept.files / stored.winner().params["model.name"].removeprefix("models/")
    invoke(
        *("export", "shared", "--out", "adapter", "--register", "counter"),
        *("--tracking", with_password(server.address)),
        *("--set", f"model.name={model}", "--set", "model.trust_remote_code=true"),
    )
    weights = "adapter_model.safetensors"
    trained = swept.store.trial("shared", stored.winner().number) / "artifacts/adapter" / weights
    assert (colleague / "adapter" / weights).read_bytes() == trained.read_bytes()
    assert stored.tracking.client.get_model_version("counter", "1").run_id == stored.winner().run_id
    assert not leaks(colleague, server.folder)


def test_no_secret_is_kept_anywhere(server, swept, colleague):
    assert swept.store.info("shared").tracking_uri == server.address
    assert not leaks(swept.home, server.folder)
    client = Tracking(Store("mlruns"), server.address).client
    experiment = client.get_experiment_by_name("shared")
    kept = repr([experiment, *(run.to_dictionary() for run in client.search_runs([experiment.experiment_id]))])
    assert "optimizer.lr" in kept and not any(secret in kept for secret in SECRETS)


@pytest.mark.parametrize("where", ["address", "password", "token"])
@pytest.mark.parametrize("command", ["run", "trials", "replay"])
def test_wrong_credentials_are_bad_input_and_are_not_shown(command, where, basics, colleague, monkeypatch):
    wrong = "wr0ng@secret"
    monkeypatch.delenv("MLFLOW_TRACKING_PASSWORD")
    if where != "address":
        monkeypatch.setenv(f"MLFLOW_TRACKING_{where.upper()}", wrong)
    with Gate(server_port=None) as gate, pytest.raises(InputError, match=r"401.*MLFLOW_TRACKING_PASSWORD") as refusal:
        uri = with_password(gate.address, wrong) if where == "address" else gate.address
        invoke(command, write_spec(colleague / "locked.yaml", basics | {"tracking.uri": uri}))
    assert gate.address in str(refusal.value) and "wr0ng" not in str(refusal.value)


def test_a_server_that_is_down_is_named(colleague):
    with Gate(server_port=None) as gate, pytest.raises(FinesweepError) as failure:
        gate.is_down = lambda path: True
        invoke("trials", "shared", "--tracking", with_password(gate.address))
    assert (failure.value.exit_status, str(failure.value)) == (1, f"MLflow at {gate.address} does not answer.")


def test_a_password_neither_garbles_the_address_nor_becomes_its_host(tmp_path):
    store = Store(tmp_path)
    assert Tracking(store, f"postgresql://mlflow:mlflow@{HOST}/mlflow").address == f"postgresql://{HOST}/mlflow"
    for uri, reason in ((f"http://team:open/sesame@{HOST}", "Percent-encode"), (f"team:sesame@{HOST}", "not a track")):
        with pytest.raises(InputError, match=reason) as refusal:
            Tracking(store, uri)
        assert "sesame" not in str(refusal.value)


@pytest.fixture(params=["store", "server"])
def tracking(request, colleague):
    return Tracking(Store("mlruns"), request.getfixturevalue("server").address if request.param == "server" else None)


def failed_journal(folder, key):
    values = {"model.name": "a/b", "data.train": "/data.csv", "data.system": "长\0" * 3000}
    config = TrialConfig.model_validate(nest(values))
    trial = Trial(number=0, params={"seed": 0}, config=config, config_digest="c", data_digest="d")
    journal = Recorder(folder)
    journal.begin(trial, "contract", "id", key, ())
    for step, loss in enumerate([2.5, 1.5, math.nan], 1):
        journal.measure(step, {"train_loss": loss})
    journal.files.log("the log")
    trial.state, trial.metrics = "failed", {"steps": 3}
    trial.failure = Failure(mode="nonfinite", phase="train", step=3, evidence="a\0b", remedy="Lower it.")
    journal.record_state(trial)
    return trial, journal


def send(tracking, experiment, journal):
    writer = Writer(tracking, experiment, {}, print)
    writer.finish(journal.files)
    assert writer.close(60)
    ((_, read),) = runs.read_runs(tracking, experiment)
    points = tracking.client.get_metric_history(read.run_id, "train_loss")
    assert sorted((point.step, str(point.value)) for point in points) == [(1, "2.5"), (2, "1.5"), (3, "nan")]
    return read


def test_a_trial_reads_back_whole_and_once_though_it_is_sent_twice(tracking, colleague):
    trial, journal = failed_journal(colleague / "journal", "twice")
    send(tracking, "contract", journal)
    journal.files.move_cursor(Cursor())  # as after a crash before the cursor was saved
    read = send(tracking, "contract", journal)
    assert (read.state, read.config, read.metrics) == ("failed", trial.config, trial.metrics)
    assert (read.failure.mode, read.failure.phase, read.failure.step) == ("nonfinite", "train", 3)
    assert tracking.client.get_run(read.run_id).info.status == "FAILED"
    log = runs.download(tracking, read.run_id, "log.txt", colleague)
    if tracking.address:
        assert log is None and "only in the store" in read.failure.evidence
    else:
        assert log.read_text() == "the log"
        assert read.failure == trial.failure.model_copy(update={"evidence": r"a\x00b"})


def test_an_answer_that_is_lost_doubles_nothing(server, colleague, monkeypatch):
    asked = Counter()
    monkeypatch.setattr(
        server.gate, "loses_answer", lambda path: asked.update([path]) or ("/runs/" in path and asked[path] == 1)
    )
    send(Tracking(Store("mlruns"), server.address), "lossy", failed_journal(colleague / "journal", "lossy")[1])
    assert asked["/api/2.0/mlflow/runs/log-batch"] > 1


def test_a_journal_that_cannot_be_sent_holds_up_no_other(colleague):
    (_, broken), (_, sound) = (failed_journal(colleague / name, name) for name in ("broken", "sound"))
    broken.files.journal.path.write_text("not an entry\n")
    writer = Writer(Tracking(Store("mlruns")), "queue", {}, print)
    writer.finish(broken.files)
    writer.finish(sound.files)
    wait_for(lambda: writer.is_sent(sound.files))
    assert not writer.close(0)


def test_a_server_that_takes_only_paths_and_no_saved_views_gets_the_runs(server, colleague, sweeps, monkeypatch):
    def as_databricks_might(path, body):
        is_bare_name = path.endswith("experiments/create") and not json.loads(body)["name"].startswith("/")
        return is_bare_name or b"sharedViewState" in body

    monkeypatch.setattr(server.gate, "rejects", as_databricks_might)
    with pytest.raises(InputError, match="Not on this server"):
        sweeps.run({"tracking.uri": server.address}, name="pathed")
    settings = {"tracking.uri": server.address, "tracking.experiment": "/Users/team/one"}
    sweeps.run(settings, name="pathed")
    assert "does not take finesweep's saved views" in sweeps.output
    (read,) = StoredSweep("pathed", Store("elsewhere"), server.address).trials
    client = Tracking(Store("elsewhere"), server.address).client
    assert client.get_experiment(client.get_run(read.run_id).info.experiment_id).name == "/Users/team/one"
    with pytest.raises(InputError, match="holds the sweep 'pathed'"):
        sweeps.run(settings, name="another")
    sweeps.run(settings, name="pathed", restart=True)
    assert StoredSweep("pathed", Store("elsewhere"), server.address).trials[0].run_id != read.run_id


def test_a_lasting_refusal_is_not_waited_out(server, colleague, monkeypatch):
    monkeypatch.setattr(server.gate, "rejects", lambda path, _: path.endswith("log-batch"))
    said = []
    writer = Writer(Tracking(Store("mlruns"), server.address), "refused", {}, said.append)
    writer.finish(failed_journal(colleague / "journal", "refused")[1].files)
    assert not writer.close(patience=math.inf)
    assert ["Not on this server" in line and "not an outage" in line for line in said] == [True]


def test_the_registry_can_have_its_own_address(server, colleague, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", server.address)
    Tracking(Store("mlruns")).client.create_registered_model("apart")
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    assert Tracking(Store("mlruns"), server.address).client.get_registered_model("apart")
    assert not Tracking(Store("mlruns")).client.search_registered_models()


def test_every_command_works_through_a_plug_in(server, plugin, colleague, sweeps, monkeypatch):
    monkeypatch.setattr(server.gate, "rejects", lambda path, body: "experiments/search" in path and b"LIKE" in body)
    arn = f"{ARN}/{server.gate.server_port}"
    spec = write_spec(colleague / "managed.yaml", sweeps.basics | {"tracking.uri": arn, "generation.max_new_tokens": 2})
    assert "One trial" in invoke("plan", spec)
    printed = invoke("run", spec)
    assert "Follow it in MLflow: the experiment 'managed'" in printed and "could not" not in printed

    remote = ("--tracking", arn, "--store", "elsewhere")
    assert "managed" in [sweep["name"] for sweep in json.loads(invoke("trials", "--json", *remote))]
    other_form = f"azureml://{HOST}/workspaces/{server.gate.server_port}"
    assert json.loads(invoke("best", "managed", "--json", "--tracking", other_form))["status"] == "ended"
    assert "artifact report.html of trial 0" in invoke("report", "managed", "--out", "report.html", *remote)
    assert "Trial 0 complete" in invoke("replay", "managed", *remote)
    assert len(json.loads(invoke("compare", "managed", "--json", *remote))) == 1
    assert "eval_loss" in invoke("evaluate", "managed", *remote)
    assert "Trial 0 complete" in invoke("final", "managed", *remote)
    invoke("export", "managed", "--out", "adapter", "--register", "managed", *remote)

    stored = StoredSweep("managed", Store("elsewhere"), arn)
    run_id = stored.winner().run_id
    assert stored.tracking.client.get_model_version("managed", "1").run_id == run_id
    shared = {file.path for file in stored.tracking.client.list_artifacts(run_id)}
    assert "adapter" in shared and "log.txt" not in shared and not sweeps.store.artifacts.exists()

    monkeypatch.delenv("MANAGED_TOKEN")
    with pytest.raises(InputError, match="not signed in"):
        invoke("run", spec)
    shutil.rmtree(plugin)
    assert json.loads(invoke("best", "managed", "--json"))["trial"] == 0
    with pytest.raises(InputError, match="sagemaker-mlflow"):
        invoke("trials", "managed", *remote)
