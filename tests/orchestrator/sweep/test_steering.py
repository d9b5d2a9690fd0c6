"""Sweeps that run unattended, and that others steer: `stop`, `add`, `--require`, and what the log says."""

import io
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console
from typer.testing import CliRunner

import finesweep
from finesweep import FinesweepError, InputError, RequirementError
from finesweep.cli import app
from orchestrator.report import reporter as reporting
from orchestrator.report.reporter import TerminalReporter
from orchestrator.results.requirements import read_requirements
from orchestrator.store.ledger import read_trials
from tests.support import wait_for, write_spec

GRID = {"search.sampler": "grid", "search.pruner": "none"}


@pytest.fixture
def meanwhile(sweeps):
    """Calls a function in another thread, once the sweep's first trial is training."""
    journal = sweeps.store.trial("sweep", 0) / "journal.jsonl"

    def when_training(function):
        wait_for(lambda: journal.exists() and "train_loss" in journal.read_text())
        return function()

    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(when_training, function)


def test_stop_ends_the_run_as_ctrl_c_does(sweeps, meanwhile):
    stopped = meanwhile(lambda: finesweep.stop("sweep", sweeps.store.root))
    with pytest.raises(KeyboardInterrupt):
        sweeps.run({"train.steps": 100_000})
    stopped.result()
    assert [trial.state for trial in read_trials(sweeps.store, "sweep")] == ["interrupted"]
    with pytest.raises(InputError, match="is not running"):
        finesweep.stop("sweep", sweeps.store.root)
    finesweep.stop("sweep", sweeps.store.root, trial=0)
    assert [trial.state for trial in sweeps.run({"train.steps": 100_000})] == ["pruned"]


def test_a_running_sweep_takes_an_added_trial_and_prunes_a_stopped_one(sweeps, meanwhile):
    def steer():
        finesweep.add("sweep", sweeps.store.root, overrides=["train.steps=3", "adapter.rank=2"])
        finesweep.stop("sweep", sweeps.store.root, trial=0)

    steered = meanwhile(steer)
    trials = sweeps.run(GRID | {"space.train.steps": [100_000, 2], "search.trials": 2})
    steered.result()
    assert [(trial.state, trial.params) for trial in trials] == [
        ("pruned", {"train.steps": 100_000}),
        ("complete", {"train.steps": 3, "adapter.rank": 2}),
        ("complete", {"train.steps": 2}),
    ]
    assert int(re.findall(r"\[(\d+)% done", sweeps.output)[-1]) > 50


def test_a_trial_that_is_added_between_runs_is_checked_at_once_and_waits(sweeps, command):
    sweeps.run()
    for setting, reason in [
        ("optimizer.lr=-1", "optimizer.lr"),
        ("optimiser.lr=1", "optimizer.lr"),
        ("model.name=other/model", "spec's space"),
        ("search.trials=3", "holds for a sweep"),
    ]:
        with pytest.raises(InputError, match=reason):
            command("add", "sweep", "--set", setting)
    for _ in range(2):
        assert "next run trains it" in command("add", "sweep", "--set", "optimizer.lr=3e-4")
    assert [trial.params for trial in sweeps.run()] == [{}, {"optimizer.lr": 3e-4}]
    command("add", "sweep", "--set", "optimizer.lr=1e-4")
    assert len(sweeps.run(restart=True)) == 1


def test_a_missed_requirement_exits_with_3_and_still_prints_the_result(sweeps, command):
    (trial,) = sweeps.run({"generation.max_new_tokens": 2})
    loss = trial.metrics["eval_loss"]
    assert json.loads(command("best", "sweep", "--json", "--require", f"eval_loss<={loss}"))["trial"] == 0
    done = CliRunner().invoke(app, ["best", "sweep", "--json", "--require", "steps>1", "--require", "eval_loss<0.1"])
    assert (done.exception.exit_status, json.loads(done.stdout)["trial"]) == (3, 0)
    with pytest.raises(InputError, match="has no such score"):
        finesweep.best("sweep", require="f2>0")
    with pytest.raises(RequirementError, match=r"misses exact_match>=0.5 \(it has 0\)") as missed:
        finesweep.evaluate("sweep", require=["exact_match>=0.5", "eval_loss<100"])
    assert missed.value.result["metrics"]["eval_loss"]["adapter"] == pytest.approx(loss)


@pytest.mark.parametrize("text", ["f1", "f1=0.8", "f1=>0.8", ">=0.8", "f1>=high", "f1>=nan", "f1>=80%", "0.8<=f1"])
def test_a_requirement_that_is_not_one_is_refused(text):
    with pytest.raises(InputError, match="in quotes"):
        read_requirements([text])


def test_counts_and_times_are_those_of_the_points_that_there_are(sweeps, command):
    settings = {"space.optimizer.lr": [1e-3, 1e-2], "optimizer.lr": None, "train.steps": 16}
    sweeps.run(settings | {"search.trials": 20})
    assert "Starting sweep: 2 trials" in sweeps.output
    assert int(re.search(r"Trial 0 complete.*\[(\d+)% done", sweeps.output)[1]) > 30
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", line) for line in sweeps.output.splitlines())
    assert finesweep.plan("sweep.yaml")["space"]["trials"] == 2


def test_plan_flags_too_little_time_and_fails_when_nothing_fits(sweeps, command):
    settings = {"space.seed": [0, 1, 2], "search.time": "0.001s"}
    spec = write_spec(sweeps.folder / "tight.yaml", sweeps.basics | settings)
    assert any("search.time is 0.001s" in warning for warning in finesweep.plan(spec)["warnings"])
    with pytest.raises(FinesweepError, match="no configuration fits") as failure:
        finesweep.plan(spec, memory="1GiB")
    assert (failure.value.exit_status, failure.value.result["estimates"][0]["fits"]) == (1, False)


def test_the_verdict_says_that_trials_never_started(sweeps, command):
    space = {"space.optimizer.lr": {"low": 1e-4, "high": 1e-2}, "optimizer.lr": None, "search.pruner": "none"}
    trials = sweeps.run(space | {"search.trials": 1000, "search.time": "1s"})
    assert f"{1000 - len(trials)} planned trials never started" in command("best", "sweep")
    sweeps.run(space | {"search.time": "0.01s", "search.start_with": [{"optimizer.lr": 1e-3}]}, name="open")
    assert "ended before it was done. search.time (0.01s) is used up" in sweeps.store.info("open").stop_reason


class Screen(io.StringIO):
    def __init__(self, is_notebook):
        super().__init__()
        self.is_notebook = is_notebook
        self.shows_loss = threading.Event()

    def write(self, text):
        written = super().write(text)
        if "training loss" in text:
            self.shows_loss.set()
        return written


@pytest.mark.parametrize("is_notebook", [False, True])
def test_a_quiet_job_says_where_it_is(is_notebook, monkeypatch):
    monkeypatch.setattr(reporting, "_LOG_SECONDS", 0.01)
    monkeypatch.setenv("FORCE_COLOR", "1")  # as Jupyter's kernel and many CI systems do
    screen = Screen(is_notebook)
    with TerminalReporter(Console(file=screen, width=200)) as reporter:
        reporter.show_bar("trial", "Trial 0", "step 3 of 9, training loss 1.250")
        assert screen.shows_loss.wait(30)
        reporter.say("Done")
    if is_notebook:  # what is left of each line once it has been written over
        assert [line.rpartition("\r")[2] for line in screen.getvalue().split("\n")] == ["Done", ""]
    else:
        assert re.search(r"\d\d:\d\d Trial 0: step 3 of 9, training loss 1.250\n", screen.getvalue())
