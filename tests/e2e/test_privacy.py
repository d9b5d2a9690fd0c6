"""The user's data rows stay in the store: an export holds none, and a tracking server gets only what is asked for."""

import json
import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects

import finesweep
from engine.model.tiny import byte_tokenizer
from orchestrator.results.stored import StoredSweep
from orchestrator.store.store import Store
from tests.servers import HOST, free_port, mlflow_server
from tests.support import write_jsonl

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
