"""The share of a sweep that is done, and the time left, on a clock that the tests move."""

from types import SimpleNamespace

import pytest

from engine.config import TrialConfig, nest
from orchestrator.base.reporter import Reporter
from orchestrator.report import progress as progresses
from orchestrator.report import remaining
from orchestrator.report.progress import SweepProgress
from orchestrator.report.remaining import Outlook
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial

CONFIG = TrialConfig.model_validate(nest({"model.name": "a/b", "data.train": "/data.csv"}))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    clock.monotonic = clock.time = lambda: clock.now
    for module in (progresses, remaining):
        monkeypatch.setattr(module, "time", clock)
    return clock


def trial(number, total_steps=100, **fields):
    own = {"number": number, "params": {"n": number}, "total_steps": total_steps}
    return Trial(config=CONFIG, config_digest="", data_digest="", **own, **fields)


def following(trials, **outlook):
    progress = SweepProgress(Reporter(), [Objective(name="accuracy")])
    progress.replan(trials, Outlook(**outlook))
    return progress


def train(progress, clock, trials, steps):
    """Loading takes 20 seconds, and a step one."""
    for one in trials:
        progress.taken(one)
    clock.now += 20
    for step in steps:
        clock.now += 1
        for one in trials:
            one.metrics["steps"] = step
            progress.stepped(one, step, 1.0)
    return progress.status()


def test_each_new_trial_has_to_load_too(clock):
    first = trial(0)
    status = train(following([first], new_trials=2, new_work=2), clock, [first], range(1, 41))
    assert status.seconds_left == pytest.approx(60 + 2 * 120, rel=0.02)
    assert status.summary() == "16% done, about 5 min left"


def test_workers_share_what_is_left_but_not_one_trial(clock):
    pair = [trial(0), trial(1)]
    progress = following(pair, new_trials=2, new_work=2)
    assert train(progress, clock, pair, range(1, 41)).seconds_left == pytest.approx(60 + 120, rel=0.02)
    pair[1].move("prune")
    progress.ended(pair[1])
    progress.replan(pair, Outlook())
    assert progress.status().seconds_left == pytest.approx(60)


def test_search_time_cuts_the_plan_short(clock):
    first = trial(0)
    progress = following([first], new_trials=999, new_work=999, deadline=clock.now + 600)
    assert train(progress, clock, [first], range(1, 41)).seconds_left == pytest.approx(540)


def test_a_resumed_sweep_counts_old_work_as_done_but_does_not_time_it(clock):
    trials = [trial(0, state="complete", metrics={"accuracy": 0.5}), trial(1, metrics={"steps": 50})]
    progress = following(trials)
    assert progress.status().summary() == "75% done; trial 0 leads with accuracy 0.5000"
    assert train(progress, clock, trials[1:], range(51, 61)).seconds_left == pytest.approx(40)


def test_a_program_of_unknown_length_has_no_share_until_it_ends(clock):
    first = trial(0, total_steps=0)
    progress = following([first], new_trials=3, new_work=3)
    assert train(progress, clock, [first], range(1, 41)).summary() == ""
    first.move("complete")
    progress.ended(first)
    assert progress.status().summary() == "25% done, about 3 min left"


def test_the_last_step_is_not_the_end(clock):
    first = trial(0)
    progress = following([first], scores_winner=True)
    train(progress, clock, [first], range(1, 101))
    first.move("complete")
    progress.ended(first)
    progress.score_winner()
    clock.now += 500
    assert progress.status().summary() == "98% done, scoring the winner"


def test_evaluations_name_a_leader_until_a_trial_is_complete(clock):
    trials = [trial(0), trial(1), trial(2)]
    progress = following(trials)
    for one, loss in zip(trials, [float("nan"), 2.0, 1.0], strict=True):
        progress.evaluated(one, 10, {"eval_loss": loss})
    assert progress.status().summary().endswith("trial 2 leads with eval_loss 1.0000 at step 10")
    progress.evaluated(trials[1], 20, {"eval_loss": 1.5, "accuracy": 0.9})
    assert progress.status().leader.number == 1
    trials[0].metrics["accuracy"] = 0.1
    trials[0].move("complete")
    assert progress.status().leader.score == "accuracy 0.1000"
