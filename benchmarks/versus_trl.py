"""The same trials, batches and precision through finesweep and through TRL + Optuna, each in its own process."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import orchestrator
from benchmarks.materials import GRID, SMOL, header, pairs, random_model, row, spans, sweep, workplace
from engine.data.batches import Order
from engine.data.cutting import ANSWER, Example
from engine.data.split import prepare
from engine.protocol import DataFile


@dataclass(frozen=True)
class Case:
    shape: str
    steps: int
    batch: int
    ranks: tuple[int, ...]
    rates: tuple[float, ...]
    quantization: str = "none"
    held_out: int = 32


CASES = {
    "cpu": Case("135M", 12, 4, (8, 16), (5e-4, 2e-3)),
    "gpu-1b": Case("1B", 200, 4, (8, 16), (1e-4, 2e-4, 4e-4)),
    "gpu-8b": Case("8B", 100, 4, (16,), (1e-4, 2e-4, 4e-4)),
    "gpu-8b-batch-16": Case("8B", 50, 16, (16,), (1e-4, 2e-4, 4e-4)),
    "gpu-8b-nf4": Case("8B", 80, 4, (16,), (1e-4, 2e-4, 4e-4), "nf4"),
}


def _features(example: Example) -> dict[str, list[int]]:
    return {"input_ids": example.ids.tolist(), "labels": np.where(example.kinds >= ANSWER, example.ids, -100).tolist()}


def _batches(folder: Path, case: Case) -> dict[str, Any]:
    """The very examples that finesweep trained on, in its order."""
    from engine.data.tokens import Examples, tokenize
    from engine.model.loading import load_outline

    spec, cache = orchestrator.load_spec(folder / "ours.yaml"), folder / "mlruns" / "cache"
    data, outline = prepare(spec.data, cache), load_outline(spec.model)

    def examples(path: Path | None, digest: str) -> Examples:
        file = DataFile(path=str(path), digest=digest)
        return Examples(tokenize(file, outline.chat, outline.vocabulary_digest, cache, print), spec.data.cutoff_len)

    train, held_out = examples(data.train, data.train_digest), examples(data.eval, data.eval_digest)
    order = Order(len(train), case.batch, spec.seed)
    return {
        "train": [_features(train[index]) for step in range(case.steps) for index in order.batch(step + 1)],
        "held_out": [_features(held_out[index]) for index in range(len(held_out))],
    }


def _summary(results: list[dict[str, float]], began: float, seconds: float) -> dict[str, float]:
    return {
        "In all, start-up and compilation included": seconds,
        "Until the best trial has ended": min(results, key=lambda found: found["eval_loss"])["ended"] - began,
        "The last trial, warm": results[-1]["ended"] - results[-2]["ended"],
        "Its training steps alone": results[-1]["train_seconds"],
    }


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
    }
    began = time.time()
    trials, seconds = sweep(folder, "ours", GRID | settings)
    if failed := [trial.failure for trial in trials if trial.failure]:
        sys.exit(str(failed[0]))
    ours = [t.metrics | {"ended": end} for t, (_, end) in zip(trials, spans(folder, "ours", trials), strict=True)]
    our_times = _summary(ours, began, seconds)

    points = [(trial.config.adapter.rank, trial.config.optimizer.lr) for trial in trials]
    job = vars(case) | _batches(folder, case) | {"model": model, "trials": points, "eval_every": case.steps}
    (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
    began = time.time()
    command = [sys.executable, "-m", "benchmarks.trl_sweep", str(folder / "job.json"), str(folder / "trl.json")]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    theirs = json.loads((folder / "trl.json").read_bytes())
    their_times = _summary(theirs, began, time.time() - began)

    print(f"{trials[0].hardware}; finesweep's plan: {trials[-1].attempts[-1].plan}\n")
    header("Time", "finesweep", "TRL + Optuna", "Ratio")
    for what, own in our_times.items():
        row(what, f"{own:.1f} s", f"{their_times[what]:.1f} s", f"{their_times[what] / own:.2f}×")
    print()
    header("Rank", "Learning rate", "finesweep's final loss", "TRL's")
    for point, own_result, their_result in zip(points, ours, theirs, strict=True):
        row(*point, f"{own_result['eval_loss']:.4f}", f"{their_result['eval_loss']:.4f}")
    inside = ours[-1]["train_seconds"] + ours[-1]["eval_seconds"]
    print(f"\nOutside training and evaluation, the last trial took {our_times['The last trial, warm'] - inside:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--data", type=Path, help=f"train {SMOL} on this file, not random weights on made-up text")
    arguments = parser.parse_args()
    case = CASES[arguments.case]
    # Either side would spread over every card that it can see.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with workplace() as folder:
        if arguments.data:
            compare(folder, case, SMOL, str(arguments.data.resolve()))
        else:
            compare(folder, case, random_model(folder, case.shape), pairs(folder / "data.jsonl", 2000))


if __name__ == "__main__":
    main()
