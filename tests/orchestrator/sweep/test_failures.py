"""Live trials that fail for real reasons."""

import os
import shutil
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.model.tiny import save_random_model
from engine.planning.plans import Planner
from orchestrator.runners.engine import runner
from tests.support import wait_for

GRID = {"search.sampler": "grid", "search.pruner": "none"}


def changed_model(tiny, folder, name, change):
    shutil.copytree(tiny, folder)
    weights = load_file(folder / "model.safetensors")
    change(weights[name])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def signal_in_training(sweeps, warm_pool, number, times=1, after=3):
    """Sends the worker a signal once each of its attempts has taken a few steps."""
    journal = sweeps.store.trial("sweep", 0) / "journal.jsonl"

    def steps_of(attempt):
        text = journal.read_text() if journal.exists() else ""
        return text.partition(f'"execution.attempts":"{attempt}"')[2].count("train_loss")

    def send():
        for attempt in range(1, times + 1):
            wait_for(lambda: steps_of(attempt) >= after)  # noqa: B023
            os.kill(warm_pool.first()._process.pid, number)

    threading.Thread(target=send, daemon=True).start()


def test_a_nan_is_traced_to_its_module_and_a_futile_sweep_stops_early(sweeps, tiny):
    name = "model.layers.1.mlp.up_proj"
    broken = changed_model(tiny, sweeps.folder / "nan", f"{name}.weight", lambda weight: weight[0].fill_(torch.nan))
    trials = sweeps.run({"model.name": broken, "space.optimizer.lr": {"low": 1e-4, "high": 1e-2}, "search.trials": 9})
    assert [(t.failure.mode, t.failure.step) for t in trials] == [("nonfinite", 1)] * 3
    assert f"in the forward pass, the output of {name}" in trials[0].failure.evidence
    assert [len(trial.attempts) for trial in trials] == [1, 1, 1]
    assert "Stopping early" in sweeps.output


def test_a_zero_epsilon_is_named_in_the_update(sweeps):
    (trial,) = sweeps.run({"optimizer.eps": 0})
    assert "the update at step 1 made model.layers.0" in trial.failure.evidence
    assert "optimizer.eps" in trial.failure.remedy
    assert "traceback.txt" in [found.path for found in sweeps.mlflow.list_artifacts(trial.run_id)]


def test_fp16_overflows_that_the_scaler_absorbs_are_no_failure(sweeps, tiny):
    loud = changed_model(tiny, sweeps.folder / "loud", "lm_head.weight", lambda weight: weight.mul_(30))
    (trial,) = sweeps.run({"model.name": loud, "model.precision": "fp16"})
    assert (trial.state, trial.metrics["steps"]) == ("complete", 4)
    assert trial.metrics["fp16_overflows"] > 0


def test_a_scaler_that_never_settles_fails(sweeps, tiny):
    folder = shutil.copytree(tiny, sweeps.folder / "steep")
    weights = load_file(folder / "model.safetensors")
    # Loud logits over a faint residual stream: the forward pass fits fp16, and the last norm's gradient does not.
    for name, weight in weights.items():
        weight *= 5e4 if "lm_head" in name else 0.01 if any(p in name for p in ("embed", "o_proj", "down_proj")) else 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (trial,) = sweeps.run({"model.name": str(folder), "model.precision": "fp16", "train.batch_size": 1})
    assert trial.failure.mode == "nonfinite"
    assert "in the backward pass" in trial.failure.evidence
    assert "without settling" in trial.failure.evidence


def test_a_dead_gradient_is_named(sweeps, tiny):
    dead = changed_model(tiny, sweeps.folder / "dead", "lm_head.weight", lambda weight: weight.zero_())
    (trial,) = sweeps.run({"model.name": dead, "train.steps": 20})
    assert (trial.failure.mode, trial.failure.step) == ("no_gradient", 5)


def test_memorising_the_data_is_no_failure(sweeps, tiny):
    (sweeps.folder / "one.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    loud = changed_model(tiny, sweeps.folder / "loud", "lm_head.weight", lambda weight: weight.mul_(30))
    settings = {"model.name": loud, "data.train": "one.jsonl", "data.eval": "none", "train.batch_size": 1}
    (trial,) = sweeps.run(settings | {"train.steps": 60})
    assert trial.state == "complete"
    assert sweeps.curve(trial, "train_loss")[60] < 1e-3


def test_a_trial_that_takes_too_long_times_out_and_the_sweep_goes_on(sweeps):
    slow, quick = sweeps.run(GRID | {"space.train.steps": [100_000, 2], "limits.trial_time": "3s"})
    assert (slow.failure.mode, slow.failure.phase, quick.state) == ("timeout", "train", "complete")
    assert "limits.trial_time" in slow.failure.remedy


def test_a_stall_times_out(sweeps, warm_pool):
    signal_in_training(sweeps, warm_pool, signal.SIGSTOP, times=2)
    (trial,) = sweeps.run({"train.steps": 100_000, "limits.stall_time": "3s"})
    assert trial.failure.mode == "timeout"
    assert "stall" in trial.failure.evidence
    assert [attempt.plan.packed for attempt in trial.attempts] == [True, False]


def test_an_abort_in_a_fast_plan_costs_no_trial_and_the_next_trial_takes_another(sweeps, warm_pool):
    signal_in_training(sweeps, warm_pool, signal.SIGABRT)
    first, second = sweeps.run(GRID | {"space.train.steps": [60, 2]})
    assert (first.state, second.state) == ("complete", "complete")
    assert [attempt.plan.packed for attempt in first.attempts] == [True, False]
    assert second.attempts[0].plan != first.attempts[0].plan


def test_a_segfault_is_a_crash_with_its_step(sweeps, warm_pool):
    signal_in_training(sweeps, warm_pool, signal.SIGSEGV, times=2)
    (trial,) = sweeps.run({"train.steps": 100_000})
    assert (trial.failure.mode, trial.failure.phase) == ("crash", "train")
    assert trial.failure.step >= 3


def test_a_killed_worker_continues_from_its_checkpoint_to_the_same_loss(sweeps, warm_pool):
    settings = {"train.steps": 120, "adapter.dropout": 0.1, "execution.save_every": "0.05s", "optimizer.lr": 1e-3}
    (unbroken,) = sweeps.run(settings, name="unbroken")
    signal_in_training(sweeps, warm_pool, signal.SIGKILL, after=35)
    (trial,) = sweeps.run(settings)
    assert "continuing from its checkpoint" in sweeps.output
    assert trial.metrics["eval_loss"] == unbroken.metrics["eval_loss"]
    assert sweeps.curve(trial, "train_loss") == sweeps.curve(unbroken, "train_loss")
    assert len(sweeps.mlflow.get_metric_history(trial.run_id, "train_loss")) == 120
    assert not list(sweeps.store.root.rglob("checkpoint.pt"))


def test_a_trial_keeps_its_kernel_though_the_next_worker_measures_otherwise(sweeps, warm_pool, monkeypatch):
    wide = save_random_model(sweeps.folder / "wide", hidden_size=256, intermediate_size=1024, num_hidden_layers=1)
    settings = {"model.name": str(wide), "train.steps": 40, "execution.save_every": "0.05s", "optimizer.lr": 1e-3}
    measured = ["onednn", "onednn", "stock"]

    def planner(work, device, *others):
        return Planner(work, device.model_copy(update={"kernel": measured.pop(0)}), *others)

    monkeypatch.setattr(runner, "Planner", planner)
    (unbroken,) = sweeps.run(settings, name="unbroken")
    signal_in_training(sweeps, warm_pool, signal.SIGKILL, after=12)
    (trial,) = sweeps.run(settings)
    assert [attempt.plan.kernel for attempt in trial.attempts] == ["onednn", "onednn"]
    assert sweeps.curve(trial, "train_loss") == sweeps.curve(unbroken, "train_loss")
    assert trial.metrics["eval_loss"] == unbroken.metrics["eval_loss"]


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="the peak is only sampled here")
def test_a_small_trial_after_a_large_one_reports_a_small_peak(sweeps, unlike):
    space = {"space.train.batch_size": [2, 600, 1], "train.steps": 1} | unlike
    before, large, after = (trial.metrics["peak_memory_gib"] for trial in sweeps.run(GRID | space))
    assert large > before + 0.15
    assert after < before + 0.05
