"""The search, replayed over recorded curves under many seeds."""

import argparse
import json
import random
from statistics import fmean
from typing import Any

from benchmarks.materials import header, row
from benchmarks.simulation import trainings
from benchmarks.tables import OWN_WIDTHS, Table, open_table
from engine.errors import InputError


def replay(table: Table, seeds: int, changes: dict[str, Any], start_off: float = 1) -> tuple[list[float], list[float]]:
    """Return each seed's cost in trainings, and its winner's objective."""
    costs = []
    winners = []
    for seed in range(seeds):
        trials = table.sweep(changes | {"seed": seed}, start_factor=start_off ** random.Random(seed).uniform(-1, 1))
        costs.append(trainings(trials))
        winners.append(table.winner(trials))
    return costs, winners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(OWN_WIDTHS), help="CSV files, or the names of our own")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, help="search.trials; without it the search stops by itself")
    parser.add_argument("--sampler", choices=["tpe", "random", "grid"], default="tpe")
    parser.add_argument(
        "--start-off", type=float, default=1, help="start up to this factor off the usual learning rate"
    )
    parser.add_argument("--no-pausing", action="store_true", help="a table's trainer cannot resume")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    changes = {"search.sampler": arguments.sampler}
    if arguments.trials:
        changes["search.trials"] = arguments.trials
    try:
        tables = [open_table(name, pauses=not arguments.no_pausing) for name in arguments.tables]
        found = [replay(table, arguments.seeds, changes, arguments.start_off) for table in tables]
    except InputError as error:
        parser.error(str(error))

    if arguments.json:
        named = zip(arguments.tables, found, strict=True)
        print(json.dumps([{"table": name, "trainings": costs, "winners": winners} for name, (costs, winners) in named]))
        return
    header("Table", "Trainings", "Lost against the table's best", "At worst")
    for table, (costs, winners) in zip(tables, found, strict=True):
        lost = [table.lost(winner) for winner in winners]
        unit = " points" if table.is_maximized else "%"
        row(table.name, f"{fmean(costs):.2f}", f"{fmean(lost):.2f}{unit}", f"{max(lost):.2f}{unit}")


if __name__ == "__main__":
    main()
