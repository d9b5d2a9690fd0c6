"""The user's data rows stay in the store: an export holds none, and a tracking server gets only what is asked for."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects

import finesweep
from engine.config import TrialConfig, nest
from engine.errors import FinesweepError, InputError
from engine.failures.modes import Failure
from engine.model.tiny import byte_tokenizer
from orchestrator.results.stored import StoredSweep
from orchestrator.store.eval_results import EvalResult, keep_eval_result
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from orchestrator.store.trial_files import Cursor
from orchestrator.tracking import runs
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.registry import register_version
from orchestrator.tracking.writer import Writer
from tests.servers import HOST, free_port, mlflow_server
from tests.support import ROOT, write_jsonl, write_spec

pytestmark = pytest.mark.xdist_group("privacy")

SECRET = "SECRET"
METRIC = "def length(answers, references):\n    return sum(map(len, answers + references))\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    with mlflow_server(f"sqlite:///{folder}/server.db", folder, port):
        yield folder, f"http://{HOST}:{port}"


@pytest.fixture
def private(sweeps):
    """Settings for classifying rows that each hold the secret, as their labels do."""
    for name, numbers in {"train": range(60), "test": range(60, 70), "retain": range(70, 74)}.items():
        rows = ({"prompt": f"{SECRET} {n}", "completion": f"{SECRET}{n % 2}"} for n in numbers)
        write_jsonl(sweeps.folder / "clients" / f"{name}.jsonl", rows)
    files = {f"data.{name}": f"clients/{name}.jsonl" for name in ("train", "test", "retain")}
    return files | {"generation.max_new_tokens": 2, "search.objective": "f1"}


def holding(folder, *texts):
    return sorted(
        path.name
        for path in folder.rglob("*")
        if path.is_file() and any(text.encode() in path.read_bytes() for text in texts)
    )


def leaks(folder):
    """The files with the secret, as text or as tokens."""
    return holding(folder, SECRET, json.dumps(byte_tokenizer()(SECRET)["input_ids"])[1:-1])


def files_at(server, sweep):
    folder, address = server
    experiment = StoredSweep(sweep, Store("empty"), address).tracking.client.get_experiment_by_name(sweep)
    (found,) = (path for path in folder.rglob(experiment.experiment_id) if path.is_dir())
    return found


def test_a_server_gets_no_rows_and_still_serves_a_colleague(sweeps, command, private, server):
    space = {"space.optimizer.lr": [1e-2, 1e-3], "optimizer.lr": None, "search.sampler": "grid", "search.confirm": 2}
    sweeps.run(private | space | {"tracking.uri": server[1], "search.pruner": "none"}, name="quiet")
    elsewhere = ["--tracking", server[1], "--store", "empty"]
    command("evaluate", "quiet", "--data", "clients/test.jsonl")
    command("evaluate", "quiet", "--data", "clients/retain.jsonl", *elsewhere)
    command("report", "quiet", "--out", "report.html")
    here, there = (json.loads(command("best", "quiet", "--json", *more)) for more in ([], elsewhere))
    assert here["leads"] == there["leads"] and here["leads"][0]["sample_margin"] is not None

    (sweeps.folder / "clients").rename(sweeps.folder / "gone")
    assert "on the text saved with it" in command("export", "quiet", "--out", "out", "--register", "quiet", *elsewhere)
    sent = files_at(server, "quiet")
    assert {"report.html", "test.json", "adapter_model.safetensors", "MLmodel"} <= {
        path.name for path in sent.rglob("*")
    }
    assert leaks(sent) == holding(server[0], SECRET) == []
    assert SECRET in (sweeps.folder / "report.html").read_text()
    assert {finesweep.load_spec(path).generation.examples for path in sent.rglob("spec.yaml")} == {None}


def test_a_server_gets_the_sample_answers_that_the_spec_asks_for(sweeps, command, private, server):
    sweeps.run(private | {"tracking.uri": server[1], "generation.examples": 2}, name="asked")
    command("report", "asked", "--out", "report.html")
    sent = files_at(server, "asked")
    assert leaks(sent) == ["answers.json", "base_answers.json", "report.html"]
    for name in leaks(sent):
        assert len(set(re.findall(rf"{SECRET} \d+", next(sent.rglob(name)).read_text()))) == 2
        next(sent.rglob(name)).unlink()  # the other tests look at the whole server


def test_the_store_keeps_what_a_verdict_on_the_users_own_metric_needs(sweeps, command, private, server):
    (sweeps.folder / "lengths.py").write_text(METRIC)
    space = {"space.optimizer.lr": [1e-2, 1e-3], "optimizer.lr": None, "search.sampler": "grid"}
    search = {"tracking.uri": server[1], "search.pruner": "none", "search.objective": "lengths:length"}
    sweeps.run(private | space | search, name="own")
    command("replay", "own.yaml", "--seeds", 2)
    (lead,) = finesweep.best("own", sweeps.store.root)["leads"]
    assert lead["seeds"] == 2 and lead["sample_margin"] is not None
    assert not leaks(files_at(server, "own"))


@pytest.fixture
def careless(sweeps):
    """Settings for a program that is given secrets in many ways. The store may keep only those in lower case."""
    sweeps.basics = {}
    (sweeps.folder / "rows.txt").write_text(f"Jane Roe {SECRET}-row owes 12")
    words = [f"{SECRET}-positional", "--authToken", f"{SECRET}-AUTH", "--gemini_key", f"{SECRET}-GEMINI"]
    words += [f"db={SECRET}-pair", f"-p{SECRET}-glued", f'--headers={{"apiKey": "{SECRET}-JSON"}}']
    return {
        "command.run": [sys.executable, str(ROOT / "tests/commands/careless.py"), *words, "{args}"],
        "command.env": {"WAREHOUSE": f"{SECRET}-ENV", "DEVICE": "cpu", "PROCESSES": "1"},
        "args.openaiApiKey": f"{SECRET}-OPENAI",
        "args.client": {"name": f"{SECRET}-nested", "retries": 3},
        "args.steps": 4,
        "space.args.lr": [0.1, 2, 0.2],
        "search.sampler": "grid",
        "search.pruner": "none",
    }


def test_a_server_gets_only_the_safe_parts_of_a_command(sweeps, command, careless, server):
    settings = careless | {"tracking.uri": server[1]}
    write_spec(sweeps.folder / "careless.yaml", settings)
    command("run", "careless.yaml", "--set", f"args.note={SECRET}-override", "--set", "search.confirm=2")
    command("replay", "careless", "--set", f"args.note={SECRET}-replayed")
    command("report", "careless", "--out", "report.html")
    assert holding(server[0], SECRET) == []
    sent = files_at(server, "careless")
    assert {path.name for path in sent.rglob("*.*")} == {"adapter_config.json", "report.html", "spec.yaml"}
    adapter = json.loads(next(sent.rglob("adapter_config.json")).read_text())
    assert adapter == {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "base_model_name_or_path": None}

    # The user has the evidence, without the secrets.
    failed = StoredSweep("careless", sweeps.store).trial(1)
    assert f"{SECRET}-row owes 12' from ***" in failed.failure.evidence
    assert f"{SECRET}-row" in (sweeps.folder / "report.html").read_text()
    assert "running on cpu with 1 process" in (sweeps.adapter(failed, "careless").parent / "program.log").read_text()
    masked = [f"{SECRET}-{name}" for name in ("AUTH", "GEMINI", "JSON", "ENV", "OPENAI")]
    programs_own = {"adapter_config.json", "adapter_predictions.json", "training_args.bin"}
    assert set(holding(sweeps.store.root, *masked)) == programs_own

    # A colleague has the results, and can replay them with the same spec.
    elsewhere = {"tracking": server[1], "store": "empty"}
    read = StoredSweep("careless", Store("empty"), server[1]).trial(1)
    assert (read.failure.mode, read.failure.evidence.split(":")[0]) == (failed.failure.mode, "ValueError")
    assert (read.config.args["steps"], read.config.args["client"]["retries"], read.params) == (4, 3, {"args.lr": 2})
    assert finesweep.best("careless", **elsewhere)["leads"] == finesweep.best("careless")["leads"]
    settings["args.note"] = f"{SECRET}-override"
    for changed, words in (({"args.note": "other"}, r"one of .*args\.note"), ({"args.steps": 5}, r"in args\.steps\.")):
        with pytest.raises(InputError, match=words):
            finesweep.replay(write_spec(Path("careless.yaml"), settings | changed), **elsewhere)
    own_token = {"args.openaiApiKey": f"{SECRET}-colleague"}
    finesweep.replay(write_spec(Path("careless.yaml"), settings | own_token), hardware="theirs", **elsewhere)
    assert len(finesweep.compare("careless", **elsewhere)[0]["hardware"]) == 2
    assert holding(server[0], SECRET) == []


def test_a_server_gets_the_objective_and_common_metrics_of_a_program(sweeps, command, careless, server):
    space = {"space.args.lr": [0.1, 2], "space.args.source": [f"https://files.invalid/a.csv?sig={SECRET}"]}
    objective = {"search.objective": {"name": "house_style", "direction": "maximize"}}
    here, _ = sweeps.run(careless | space | objective | {"tracking.uri": server[1]}, name="named")
    there = StoredSweep("named", Store("empty"), server[1])
    assert here.metrics.keys() - there.trial(0).metrics.keys() == {f"eval_f1_{SECRET}-row"}
    assert there.curve(there.trial(0), "house_style") == [(step, 3) for step in range(1, 5)]

    # The store keeps a replay's logs, since the server has none.
    with pytest.raises(FinesweepError, match="no replay completed"):
        command("replay", "named.yaml", "--failed")
    assert holding(sweeps.store.replays("named"), f"{SECRET}-row") == ["log.txt", "program.log"]
    assert holding(server[0], SECRET) == []


def test_a_sweep_from_when_fewer_names_were_secrets_keeps_its_digests(sweeps, command, careless, server, monkeypatch):
    settings = careless | {"space.args.lr": [0.1, 0.2], "search.confirm": 2}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("orchestrator.spec.secrets.holds_secret", lambda name, value: False)
        old = sweeps.run(settings, name="earlier")
    assert old[0].config.args["openaiApiKey"] == f"{SECRET}-OPENAI"

    settings |= {"args.openaiApiKey": "rotated", "space.args.lr": [0.1, 0.2, 0.3], "tracking.uri": server[1]}
    *kept, new = sweeps.run(settings, name="earlier")
    assert [trial.config_digest for trial in kept] == [trial.config_digest for trial in old]
    assert (new.state, new.config.args["openaiApiKey"]) == ("complete", "***")
    finesweep.replay("earlier", hardware="again")
    assert finesweep.compare("earlier")[0]["hardware"].keys() == {old[0].hardware, "again"}
    (replay,) = finesweep.replay("earlier.yaml", tracking=server[1], store="empty")
    assert replay["state"] == "complete" and holding(server[0], SECRET) == []


def failed_with_a_row(folder, values):
    """The journal of a trial whose exception has a row in it, wherever the runners put such text."""
    config = TrialConfig.model_validate(nest({"model.name": "a/b", "data.train": "/data.csv"} | values))
    trial = Trial(number=0, params={"seed": 0}, config=config, config_digest="c", data_digest="d")
    journal = Recorder(folder)
    journal.begin(trial, "journal", "id", folder.name, ())
    journal.tag(
        {"attempt.1": f"micro-batch 8: KeyError: '{SECRET}'", "attempt.2": "padded: bad_data in data at step 0"}
    )
    journal.tag({"a.later.tag": SECRET})
    for name in ("log.txt", "traceback.txt"):
        journal.files.log(f"KeyError: '{SECRET}'", name)
    result = EvalResult(kind="test", trial=0, source="t.csv", data_digest="d", examples=1, metrics={}, notices=[SECRET])
    keep_eval_result(journal.files, result)
    trial.move("fail", Failure(mode="bad_data", phase="data", step=0, evidence=f"KeyError: '{SECRET}'", remedy=SECRET))
    journal.record_state(trial)
    return journal.files


def send(tracking, experiment, files):
    writer = Writer(tracking, experiment, {}, print)
    writer.finish(files)
    assert writer.close(0), writer.error
    ((_, read),) = runs.read_runs(tracking, experiment)
    return read


def test_an_exception_of_the_engine_stays_in_the_store(server, tmp_path):
    tracking = Tracking(Store(tmp_path), server[1])
    read = send(tracking, "engine", failed_with_a_row(tmp_path / "engine", {}))
    assert holding(server[0], SECRET) == []
    assert read.failure.evidence.startswith("KeyError") and "`data.cutoff_len` (now 1024)" in read.failure.remedy
    tags = tracking.client.get_run(read.run_id).data.tags
    assert (tags["attempt.1"], tags["attempt.2"]) == ("micro-batch 8: failed", "padded: bad_data in data at step 0")


def test_a_run_that_an_earlier_release_began_is_finished_with_less(server, tmp_path):
    files = failed_with_a_row(tmp_path / "begun", {"command.run": "go {args}", "args.prompt": "long " * 1100})
    tracking = Tracking(Store(tmp_path), server[1])
    first, offset = next(files.journal.events())
    run_id = tracking.client.create_run(tracking.experiment("begun"), tags=first.tags).info.run_id
    tracking.client.log_param(run_id, "args.prompt", first.params["args.prompt"])
    files.move_cursor(Cursor(target=server[1], run_id=run_id, offset=offset))
    read = send(tracking, "begun", files)
    assert (read.run_id, read.state, read.config.args) == (run_id, "failed", {"prompt": "<withheld>"})
    assert holding(server[0], SECRET) == []


def test_a_registry_gets_only_the_model_of_a_commands_export(server, tmp_path):
    tracking = Tracking(Store(tmp_path), server[1])
    trial = send(tracking, "registered", failed_with_a_row(tmp_path / "registered", {"command.run": "go"}))
    texts = dict.fromkeys(("adapter_predictions.json", "README.md", "sft.yaml", "training_args.bin"), SECRET)
    texts |= {"adapter_config.json": json.dumps({"r": 4, "data": SECRET}), "adapter_model.safetensors": "weights"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    model = {"loader_source": "", "requirements": [], "max_new_tokens": 1, "columns": ["prompt"]}
    register_version(tracking, "theirs", trial, folder=tmp_path, files=list(map(Path, texts)), **model)
    (version,) = server[0].rglob(f"{trial.run_id}/artifacts/exports/*")
    assert {path.name for path in version.iterdir()} & texts.keys() == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert holding(server[0], SECRET) == []


@pytest.mark.parametrize("merged", [False, True])
def test_an_export_holds_no_rows_and_no_local_folders(sweeps, command, private, tiny, merged):
    (start,) = sweeps.run(name="start")
    sweeps.run(private | {"adapter.init_from": str(sweeps.adapter(start, "start"))})
    out = Path(finesweep.export("sweep", "public/out", merged=merged)["folder"])
    assert not leaks(out)
    assert not holding(out, str(sweeps.folder), "clients", "mlruns")
    assert holding(out, str(tiny.parent)) == ([] if merged else ["adapter_config.json"])
    metadata = ModelCard.load(out / "README.md").data
    assert (metadata.library_name, metadata.base_model) == ("transformers" if merged else "peft", None)


def test_only_our_own_files_are_registered_and_uploaded(sweeps, command):
    sweeps.run()
    command("export", "sweep", "--out", "out")
    ours = sorted(path.name for path in (sweeps.folder / "out").iterdir())
    theirs = [".env", ".git/config", "customers.csv"]
    for name in theirs:
        write_jsonl(sweeps.folder / "out" / name, [SECRET])
    printed = command("export", "sweep", "--out", "out", "--force", "--register", "mine")
    (version,) = sweeps.store.artifacts.rglob("MLmodel")
    assert set(ours) < {path.name for path in version.parent.iterdir()}
    assert not leaks(sweeps.store.root)

    upload = shlex.split(re.search("hf upload .*", printed)[0])
    assert upload[:6] == ["hf", "upload", "sweep", "out", "--private", "--include"]
    assert list(filter_repo_objects([*ours, *theirs], allow_patterns=upload[6::2])) == ours
