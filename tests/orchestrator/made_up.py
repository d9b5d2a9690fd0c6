"""A report that has everything, and too much of it: 200 trials, 8 swept settings, long names."""

import random

from engine.config import TrialConfig
from engine.failures.modes import Failure
from engine.protocol import Answer
from orchestrator.metrics.scoring import Score
from orchestrator.report.page import Contents
from orchestrator.results.baselines import Baselines
from orchestrator.results.commands import Advice
from orchestrator.results.ranking import ranked
from orchestrator.results.significance import Lead
from orchestrator.results.verdict import Verdict
from orchestrator.spec.objectives import Objective
from orchestrator.store.eval_results import Classification, EvalResult, Exchange
from orchestrator.store.records import Trial

CONFIG = TrialConfig.model_validate({"model": {"name": "model"}, "data": {"train": "/data/" + "long" * 30 + ".csv"}})
OBJECTIVES = [Objective(name="eval_loss"), Objective(name="f1")]


def _trial(number, draw):
    params = {
        "optimizer.lr": 10 ** draw.uniform(-5, -2),
        "optimizer.weight_decay": draw.uniform(0, 0.01),
        "optimizer.name": draw.choice(["adamw", "adam", "sgd", "adamw_8bit", "paged_adamw_8bit"]),
        "model.quantization": draw.choice(["none", "int8", "nf4"]),
        "adapter.rank": draw.choice([4, 8, 16, 32, 64]),
        "adapter.targets": draw.choice([["q_proj", "k_proj", "v_proj", "o_proj"], "all", "mlp"]),
        "adapter.dropout": draw.choice([0.0, 0.05, 0.1]),
        "data.cutoff_len": draw.choice([256, 512, 1024]),
    }
    memory = draw.uniform(9, 12)
    metrics = {"eval_loss": 2.2 - memory / 10 + draw.random() ** 2, "base_eval_loss": 2.5, "peak_memory_gib": memory}
    metrics |= {"f1": draw.random(), "base_f1": 0.01, "retain_loss": 2.1, "base_retain_loss": 2.0}
    metrics |= {"tokens_per_second": draw.uniform(900, 12000), "steps": 300}
    state = "failed" if params["adapter.rank"] == 64 else draw.choice(["complete", "pruned"])
    failure = Failure(mode="oom_device", phase="train", step=3, evidence="tried 2 GiB", remedy="Lower `adapter.rank`.")
    own = {"failure": failure, "metrics": {}} if state == "failed" else {"metrics": metrics}
    same = {"config": CONFIG, "data_digest": "", "hardware": "NVIDIA A100-SXM4-80GB"}
    return Trial(number=number, params=params, state=state, config_digest=str(number), **own, **same)


def _curve(trial, metric):
    end = trial.metrics.get("eval_loss", 3)
    steps = {"train_loss": range(1, 301, 3), "eval_loss": range(75, 301, 75)}.get(metric, ())
    return [(step, end + (2.5 - end) / (1 + step / 9)) for step in steps]


def crowded():
    draw = random.Random(0)
    trials = [_trial(number, draw) for number in range(200)]
    best, second, *_ = ranked(trials, OBJECTIVES)
    advice = Advice(
        "widen", "Widen it:", "finesweep run spec.yaml --set 'space.optimizer.lr={low: 1e-5, high: 0.1, log: true}'"
    )
    before = Baselines(scores={"base": {"f1": best.metrics["base_f1"]}}, tuned=best.metrics)
    verdict = Verdict(best, "eval_loss", [Lead(second.number, 0.004, 0.02, None, 1)], advice=[advice], baselines=before)
    score = Score(adapter=0.81, base=0.4, interval=(0.7, 0.9), difference_interval=(0.3, 0.5), constant=0.2)
    lost = Score(adapter=2.1, base=2.0, difference_interval=(0.05, 0.15), direction="minimize")
    classes = Classification(
        labels=["billing", "delivery"],
        confusion=[[8, 1, 0], [2, 9, 1]],
        no_label=1,
        base_no_label=9,
        majority_label="a",
    )
    wrong = [Exchange(prompt="Where is it?", reference="delivery", answer="billing", base="I cannot say.")]
    of = {"trial": best.number, "data_digest": "", "examples": 21}
    eval_results = [
        EvalResult(kind="test", source="data.test", metrics={"f1": score}, classification=classes, worst=wrong, **of),
        EvalResult(kind="retain", source="data.retain", metrics={"retain_loss": lost}, answers=wrong, **of),
    ]
    answers = [Answer(prompt=f"Question {n // 3}", reference="x" * 200, answer="An answer. " * 9) for n in range(30)]
    runs = [("", run) for run in (*trials, best.model_copy(update={"hardware": "Tesla T4", "replay": {}}))]
    return Contents("crowded", OBJECTIVES, trials, _curve, answers, runs, verdict, eval_results)
