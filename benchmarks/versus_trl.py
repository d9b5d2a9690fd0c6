"""The same trials, batches and precision through finesweep, TRL + Optuna and LLaMA-Factory, one after another."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import finesweep
from benchmarks import llamafactory_runs
from benchmarks.materials import (
    E2E,
    GRID,
    INSTRUCTION,
    SMOL,
    forecast,
    header,
    pairs,
    random_model,
    row,
    spans,
    sweep,
    usage,
    workplace,
)
from engine.data.batches import Order
from engine.data.cutting import ANSWER, Example
from engine.data.split import prepare
from engine.protocol import DataFile
from engine.units import GIB
from orchestrator.results.ranking import ranked
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles


@dataclass(frozen=True)
class Case:
    shape: str
    steps: int
    batch: int
    ranks: tuple[int, ...]
    rates: tuple[float, ...]
    quantization: str = "none"
    held_out: int = 32
    loss: str = "sft"
    betas: tuple[float, ...] = ()
    data: Path | None = None
    default_reference: bool = False
    llamafactory: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Further keys of finesweep's spec."""
    uneven: bool = False
    """Of its made-up text, one example in twenty is ten times as long."""
    memory_gib: int | None = None


_PAIRS = Path(__file__).parent.parent / "experiments" / "data" / "support.jsonl"
# What each side's trials are compared on. Under DPO, TRL's `eval_loss` is not a cross-entropy.
_RESULTS = {"sft": ("train_loss", "eval_loss"), "dpo": ("train_loss", "preference_accuracy", "reward_margin")}
CASES = {
    "cpu": Case("135M", 12, 4, (8, 16), (5e-4, 2e-3)),
    "cpu-instruction": Case("135M", 12, 8, (8, 16), (5e-4, 2e-3), settings=E2E | {"data.system": INSTRUCTION}),
    "cpu-dpo": Case("135M", 14, 4, (8,), (1e-4, 4e-4), held_out=24, loss="dpo", betas=(0.1, 0.3), data=_PAIRS),
    "gpu-1b": Case("1B", 200, 4, (8, 16), (1e-4, 2e-4, 4e-4)),
    "gpu-1b-instruction": Case("1B", 100, 8, (8, 16), (2e-4, 4e-4), settings={"data.system": INSTRUCTION}),
    "gpu-8b": Case("8B", 100, 4, (16,), (1e-4, 2e-4, 4e-4)),
    "gpu-8b-batch-16": Case("8B", 50, 16, (16,), (1e-4, 2e-4, 4e-4)),
    "gpu-8b-nf4": Case("8B", 80, 4, (16,), (1e-4, 2e-4, 4e-4), "nf4"),
    "gpu-8b-24gib": Case("8B", 20, 16, (16,), (2e-4, 4e-4), "nf4", uneven=True, memory_gib=24),
}


def _features(example: Example) -> dict[str, list[int]]:
    if example.rejected:
        parts = {"prompt_ids": example.ids[example.kinds < ANSWER], "chosen_ids": example.ids[example.kinds >= ANSWER]}
        parts["rejected_ids"] = example.rejected.ids[example.rejected.kinds >= ANSWER]
        return {name: ids.tolist() for name, ids in parts.items()}
    return {"input_ids": example.ids.tolist(), "labels": np.where(example.kinds >= ANSWER, example.ids, -100).tolist()}


def _batches(folder: Path, case: Case) -> dict[str, Any]:
    """Return the very examples that finesweep trained on, in its order."""
    from engine.data.tokens import Examples, tokenize
    from engine.model.loading import load_model_info

    spec = finesweep.load_spec(folder / "ours.yaml")
    cache = folder / "mlruns" / "cache"
    data = prepare(spec.data, cache, keep_bad=spec.prefers)
    model_info = load_model_info(spec.model)

    def examples(path: Path | None, digest: str) -> Examples:
        file = DataFile(path=str(path), digest=digest)
        tokens = tokenize(file, model_info.chat, model_info.vocabulary_digest, cache, print)
        return Examples(tokens, spec.data.cutoff_len, spec.train.takes)

    train = examples(data.train, data.train_digest)
    held_out = examples(data.eval, data.eval_digest)
    order = Order(len(train), case.batch, spec.seed)
    return {
        "train": [_features(train[index]) for step in range(case.steps) for index in order.batch(step + 1)],
        "held_out": [_features(held_out[index]) for index in range(len(held_out))],
    }


def _summary(results: list[dict[str, float]], best: int, began: float, seconds: float) -> dict[str, float]:
    return {
        "In all, start-up and compilation included": seconds,
        "Until the best trial has ended": results[best]["ended"] - began,
        "The last trial, warm": results[-1]["ended"] - results[-2]["ended"],
        "Its training steps alone": results[-1]["train_seconds"],
    }


def _mean_train_loss(folder: Path, trial: Trial) -> float:
    events = TrialFiles(Store(folder / "mlruns").trial("ours", trial.number)).journal.events()
    return fmean(event.metrics["train_loss"] for event, _ in events if "train_loss" in event.metrics)


def compare(folder: Path, case: Case, model: str, data: str) -> None:
    settings = {
        "model.name": model,
        "model.quantization": case.quantization,
        "data.train": data,
        "data.max_eval_examples": case.held_out,
        "train.steps": case.steps,
        "train.batch_size": case.batch,
        "train.eval_every": case.steps,
        "space.adapter.rank": list(case.ranks),
        "space.optimizer.lr": list(case.rates),
    } | case.settings
    if case.memory_gib:
        settings |= {"limits.memory": f"{case.memory_gib}GiB", "data.cutoff_len": 2048}
    if case.betas:
        settings |= {"train.loss": case.loss, "space.train.beta": list(case.betas), "data.eval": 0.3}
    began = time.time()
    with usage() as our_usage:
        trials, seconds = sweep(folder, "ours", GRID | settings)
    failed = [trial.failure for trial in trials if trial.failure]
    if failed:
        sys.exit(str(failed[0]))
    ours = [
        trial.metrics | {"ended": end, "train_loss": _mean_train_loss(folder, trial)}
        for trial, (_, end) in zip(trials, spans(folder, "ours", trials), strict=True)
    ]
    best = ranked(trials, finesweep.load_spec(folder / "ours.yaml").search.objectives)[0].number
    our_times = _summary(ours, best, began, seconds)

    points = [(trial.config.adapter.rank, trial.config.optimizer.lr, trial.config.train.beta) for trial in trials]
    job = vars(case) | _batches(folder, case) | {"model": model, "trials": points, "eval_every": case.steps}
    (folder / "job.json").write_text(json.dumps(job, default=str), encoding="utf-8")
    began = time.time()
    command = [sys.executable, "-m", "benchmarks.trl_sweep", str(folder / "job.json"), str(folder / "trl.json")]
    with usage() as their_usage:
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    theirs = json.loads((folder / "trl.json").read_bytes())
    their_times = _summary(theirs, best, began, time.time() - began)

    print(f"{trials[0].hardware}; finesweep's plan: {trials[-1].attempts[-1].plan}\n")
    header("", "finesweep", "TRL + Optuna", "Ratio")
    for what, own in our_times.items():
        row(what, f"{own:.1f} s", f"{their_times[what]:.1f} s", f"{their_times[what] / own:.2f}×")
    for what, own, their, unit in (
        ("CPU time", our_usage.cpu_seconds, their_usage.cpu_seconds, "s"),
        ("Peak RAM, all processes", our_usage.peak_bytes / GIB, their_usage.peak_bytes / GIB, "GiB"),
    ):
        row(what, f"{own:.2f} {unit}", f"{their:.2f} {unit}", f"{their / own:.2f}×")
    print()
    varied = ("Rank", "Learning rate", "Beta")[: 2 + bool(case.betas)]
    names = _RESULTS[case.loss]
    header(*varied, *(column for name in names for column in (f"finesweep's {name}", "TRL's")))
    for point, *results in zip(points, ours, theirs, strict=True):
        row(*point[: len(varied)], *(f"{found[name]:.4f}" for name in names for found in results))
    inside = ours[-1]["train_seconds"] + ours[-1]["eval_seconds"]
    print(f"\nOutside training and evaluation, the last trial took {our_times['The last trial, warm'] - inside:.2f} s")
    print(f"`plan` expects {forecast(folder, 'ours')['time']['sweep_seconds']:.0f} s in all, loading aside")
    if case.llamafactory:
        llamafactory_runs.compare(case.llamafactory, folder, job, seconds)


def _made_up(folder: Path, case: Case) -> tuple[Case, str, str]:
    """Return the case with a random model and made-up data, whose bytes match the real case's token counts."""
    path = folder / "data.jsonl"
    model = random_model(folder, case.shape)
    if "data.system" in case.settings:
        return replace(case, settings={"data.system": INSTRUCTION[:260]}), model, pairs(path, 2000, (20, 40), (15, 45))
    return case, model, pairs(path, 2000, long_share=0.05 * case.uneven)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--data", type=Path, help=f"train {SMOL} on this file, not random weights on made-up text")
    parser.add_argument("--steps", type=int, help="in each trial, in place of the case's own")
    parser.add_argument("--held-out", type=int, help="examples, in place of the case's own")
    parser.add_argument("--default-reference", action="store_true", help="TRL runs DPO's reference in every step")
    parser.add_argument("--llamafactory", type=Path, help="the llamafactory-cli of another environment, to run too")
    arguments = parser.parse_args()
    case = replace(CASES[arguments.case], **{k: v for k, v in vars(arguments).items() if v and k != "case"})
    # Either side would spread over every GPU that it can see.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with workplace() as folder:
        if case.data:
            compare(folder, case, SMOL, str(case.data.resolve()))
        else:
            compare(folder, *_made_up(folder, case))


if __name__ == "__main__":
    main()
