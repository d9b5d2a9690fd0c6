"""A command's objective has whatever name its trainer logs."""

import sys
from pathlib import Path

import pytest

import finesweep
from orchestrator.spec.objectives import direction_of
from orchestrator.store.journal import metric_key

NAME = "eval_ndcg@10"
PROGRAM = """
import json, os, sys

rate = float(sys.argv[sys.argv.index("--lr") + 1])
with open(os.environ["FINESWEEP_METRICS"], "a") as file:
    for step in range(1, 5):
        scores = {"eval_ndcg@10": rate * step, "eval_ndcg_10": -rate, "../odd (name)": 1}
        print(json.dumps({"step": step, "loss": 1 / step + rate} | scores), file=file)
"""


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("maximize", "eval_ndcg@10 eval_dev_cosine_mrr@10 eval/mAP map@0.5 eval_map_50 ndcg_cut_10 MRR pass@1 hits@k"),
        ("maximize", "eval_recall@5 precision_at_3 eval_cosine_accuracy@1 eval_f1 rouge1"),
        ("minimize", "eval_loss error@5 eval_map_loss"),
        (None, "ndcg@10_std heatmap forward_pass cache_hits reward_std"),
    ],
)
def test_the_direction_that_a_name_implies(direction, names):
    assert {direction_of(name) for name in names.split()} == {direction}


def test_only_mlflow_gets_another_name(sweeps, command):
    sweeps.basics = {}
    (sweeps.folder / "program.py").write_text(PROGRAM)
    settings = {"command.run": [sys.executable, "program.py", "{args}"], "search.objective": NAME}
    trials = sweeps.run(settings | {"space.args.lr": [0.1, 0.2], "search.sampler": "grid", "search.pruner": "none"})
    assert sorted(trial.metrics[NAME] for trial in trials) == [0.4, 0.8]
    assert finesweep.best("sweep", require=f"{NAME}>=0.8")["params"] == {"args.lr": 0.2}
    assert NAME in command("trials", "sweep")
    for trial in trials:
        logged = sweeps.mlflow.get_run(trial.run_id).data.metrics
        assert logged[metric_key(NAME)] == trial.metrics[NAME] and logged["eval_ndcg_10"] < 0
    command("report", "sweep", "--out", "report.html")
    report = Path("report.html").read_text()
    assert NAME in report and metric_key(NAME) not in report
