"""Turns a grid over the rank and the learning rate into a table of curves, for `benchmarks.recorded`."""

import argparse
import csv
from pathlib import Path

from orchestrator.store.ledger import read_trials
from orchestrator.store.store import Store

TABLES = Path(__file__).parent / "curves"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", help="a sweep that has run unpruned, such as one of the specs in benchmarks/curves")
    parser.add_argument("--store", type=Path, default=Path("mlruns"))
    arguments = parser.parse_args()
    trials = [trial for trial in read_trials(Store(arguments.store), arguments.sweep) if trial.finished]
    steps = sorted({step for trial in trials for step in trial.evaluations})
    with (TABLES / f"{arguments.sweep}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["rank", "lr", "failed_at", 0, *steps])
        for trial in trials:
            losses = {0: trial.metrics["base_eval_loss"]} | trial.evaluations
            cells = (f"{losses[step]:.4f}" if step in losses else "" for step in (0, *steps))
            failed_at = trial.failure.step if trial.failure else ""
            writer.writerow([trial.config.adapter.rank, trial.config.optimizer.lr, failed_at, *cells])


if __name__ == "__main__":
    main()
