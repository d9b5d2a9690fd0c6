"""The sampler and the rungs, replayed over recorded curves under many seeds.

The learning rate is sampled from a continuous range, so a curve is interpolated between the two nearest recorded rates.
"""

import argparse
import csv
import math
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.materials import header, row
from benchmarks.simulation import best, simulate, trainings
from benchmarks.tabulate import TABLES
from engine.config import TrialConfig
from orchestrator.spec.loading import read_spec
from orchestrator.spec.schema import Spec

WIDTHS = {"short": 576, "overfit": 768, "long": 768, "text": 768}


class Table:
    def __init__(self, name: str) -> None:
        with (TABLES / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            (_, _, _, *steps), *rows = csv.reader(file)
        self.name = name
        self.steps = [int(step) for step in steps]
        self.losses = {
            (int(rank), float(rate)): [float(cell or "nan") for cell in cells] for rank, rate, _, *cells in rows
        }
        self.rates = sorted({rate for _, rate in self.losses})
        ranks = {rank for rank, _ in self.losses}
        self.ranks = sorted(rank for rank in ranks if all((rank, rate) in self.losses for rate in self.rates))

    def loss(self, config: TrialConfig, step: int) -> float:
        """Beside a rate that has failed, it is that of the nearer rate."""
        losses = [self.losses[config.adapter.rank, rate][self.steps.index(step)] for rate in self.rates]
        places = np.log(self.rates)
        place = math.log(config.optimizer.lr)
        between = float(np.interp(place, places, losses))
        if math.isnan(between):
            return losses[np.abs(places - place).argmin()]
        return between

    def unpruned(self, config: TrialConfig) -> float:
        losses = [self.loss(config, step) for step in config.train.eval_steps(self.steps[-1])]
        return math.inf if math.isnan(sum(losses)) else min(losses)

    def spec(self, changes: dict[str, Any]) -> Spec:
        """Return the spec, with the default four evaluations a trial."""
        text = f"""
        model: {{name: any/model}}
        data: {{train: any.csv}}
        train: {{steps: {self.steps[-1]}}}
        adapter: {{alpha: 32}}
        search: {{trials: 16}}
        space:
          adapter.rank: {self.ranks}
          optimizer.lr: {{low: {self.rates[0]}, high: {self.rates[-1]}, log: true}}
        """
        return read_spec(text, Path("recorded.yaml"), changes)

    @property
    def least(self) -> float:
        points = ({"adapter.rank": rank, "optimizer.lr": rate} for rank in self.ranks for rate in self.rates)
        return min(map(self.unpruned, map(self.spec({}).trial, points)))


def replay(table: Table, seeds: int, changes: dict[str, Any]) -> tuple[float, list[float], float]:
    """Return the mean cost in trainings; each sweep's loss over that of its own trials unpruned; and the mean best
    loss.
    """
    sweeps = [simulate(table.spec(changes | {"seed": seed}), table.loss, WIDTHS[table.name]) for seed in range(seeds)]
    gaps = [best(trials) / min(table.unpruned(trial.config) for trial in trials) - 1 for trials in sweeps]
    return fmean(map(trainings, sweeps)), gaps, fmean(map(best, sweeps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=[name for name in WIDTHS if (TABLES / f"{name}.csv").exists()])
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--trials", type=int, default=16)
    arguments = parser.parse_args()
    header("Table", "Sampler", "Pruner", "Trainings", "Lost to pruning", "At worst", "Above the table's best")
    for table in map(Table, arguments.tables):
        for sampler, pruner in (("tpe", "auto"), ("tpe", "none"), ("random", "auto"), ("random", "none")):
            changes = {"search.sampler": sampler, "search.pruner": pruner, "search.trials": arguments.trials}
            cost, gaps, loss = replay(table, arguments.seeds, changes)
            lost = (f"{fmean(gaps):.2%}", f"{max(gaps):.2%}") if pruner == "auto" else ("", "")
            row(table.name, f"`{sampler}`", f"`{pruner}`", f"{cost:.2f}", *lost, f"{loss / table.least - 1:.2%}")


if __name__ == "__main__":
    main()
