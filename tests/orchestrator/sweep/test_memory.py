"""Real out-of-memory errors under `limits.memory`, and the way back from them."""

import sys

import pytest

from engine.planning import plans
from engine.planning.predict import Estimate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the cap is only sampled")
# About 0.5 GiB of activations in one pass.
LARGE = {"train.batch_size": 1200, "train.steps": 2, "train.eval_every": 2}


@pytest.fixture(scope="module")
def basics(basics, unlike):
    return basics | unlike


@pytest.fixture
def limit(warm_pool):
    """What a new worker needs with a tiny model, and a little more."""
    warm_pool.first().stop()
    return f"{warm_pool.first().ready().resident // 2**20 + 330}MiB"


@pytest.fixture
def optimist(monkeypatch):
    """A predictor that is badly wrong, so that memory really runs out."""

    def predict_each(config, facts, device, plan, size):
        return [Estimate(1, 1, 1, activations=size.tokens, loss=1)]

    monkeypatch.setattr(plans, "predict_each", predict_each)


def test_a_trial_goes_on_with_a_leaner_plan_and_later_trials_start_there(sweeps, limit, optimist):
    space = {"space.optimizer.lr": [0.01, 0.02], "search.sampler": "grid", "search.pruner": "none"}
    first, second = sweeps.run(LARGE | space | {"limits.memory": limit})
    assert (first.attempts[0].outcome, first.attempts[-1].outcome) == ("oom", "done")
    (only,) = second.attempts
    assert only.plan.pass_tokens <= first.attempts[-1].plan.pass_tokens
    tags = sweeps.mlflow.get_run(first.run_id).data.tags
    assert tags["attempt.1"].startswith("micro-batch 1200: oom_host in train")
    (ample,) = sweeps.run(LARGE, name="ample")
    assert ample.attempts[0].plan.micro_batch_size == 1200
    assert first.metrics["eval_loss"] == pytest.approx(ample.metrics["eval_loss"], abs=1e-5)


def test_fixed_execution_keys_are_kept_even_if_the_trial_then_fails(sweeps, limit, optimist):
    fixed = {"execution.micro_batch_size": 1200, "execution.checkpointing": "none", "limits.memory": limit}
    (trial,) = sweeps.run(LARGE | fixed)
    assert (trial.failure.mode, trial.failure.phase, len(trial.attempts)) == ("oom_host", "train", 1)
    assert "the capacity is" in trial.failure.evidence
    assert "execution.micro_batch_size" in trial.failure.remedy


def test_a_hopeless_trial_fails_at_once_as_predicted(sweeps):
    (trial,) = sweeps.run({"limits.memory": "64MiB"})
    assert (trial.failure.mode, trial.attempts) == ("oom_host", [])
    assert "limits.memory" in trial.failure.remedy
    assert sweeps.mlflow.get_run(trial.run_id).data.tags["failure.predicted"] == "true"


def test_where_memory_ranks_trials_all_take_the_plan_of_the_costliest(sweeps, limit):
    space = {"space.data.cutoff_len": [24, 128], "search.sampler": "grid", "search.pruner": "none"}
    settings = LARGE | space | {"limits.memory": limit, "train.steps": 1, "train.batch_size": 600}
    short, long = (trial.attempts[-1].plan for trial in sweeps.run(settings, name="free"))
    assert short != long
    first, second = (
        trial.attempts[-1].plan for trial in sweeps.run(settings | {"search.objective": "peak_memory_gib"})
    )
    assert first == second and first.micro_batch_size < 600
