"""What the terminal, MLflow and the report say while a sweep runs, and after its owner has gone."""

import json
import re
import shutil
import sys
import threading

import pytest

import finesweep
from engine.errors import FinesweepError
from orchestrator.report.live import announce_killed_sweeps
from orchestrator.report.progress import SweepProgress
from orchestrator.store import status as statuses
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles
from orchestrator.tracking import writer as writers
from orchestrator.tracking.connection import Tracking
from tests.orchestrator.trials import GRID, interrupt
from tests.support import ROOT, wait_for, write_spec

DESCRIPTION = "mlflow.note.content"
PROGRAM = {
    "command.run": [sys.executable, str(ROOT / "tests/commands/scripted.py"), "{args}", "--seed", "{seed}"],
    "args.story": "uses_seed",
}


@pytest.fixture(autouse=True)
def eager_writer(monkeypatch):
    monkeypatch.setattr(writers, "_PAUSE_SECONDS", 0.05)


@pytest.fixture
def at_step(monkeypatch):
    """Holds the sweep at one step of one trial, and calls a function there."""
    stepped = SweepProgress.stepped

    def hold(number, step, function):
        found = []

        def step_and_look(progress, trial, at, loss):
            stepped(progress, trial, at, loss)
            if (trial.number, at) == (number, step) and not found:
                found.append(function())

        monkeypatch.setattr(SweepProgress, "stepped", step_and_look)
        return found

    return hold


def shown(client):
    """Return the experiment's description, and its runs' marks in the order of the view Ranking."""
    experiment = client.get_experiment_by_name("sweep")
    if not experiment or DESCRIPTION not in experiment.tags:
        return "", []
    view = json.loads(json.loads(experiment.tags["mlflow.sharedViewState.finesweep-ranking"])["state"])
    runs = client.search_runs([experiment.experiment_id], view["searchFilter"], order_by=[view["orderByKey"]])
    return experiment.tags[DESCRIPTION], [(run.info.run_name[0], run.data.tags.get("trial.verdict")) for run in runs]


def once_shown(client, marks, words):
    wait_for(lambda: (now := shown(client))[1] == marks and words in now[0], 60)
    return shown(client)[0]


def report_of(sweeps, **options):
    finesweep.report("sweep", sweeps.folder / "report.html", sweeps.store.root, **options)
    return (sweeps.folder / "report.html").read_text()


def shares(output):
    return [int(share) for share in re.findall(r"\[(\d+)% done", output)]


def test_the_first_step_shows_in_mlflow_with_its_curve_and_a_link(sweeps, at_step):
    def look():
        description = once_shown(sweeps.mlflow, [("0", "running, step 1 of 4")], "1 running")
        with pytest.raises(FinesweepError, match="still running"):
            finesweep.best("sweep", sweeps.store.root)
        (trial,) = finesweep.trials("sweep", sweeps.store.root)
        return description, sweeps.mlflow.get_metric_history(trial["run_id"], "train_loss")

    found = at_step(0, 1, look)
    sweeps.run(GRID | {"space.adapter.rank": [2, 4]})
    ((description, curve),) = found
    assert re.match(r"Running as of .* UTC: 12% done", description) and len(curve) == 1
    experiment = sweeps.mlflow.get_experiment_by_name("sweep").experiment_id
    assert re.search(
        rf"`finesweep ui --store .*` and open http://127.0.0.1:5000/#/experiments/{experiment}/", sweeps.output
    )
    assert "Starting sweep: 2 trials" in sweeps.output
    assert re.search(r"Trial 0 complete.*\[\d\d% done, about \w+ left; trial 0 leads with eval_loss \d", sweeps.output)
    assert shown(sweeps.mlflow)[0].startswith("Ended")


def test_a_resumed_and_extended_sweep_is_running_everywhere_and_never_interrupted(
    sweeps, command, at_step, monkeypatch
):
    def settings(*ranks):
        return GRID | {"space.adapter.rank": list(ranks)}

    finesweep.run(write_spec(sweeps.folder / "sweep.yaml", sweeps.basics | settings(2)), sweeps.store.root)
    assert shown(sweeps.mlflow)[1] == [("★", "★ winner, unconfirmed")]
    interrupt(sweeps, settings(2, 4), monkeypatch, 1, 2)
    description, marks = shown(sweeps.mlflow)
    assert description.startswith("Interrupted") and marks == [("0", "★ leading"), ("1", "interrupted")]
    assert "was interrupted" in command("best", "sweep")

    def look():
        marks = [("0", "★ leading"), ("2", "running, step 1 of 4"), ("1", "waiting")]
        once_shown(sweeps.mlflow, marks, "1 trial finished, 1 running, 1 waiting")
        texts = [report_of(sweeps), command("best", "sweep"), command("trials", "sweep"), command("trials")]
        return [*texts, once_shown(sweeps.mlflow, marks, "trial 0 leads")], finesweep.best("sweep")

    finesweep.add("sweep", overrides=["adapter.rank=8"])
    found = at_step(2, 1, look)
    sweeps.run(settings(2, 4))
    ((texts, best),) = found
    for text in texts:
        assert "running" in text.lower() and not re.findall("(?i).{0,80}interrupted", text)
    assert "Trial 0 leads so far" in texts[0] and "Read the report" not in texts[-1]
    assert (best["status"], best["advice"]) == ("running", [])
    assert "still running" not in report_of(sweeps) and finesweep.trials()[0]["status"] == "ended"


def test_reruns_and_scoring_are_work_too(sweeps, monkeypatch):
    said = []
    score_winner = SweepProgress.score_winner

    def score_and_look(progress):
        score_winner(progress)
        said.append(report_of(sweeps))

    monkeypatch.setattr(SweepProgress, "score_winner", score_and_look)
    sweeps.basics = PROGRAM
    sweeps.run(GRID | {"space.args.lr": [0.1, 0.2], "search.confirm": 2})
    searching, _, confirming = sweeps.output.partition("Confirming")
    assert 25 < shares(searching)[-1] < 40 and shares(confirming)[-1] in range(80, 100)
    assert "confirming the leaders under new seeds; trial 0 leads" in confirming
    assert re.search(r"still running \(\d\d% done.*scoring the winner", said[0])


def test_a_killed_sweep_is_not_called_running(sweeps, at_step, tmp_path):
    def copy_as_a_kill_leaves_it():
        once_shown(sweeps.mlflow, [("0", "running, step 1 of 4")], "Running")
        with sweeps.mlflow._tracking_client.store.engine.connect() as database:
            database.exec_driver_sql("BEGIN IMMEDIATE")  # so that the copy is whole
            return shutil.copytree(sweeps.store.root, tmp_path / "killed", ignore=shutil.ignore_patterns(".*"))

    found = at_step(0, 1, copy_as_a_kill_leaves_it)
    sweeps.run()
    sweeps.store = Store(found[0])
    assert finesweep.trials(store=found[0])[0]["status"] == "interrupted"
    announce_killed_sweeps(sweeps.store)
    description, marks = shown(sweeps.mlflow)
    assert description.startswith("Interrupted") and marks == [("0", "interrupted")]
    (trial,) = finesweep.trials("sweep", found[0])
    assert sweeps.mlflow.get_run(trial["run_id"]).info.status == "KILLED"
    assert re.search(r"was interrupted \(\d+% done\)", report_of(sweeps))
    assert [trial.state for trial in sweeps.run()] == ["complete"]
    assert sweeps.mlflow.get_run(trial["run_id"]).info.status == "FINISHED"


def test_a_server_hears_the_progress_and_nothing_private_and_silence_is_an_interruption(sweeps, at_step, monkeypatch):
    uri = f"sqlite:///{shutil.copy(sweeps.store.mlflow_db, sweeps.folder / 'team.db')}"
    team = Tracking(sweeps.store, uri).client

    def states():
        return [trial["state"] for trial in finesweep.trials("sweep", sweeps.folder / "elsewhere", tracking=uri)]

    def look():
        once_shown(team, [("0", "★ leading"), ("1", "running, step 1")], "trial 0 leads with eval_loss")
        experiment = team.get_experiment_by_name("sweep")
        heard = repr([experiment, *(run.to_dictionary() for run in team.search_runs([experiment.experiment_id]))])
        seen = [heard, report_of(sweeps, tracking=uri), states()]
        with monkeypatch.context() as patch:
            patch.setattr(statuses, "SILENCE_MINUTES", -1)
            return *seen, states()

    found = at_step(1, 1, look)
    sweeps.basics = {"command.run": [sys.executable, str(ROOT / "tests/commands/plain.py"), "{args}"]}
    sweeps.run(GRID | {"args.customer": "Sesame Ltd", "space.args.steps": [8, 2], "tracking.uri": uri})
    ((heard, report, running, silent),) = found
    assert "Sesame" not in heard and "still running" in report
    assert (running, silent) == (["complete", "running"], ["complete", "interrupted"])
    assert f"mlflow server --backend-store-uri {uri}" in sweeps.output


def test_a_call_that_never_returns_does_not_keep_the_writer_from_closing(sweeps, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(writers, "_STALL_SECONDS", 0.1)
    monkeypatch.setattr(Tracking, "experiment", lambda *_: released.wait())
    writer = writers.Writer(Tracking(sweeps.store), "sweep", {}, lambda _: None)
    writer.finish(TrialFiles(sweeps.folder))
    assert not writer.close()
    released.set()
