import csv
import io
import json
import math
import random
import re
import shutil
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

import finesweep
from engine.config import TrialConfig
from engine.errors import InputError
from engine.failures.modes import Failure
from engine.protocol import Answer
from finesweep.cli import app
from orchestrator.report.page import Contents, render
from orchestrator.report.terminal import write_csv
from orchestrator.results.importance import importances
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.objectives import Objective
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from tests.orchestrator.reported import HARDWARE, MARKUP, NAME, shared_store
from tests.support import write_spec

pytestmark = [pytest.mark.xdist_group("report"), pytest.mark.filterwarnings("error::UserWarning")]

LOSS = Objective(name="eval_loss")
CONFIG = TrialConfig.model_validate({"model": {"name": "model"}, "data": {"train": "data.csv"}})


class Page(HTMLParser):
    """The text, the table rows and the number of charts in each part of a report."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows, self.charts, self._part, self._cell = set(), {}, {}, {}, "head", False
        self.feed(html)
        self.text = {part: " ".join(text.split()) for part, text in self.text.items()}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag in ("header", "section"):
            self._part = dict(attributes).get("id", tag)
        self.charts[self._part] = self.charts.get(self._part, 0) + (tag == "svg")
        if tag == "tr":
            self.rows.setdefault(self._part, []).append([])
        if tag in ("td", "th"):
            self._cell = True
            self.rows[self._part][-1].append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._cell = False
            self.rows[self._part][-1][-1] = " ".join(self.rows[self._part][-1][-1].split())

    def handle_data(self, data):
        self.text[self._part] = self.text.get(self._part, "") + data
        if self._cell:
            self.rows[self._part][-1][-1] += data


def trial(number, loss=None, params=(), mode=None, evidence="it broke", metrics=(), **fields):
    measured = {"peak_memory_gib": 1.0, "steps": 2} | ({"eval_loss": loss, "base_eval_loss": 4.0} if loss else {})
    failure = mode and Failure(mode=mode, phase="train", step=1, evidence=evidence, remedy=f"Set `x` to {evidence}")
    usual = {"state": "failed" if mode else "complete", "hardware": "card", "config_digest": str(number)}
    own = {"number": number, "params": dict(params), "metrics": measured | dict(metrics), "failure": failure}
    return Trial(config=CONFIG, data_digest="data", **usual | own | fields)


def page_of(trials, objectives=(LOSS,), steps=2, answers=(), runs=(), name="sweep"):
    def curve(trial, metric):
        logged = metric == "train_loss" or metric in trial.metrics
        return [(step, math.nan if trial.failure else 1 + 1 / step) for step in range(1, steps + 1) if logged]

    return render(Contents(name, objectives, trials, curve, answers, runs))


def many(count):
    """Only the quantization changes the loss, and only the rank runs out of memory."""
    draw, trials = random.Random(0), []
    for number in range(count):
        params = {"optimizer.lr": 10 ** draw.uniform(-5, -2), "model.quantization": draw.choice(["none", "nf4"])}
        params |= {"adapter.rank": draw.choice([4, 8, 64]), "adapter.targets": draw.choice([["q_proj"], "all"])}
        params |= {"model.int8_threshold": draw.uniform(3, 8)} if number % 2 else {}
        loss = 1 + (params["model.quantization"] == "nf4") + draw.random() / 10
        too_large = params["adapter.rank"] == 64
        trials.append(trial(number, None, params, "oom_device") if too_large else trial(number, loss, params))
    return trials


@pytest.fixture
def store(tmp_path_factory, tiny, tmp_path):
    return shutil.copytree(shared_store(tmp_path_factory, tiny), tmp_path / "mlruns")


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_a_real_sweep_is_reported_and_attached_to_its_best_run(store, tmp_path):
    out = tmp_path / "new" / "report.html"
    command("report", NAME, "--out", out, "--store", store)
    page, stored = Page(out.read_text(encoding="utf-8")), StoredSweep(NAME, Store(store))
    best = min((t for t in stored.trials if not t.failure), key=lambda t: t.metrics["eval_loss"])
    _, base, first, *rest = page.rows["ranking"]
    assert base[:2] == ["base model", f"{best.metrics['base_eval_loss']:.4f}"]
    assert first[:3] == [str(best.number), "complete", f"{best.metrics['eval_loss']:.4f}"]
    assert [row[1] for row in rest] == ["complete", *["nonfinite"] * 4]
    assert [page.charts[part] for part in ("curves", "memory", "importance", "failures")] == [2, 1, 2, 2]
    assert "too few trials" in page.text["importance"]
    assert "Remedy: Raise optimizer.eps" in page.text["failures"]
    assert f"6 runs on {HARDWARE}" in page.text["hardware"]
    assert [MARKUP in row[0] for row in page.rows["answers"][1:]] == [True, True]

    client = stored.tracking.client
    assert len(stored.runs) == len(client.search_runs([client.get_experiment_by_name(NAME).experiment_id])) == 6
    assert client.get_experiment_by_name(NAME).tags["finesweep.report"] == f"runs:/{best.run_id}/report.html"
    (attached,) = (store / "artifacts" / best.run_id).rglob("report.html")
    framed = attached.read_text(encoding="utf-8")
    assert Page(framed).rows == page.rows and 'href="#' not in framed.replace('xlink:href="#', "")
    verdict = json.loads(command("best", NAME, "--json", "--store", store))
    assert all(words in page.text["header"] for words in (*verdict["reasons"], *verdict["advice"]))


def test_a_new_winner_takes_the_mark_the_description_and_the_only_report(sweeps):
    def run(*rates):
        settings = sweeps.basics | {
            "space.optimizer.lr": list(rates),
            "search.sampler": "grid",
            "search.pruner": "none",
        }
        del settings["optimizer.lr"]
        trials = finesweep.run(write_spec(sweeps.folder / "sweep.yaml", settings), sweeps.store.root)
        tags = [sweeps.mlflow.get_run(trial["run_id"]).data.tags for trial in trials]
        return trials, [(one["trial.rank"], one.get("trial.verdict")) for one in tags]

    def experiment():
        return sweeps.mlflow.get_experiment_by_name("sweep")

    assert run(1e-4)[1] == [("1", "★ winner, unconfirmed")]
    command("report", "sweep", "--out", sweeps.folder / "report.html", "--store", sweeps.store.root)
    trials, marks = run(1e-4, 1e-2)
    assert marks == [("2", None), ("1", "★ winner, unconfirmed")]
    assert experiment().tags["mlflow.note.content"].startswith("Trial 1 leads")
    (report,) = sweeps.store.artifacts.rglob("report.html")
    assert trials[1]["run_id"] in report.parts and "Trial 1 leads" in report.read_text(encoding="utf-8")
    sweeps.mlflow.set_experiment_tag(experiment().experiment_id, "mlflow.note.content", "My own words")
    command("report", "sweep", "--out", sweeps.folder / "report.html", "--store", sweeps.store.root)
    assert experiment().tags["mlflow.note.content"] == "My own words"


def test_each_copy_of_a_store_gets_its_own_report(store, tmp_path):
    for root in (store, shutil.copytree(store, tmp_path / "copy")):
        command("report", NAME, "--out", tmp_path / "report.html", "--store", root)
        assert len(list((root / "artifacts").rglob("report.html"))) == 1


def test_mlflow_alone_gives_the_same_report_over_an_earlier_one(store, tmp_path):
    out = tmp_path / "report.html"
    command("report", NAME, "--out", out, "--store", store)
    local = Page(out.read_text(encoding="utf-8"))
    out.write_text(out.read_text(encoding="utf-8")[:100], encoding="utf-8")
    command("report", NAME, "--out", out, "--store", tmp_path / "none", "--tracking", f"sqlite:///{store}/mlflow.db")
    remote = Page(out.read_text(encoding="utf-8"))
    assert (remote.rows, remote.charts, remote.text["curves"]) == (local.rows, local.charts, local.text["curves"])


def test_without_a_complete_trial_the_last_run_holds_the_report(store, tmp_path):
    stored = StoredSweep(NAME, Store(store))
    for complete in (t for t in stored.trials if not t.failure):
        stored.tracking.client.delete_run(complete.run_id)
    arguments = ("--store", tmp_path / "none", "--tracking", f"sqlite:///{store}/mlflow.db")
    said = command("report", NAME, "--out", tmp_path / "report.html", *arguments)
    last = [t for t in stored.trials if t.failure][-1]
    assert f"of trial {last.number}" in said
    assert list((store / "artifacts" / last.run_id).rglob("report.html"))


def test_the_file_is_written_when_mlflow_cannot_be_read(store, tmp_path, monkeypatch):
    def down(*_):
        raise ConnectionError("connection refused")

    monkeypatch.setattr("mlflow.MlflowClient.get_experiment_by_name", down)
    said = command("report", NAME, "--out", tmp_path / "report.html", "--store", store)
    assert "not attached" in said and "connection refused" in said
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "replays are missing" in page.text["hardware"]
    assert len(page.rows["hardware"]) == 7


@pytest.mark.parametrize(("out", "why"), [("mine.html", "not a finesweep"), (".", "folder"), ("mine.html/a", "cannot")])
def test_other_files_are_never_overwritten(store, tmp_path, out, why):
    (tmp_path / "mine.html").write_text("<!DOCTYPE html><p>mine")
    with pytest.raises(InputError, match=why):
        command("report", NAME, "--out", tmp_path / out, "--store", store)
    assert (tmp_path / "mine.html").read_text() == "<!DOCTYPE html><p>mine"


def test_text_stays_text():
    nasty, label = f"{MARKUP} \x1b[31m \ud800", "</svg><img>$\\x$你\x00"
    trials = [trial(0, 2, {"model.name": label}, hardware=MARKUP), trial(1, None, {"model.name": "b"}, "crash", MARKUP)]
    html = page_of(trials, name=nasty, answers=[Answer(prompt=MARKUP, reference=MARKUP, answer=MARKUP)])
    page = Page(html.encode().decode())
    assert not page.tags & {"img", "script"}
    assert all(MARKUP in page.text[part] for part in ("head", "header", "failures", "hardware", "answers"))
    assert "</svg><img>$\\x$你\\x00" in page.text["failures"].replace(" ", "")  # as a chart's label
    assert "\\x1b[31m \\ud800" in page.text["header"]


@pytest.mark.parametrize(
    ("trials", "part", "says"),
    [
        ([], "header", "No trial has started"),
        ([trial(0, 3.0)], "header", "25.0% lower"),
        ([trial(0), trial(1)], "header", "nothing is scored"),
        ([trial(n, None, {"seed": n}, "crash") for n in range(2)], "header", "No trial has completed"),
        ([trial(0, 3.0, {"seed": 0}), trial(1, None, {"seed": 1}, state="running")], "header", "still running"),
        ([trial(0, state="interrupted")], "header", "was interrupted"),
        ([trial(0, state="paused")], "header", "was interrupted"),
    ],
)
def test_a_small_or_unfinished_sweep_says_what_it_lacks(trials, part, says):
    page = Page(page_of(trials))
    assert says in page.text[part]
    assert not re.search(r"\b(None|nan|inf)\b", " ".join(text for key, text in page.text.items() if key != "head"))


def test_each_trial_is_set_against_its_own_base_and_a_pruned_one_never_leads():
    trials = [trial(0, 3.0), trial(1, 2.5, metrics={"base_eval_loss": 2.0}), trial(2, 1.0, state="pruned")]
    assert [row[:5] for row in Page(page_of(trials)).rows["ranking"][1:]] == [
        ["1", "complete", "2.5000", "2.0000", "25.0% higher"],
        ["0", "complete", "3.0000", "4.0000", "25.0% lower"],
        ["2", "pruned", "1.0000", "4.0000", "75.0% lower"],
    ]


def test_several_objectives_mark_the_front_and_get_a_chart_of_their_own():
    scores = [(1.0, 10), (2.0, 30), (3.0, 20)]
    trials = [trial(number, loss, metrics={"bleu": bleu}) for number, (loss, bleu) in enumerate(scores)]
    page = Page(page_of(trials, [Objective(name="bleu"), LOSS]))
    assert [row[0] for row in page.rows["ranking"][2:]] == ["1 Pareto", "2", "0 Pareto"]
    assert page.charts["memory"] == 2


def test_the_memory_chart_picks_out_the_trials_that_none_beats_in_both():
    points = [(1.0, 9.0), (2.0, 5.0), (2.5, 6.0), (3.0, 1.0)]
    html = page_of([trial(n, loss, metrics={"peak_memory_gib": gib}) for n, (loss, gib) in enumerate(points)])
    fills = dict(re.findall(r"<title>Trial (\d)</title>.*?fill: (#\w+)", html.partition('id="memory"')[2], re.S))
    assert fills["0"] == fills["1"] == fills["3"] != fills["2"]


def test_the_hardware_table_keeps_to_what_was_replayed():
    trials = [trial(0, 2.0), trial(1, 3.0)]
    runs = [("id", run) for run in (*trials, trial(1, mode="oom_device", hardware="small", replay={}))]
    page = Page(page_of(trials, runs=runs))
    assert [row[1:3] for row in page.rows["hardware"][1:]] == [["card", "complete"], ["small", "oom_device"]]
    assert "fails on small" in page.text["hardware"]


def test_200_long_trials_make_a_small_page():
    html = page_of(many(200), steps=5000)
    page = Page(html)
    assert len(page.rows["ranking"]) == 202
    assert "have adapter.rank ≥ 64" in page.text["failures"]
    assert len(html) < 1_000_000


def test_importance_finds_what_decides_the_score_and_what_ends_trials():
    shares = importances(many(60), LOSS)
    assert list(shares)[:2] == ["model.quantization", "adapter.rank"]
    assert sum(shares.values()) == pytest.approx(1)
    assert importances(many(9), LOSS) == importances([trial(n, 2.0, {"seed": n}) for n in range(12)], LOSS) == {}


def test_importance_follows_the_objectives_direction():
    # The best quarter shares its `high`, and the worst its `low`.
    trials = [trial(n, 2.0, {"low": n < 4, "high": n >= 12}, metrics={"bleu": n}) for n in range(16)]
    assert next(iter(importances(trials, Objective(name="bleu")))) == "high"


def test_the_terminal_ranking_puts_the_best_first_and_explains_failures(store):
    lines = command("trials", NAME, "--store", store).splitlines()
    header, *rows = (line.split() for line in lines[:7])
    assert (header[:3], header[-2:]) == (["trial", "state", "eval_loss"], ["eps", "lr"])
    assert [row[1] for row in rows] == ["complete"] * 2 + ["nonfinite"] * 4
    assert float(rows[0][2]) < float(rows[1][2])
    assert any(line.startswith(f"Best: trial {rows[0][0]}, eval_loss {rows[0][2]}") for line in lines)
    assert any(line.startswith("  Remedy: Raise `optimizer.eps`") for line in lines)


def test_csv_has_a_row_for_each_trial(store):
    rows = list(csv.DictReader(io.StringIO(command("trials", NAME, "--csv", "--store", store))))
    assert [(row["number"], row["hardware"]) for row in rows] == [(str(n), f"'{HARDWARE}") for n in range(6)]
    outcomes = {(float(row["optimizer.eps"]), row["failure.mode"], bool(row["eval_loss"])) for row in rows}
    assert outcomes == {(1e-9, "nonfinite", False), (1e-8, "nonfinite", False), (1e-3, "", True)}


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " \n=1", '=A1,"b"\n=2'])
def test_csv_disarms_formulas_and_leaves_numbers(text):
    file = io.StringIO(newline="")
    write_csv(file, [trial(0, None, {"model.name": text}, "crash", text, {"margin": -1.5}).public()])
    (row,) = csv.DictReader(io.StringIO(file.getvalue(), newline=""))
    assert (row["model.name"], row["failure.evidence"], row["margin"]) == (f"'{text}", f"'{text}", "-1.5")


def test_a_failed_run_ends_its_loss_curve_with_nan_and_its_note_holds_no_markup(tmp_path):
    journal = Recorder(tmp_path)
    journal.measure(1, {"eval_loss": 0.1})
    journal.record_state(trial(0, mode="divergence", evidence="![a](b) <img>"))
    *_, (last, _) = journal.files.journal.events()
    assert last.step == 2 and math.isnan(last.metrics["eval_loss"])
    assert last.tags["mlflow.note.content"].count(r"\!\[a\](b) \<img\>") == 2
    assert "`x`" in last.tags["mlflow.note.content"]
