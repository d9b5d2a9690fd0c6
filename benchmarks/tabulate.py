"""Turns a grid over the rank and the learning rate into a table of curves, for `benchmarks.recorded`."""

import argparse
import csv
from pathlib import Path

from orchestrator.store.ledger import read_trials
from orchestrator.store.records import Trial
from orchestrator.store.store import Store

TABLES = Path(__file__).parent / "curves"


def _write(path: Path, trials: list[Trial], curves: list[dict[int, float]]) -> None:
    steps = sorted({step for curve in curves for step in curve})
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["rank", "lr", "failed_at", *steps])
        for trial, curve in zip(trials, curves, strict=True):
            cells = (f"{curve[step]:.4f}" if step in curve else "" for step in steps)
            failed_at = trial.failure.step if trial.failure else ""
            writer.writerow([trial.config.adapter.rank, trial.config.optimizer.lr, failed_at, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", help="a sweep that has run unpruned, such as one of the specs in benchmarks/curves")
    parser.add_argument("--store", type=Path, default=Path("mlruns"))
    arguments = parser.parse_args()
    trials = [trial for trial in read_trials(Store(arguments.store), arguments.sweep) if trial.finished]
    losses = [{0: trial.metrics["base_eval_loss"]} | trial.evaluations for trial in trials]
    _write(TABLES / f"{arguments.sweep}.csv", trials, losses)
    if any(trial.scores for trial in trials):
        scores = [{step: abs(cost) for step, cost in trial.scores.items()} for trial in trials]
        _write(TABLES / f"{arguments.sweep}-scores.csv", trials, scores)


if __name__ == "__main__":
    main()
