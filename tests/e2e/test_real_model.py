import finesweep
from orchestrator.report.reporter import TerminalReporter
from orchestrator.report.terminal import make_console
from orchestrator.sweep.run import run_sweep
from tests.support import ROOT


def test_smollm2_learns_the_quickstart_task(sweeps, warm_pool):
    pinned = {"optimizer.lr": 2e-3, "adapter.rank": 4, "adapter.targets": "all", "search.objective": "eval_loss"}
    short = {"train.steps": 4, "train.batch_size": 2, "train.eval_every": 4, "data.max_eval_examples": 4}
    spec = finesweep.load_spec(ROOT / "experiments" / "quickstart.yaml", pinned | short)
    run_sweep(spec, sweeps.store, TerminalReporter(make_console()))
    (trial,) = finesweep.trials("quickstart", sweeps.store.root)
    assert trial["metrics"]["eval_loss"] < 0.75 * trial["metrics"]["base_eval_loss"]
    assert len(sweeps.mlflow.get_run(trial["run_id"]).data.params["model.revision"]) == 40
    warm_pool.first().stop()  # later tests measure the worker's memory
