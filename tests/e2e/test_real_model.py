"""The demo, on its own model and data. Only `make demo` trains it for long enough to show the gain in accuracy."""

import pytest

import finesweep
from engine.errors import FinesweepError
from tests.support import ROOT

DEMO = ROOT / "experiments" / "quickstart.yaml"


@pytest.fixture
def demo(sweeps, warm_pool):
    def run(settings):
        scored = {"data.max_eval_examples": 6, "search.objective": "eval_loss", "search.pruner": "none"}
        return finesweep.run(DEMO, sweeps.store.root, overrides=scored | settings)

    yield run
    warm_pool.first().stop()  # later tests measure the worker's memory


def test_the_demo_shows_a_failure_and_a_gain(demo, sweeps):
    common_default, failing = finesweep.load_spec(DEMO).search.start_with
    with pytest.raises(FinesweepError, match="no trial completed"):  # with the demo's own steps and batch size
        demo({"name": "failure", "search.trials": 1, "search.start_with": [failing]})
    (failed,) = finesweep.trials("failure", sweeps.store.root)
    assert failed["failure"]["mode"] == "nonfinite" and "`optimizer.eps: 1e-8`" in failed["failure"]["remedy"]

    short = {"train.steps": 6, "train.batch_size": 1, "train.eval_every": 6}
    default, searched = demo(short | {"search.trials": 2, "search.start_with": [common_default]})
    assert default["params"] == common_default
    assert searched["metrics"]["eval_loss"] < 0.5 * default["metrics"]["eval_loss"]
    assert finesweep.best("quickstart", sweeps.store.root)["gain"]["verdict"] == "clear"
    assert len(sweeps.mlflow.get_run(searched["run_id"]).data.params["model.revision"]) == 40
