"""The specs in experiments/field-cases, on a tiny model, and the messages that the originals ended with."""

import pytest

import finesweep
from engine.failures.signatures import match_error
from orchestrator.report.reporter import TerminalReporter
from orchestrator.report.terminal import make_console
from orchestrator.store.ledger import read_trials
from orchestrator.sweep.run import run_sweep
from tests.support import ROOT


@pytest.fixture
def case(sweeps, tiny):
    def run(name):
        spec = finesweep.load_spec(ROOT / "experiments" / "field-cases" / f"{name}.yaml", {"model.name": str(tiny)})
        run_sweep(spec, sweeps.store, TerminalReporter(make_console()))
        return read_trials(sweeps.store, name)

    return run


def test_int8_threshold(case):
    trials = case("int8-threshold")
    assert [trial.params.get("model.int8_threshold") for trial in trials] == [6.0, 4.5, 0, None]
    assert all(trial.state == "complete" and trial.hardware and "bitsandbytes" in trial.versions for trial in trials)
    assert match_error("RuntimeError: expected scalar type Half but found Float").mode == "dtype_mismatch"


def test_no_cuda(case):
    (trial,) = case("no-cuda")
    assert trial.metrics["eval_loss"] < trial.metrics["base_eval_loss"]
    messages = {
        "AttributeError: 'NoneType' object has no attribute 'int4WeightExtractionHalf'": "unsupported",
        "RuntimeError: function W8A16LinearCPUBackward returned an incorrect number of gradients": "unsupported",
        "AttributeError: 'ChatGLMModel' object has no attribute 'prefix_encoder'": "bad_config",
    }
    assert {message: match_error(message).mode for message in messages} == messages


def test_fp16_generation(case, sweeps):
    scaled, unscaled = case("fp16-generation")
    assert (scaled.state, unscaled.failure.mode) == ("complete", "nonfinite")
    assert (sweeps.adapter(scaled, "fp16-generation").parent / "answers.json").exists()
    assert match_error("ValueError: Attempting to unscale FP16 gradients.").mode == "dtype_mismatch"


def test_adam_eps(case):
    small, large, sgd = case("adam-eps")
    assert (small.failure.mode, small.failure.step, large.state, sgd.state) == ("nonfinite", 1, "complete", "complete")
    assert "optimizer.eps" in small.failure.remedy
    assert "adapter.precision: fp32" in small.failure.remedy


def test_long_context(case):
    trials = case("long-context")
    assert [trial.state for trial in trials] == ["complete"] * 2
    assert all(trial.metrics["peak_memory_gib"] < 2.5 for trial in trials)
    assert match_error("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 48.93 GiB.").mode == "oom_device"
