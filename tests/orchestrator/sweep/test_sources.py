"""Sweeps on mixed data, on a source's own templates, on Python's tables and on Hub data sets."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import finesweep
from engine.config import DataConfig
from engine.data.conversation import read_conversations
from engine.data.mixing import prepare_trial
from engine.errors import InputError
from orchestrator.store.data_sets import find_commits, pinned
from tests.support import read_jsonl, write_jsonl

SHARE = "data.mix.general.share"


@pytest.fixture
def general(tmp_path):
    rows = [{"question": f"Name thing {n}.", "answer": f"Thing {n} is a spoon."} for n in range(24)]
    write_jsonl(tmp_path / "retain.jsonl", rows[:4])
    return str(write_jsonl(tmp_path / "general.jsonl", rows))


def test_a_share_is_of_the_training_examples_and_nothing_scored_is_among_them(data, general, tmp_path):
    def prepared(share):
        mix = {"general": {"path": general, "share": share}}
        config = DataConfig(train=str(data), eval=0.2, retain=str(tmp_path / "retain.jsonl"), mix=mix)
        return prepare_trial(config, tmp_path / "cache", lambda _: None, keep_bad=False)

    def mixed_in(found):
        prompts = [one.messages[0]["content"] for one in read_conversations(found.train)]
        return [prompt for prompt in prompts if prompt.startswith("Name")]

    found = [prepared(share) for share in (0, 0.2, 0.6)]
    assert [(len(mixed_in(one)), one.train_count) for one in found] == [(0, 32), (8, 40), (48, 80)]
    assert len({one.eval_digest for one in found}) == 1
    assert set(mixed_in(found[2])) == {f"Name thing {n}." for n in range(4, 24)}


def test_a_swept_share_trades_the_task_against_what_is_retained(sweeps, general, tmp_path):
    settings = {
        "data.mix": {"general": {"path": "general.jsonl"}},
        "data.retain": "retain.jsonl",
        f"space.{SHARE}": [0, 0.5],
        "search.objective": ["eval_loss", "retain_loss"],
        "search.sampler": "grid",
        "train.steps": 12,
    }
    alone, mixed = sweeps.run(settings)
    assert "left out 4 examples" in sweeps.output
    assert (alone.counts.examples, mixed.counts.examples) == (32, 64)
    assert alone.fingerprint.held_out == mixed.fingerprint.held_out
    assert mixed.metrics["retain_loss"] < alone.metrics["retain_loss"]

    store = sweeps.store.root
    assert len(sweeps.run(settings | {f"space.{SHARE}": [0, 0.5, 0.2]})) == 3
    (replay,) = finesweep.replay("sweep", store, trials=[1])
    assert replay["metrics"]["eval_loss"] == pytest.approx(mixed.metrics["eval_loss"], abs=1e-4)
    finesweep.export("sweep", tmp_path / "out", store, trial=1)
    assert finesweep.load_spec(tmp_path / "out" / "spec.yaml").data.shares == {"general": 0.5}
    write_jsonl(tmp_path / "general.jsonl", read_jsonl(general)[:-1])
    with pytest.raises(InputError, match=r"data.mix.general: digest \w+ before"):
        sweeps.run(settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.mix": {"general": {"path": "a.csv"}}}, "missing; give its share"),
        ({"data.mix": {"general": {"path": "a.csv", "share": 1}}}, "below 1"),
        ({"data.mix": {name: {"path": "a.csv", "share": 0.5} for name in "ab"}}, "leaves none"),
        ({f"space.{SHARE}": [0, 0.1]}, "no source 'general'"),
        ({"data.mix": {"a.b": {"path": "a.csv", "share": 0.1}}}, "cannot name a source"),
    ],
)
def test_a_wrong_mix_is_refused(basics, settings, message):
    with pytest.raises(InputError, match=message):
        finesweep.load_spec(basics | settings)


def test_later_commands_use_a_sources_own_templates(sweeps, tmp_path):
    table = write_jsonl(tmp_path / "table.jsonl", [{"ask": f"q{n}", "say": f"a{n}"} for n in range(10)])
    own = {"path": str(table), "prompt": "Q: {ask}", "response": "{say}"}
    sweeps.run({"data.train": [sweeps.basics["data.train"], own], "generation.max_new_tokens": 2})
    store = sweeps.store.root
    assert finesweep.generate("sweep", "x", store)["messages"] == [{"role": "user", "content": "Q: x"}]
    assert finesweep.predict("sweep", [{"ask": "x"}], tmp_path / "out.jsonl", store)["failed"] == 0
    assert finesweep.evaluate("sweep", table, store)["examples"] == 10


def test_a_table_and_a_function_from_python_resume_and_export(sweeps, data, tmp_path):
    import datasets
    import pandas

    rows = read_jsonl(data)
    store = sweeps.store.root
    spec = sweeps.basics | {"space.optimizer.lr": {"low": 1e-3, "high": 1e-2}, "generation.max_new_tokens": 2}
    spec["search.objective"] = lambda answers, references: len(answers) / 100
    for count, table in enumerate([pandas.DataFrame(rows), datasets.Dataset.from_list(rows), rows], 1):
        trials = finesweep.run(spec | {"data.train": table, "search.trials": count, "search.pruner": "none"}, store)
        assert [trial["state"] for trial in trials] == ["complete"] * count
    assert [value for name, value in trials[0]["metrics"].items() if name.startswith("__main__:")] == [0.08]
    finesweep.export("sweep", tmp_path / "out", store)
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


def test_a_dataframes_cells_arrive_as_text():
    import pandas

    frame = pandas.DataFrame({"text": ["007", "b", "c"], "label": pandas.array([1, None, 0], dtype="Int64")})
    assert [[turn["content"] for turn in one["messages"]] for one in finesweep.data(frame)] == [
        ["007", "1"],
        ["c", "0"],
    ]


def test_a_hub_data_set_keeps_the_commit_that_it_had_at_first(basics, monkeypatch):
    commits = iter(["a" * 40, "b" * 40])

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "team/rows", "sha": next(commits)}).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        spec = finesweep.load_spec(basics | {"data.train": {"hub": "team/rows"}})
        first = find_commits(spec.data, {}, print)
        resumed, restarted = (pinned(spec, find_commits(spec.data, known, print)) for known in (first, {}))
        server.shutdown()
    assert (resumed.trial({}).data.train.revision, restarted.data.train.revision) == ("a" * 40, "b" * 40)
