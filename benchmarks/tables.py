"""Recorded learning curves, as sweeps that can be replayed."""

import csv
import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.simulation import Program, simulate
from benchmarks.tabulate import TABLES
from engine.config import TrialConfig
from engine.errors import InputError
from orchestrator.spec.hyperparameters import key_of
from orchestrator.spec.loading import load_spec
from orchestrator.store.records import Trial

OWN_WIDTHS = {"short": 576, "overfit": 768, "long": 768, "text": 768, "classes": 576, "json": 576}
OWN_TASKS = {"classes": "accuracy", "json": "json_f1"}
_ENGINE = {"model.name": "any/model", "data.train": "any.csv", "adapter.alpha": 32}
_MAXIMIZED = re.compile("accuracy|bleu|reward|f1")


class Table(ABC):
    name: str
    objective: str
    is_maximized: bool

    @abstractmethod
    def sweep(self, changes: dict[str, Any], start_factor: float = 1) -> list[Trial]:
        """Replay a sweep with these changes to its spec. It starts this many times higher than it would."""

    @abstractmethod
    def results(self) -> list[float]:
        """Return the objective of each recorded run that did not fail."""

    def best_of(self, results: list[float]) -> float:
        return max(results) if self.is_maximized else min(results)

    def winner(self, trials: list[Trial]) -> float:
        return self.best_of([trial.metrics[self.objective] for trial in trials if trial.state == "complete"])

    def lost(self, winner: float) -> float:
        """Return how far this is from the table's best: in points of a score, or in percent of a loss."""
        best = self.best_of(self.results())
        return 100 * (best - winner if self.is_maximized else winner / best - 1)


class _Grid:
    """A file of `benchmarks/curves`: a row for each LoRA rank and learning rate, and a column for each step."""

    def __init__(self, path: Path) -> None:
        with path.open(encoding="utf-8", newline="") as file:
            (_, _, _, *steps), *rows = csv.reader(file)
        self.steps = [int(step) for step in steps]
        self.curves = {(int(rank), float(lr)): [float(cell or "nan") for cell in cells] for rank, lr, _, *cells in rows}
        self.learning_rates = sorted({lr for _, lr in self.curves})
        self.ranks = sorted({rank for rank, _ in self.curves})

    def value(self, config: TrialConfig, step: int) -> float:
        """Interpolate between the nearest learning rates and steps. Beside a failed run, take the nearer one."""
        curves = (self.curves[config.adapter.rank, lr] for lr in self.learning_rates)
        values = [float(np.interp(step, self.steps, curve)) for curve in curves]
        places = np.log(self.learning_rates)
        place = math.log(config.optimizer.lr)
        between = float(np.interp(place, places, values))
        if math.isnan(between):
            return values[np.abs(places - place).argmin()]
        return between


class OwnTable(Table):
    """Our engine over a range of learning rates, with its default four evaluations a trial."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.objective = OWN_TASKS.get(name, "eval_loss")
        self.is_maximized = name in OWN_TASKS
        self._losses = _Grid(TABLES / f"{name}.csv")
        self._scores = _Grid(TABLES / f"{name}-scores.csv") if name in OWN_TASKS else None

    def sweep(self, changes: dict[str, Any], start_factor: float = 1) -> list[Trial]:
        grid = self._losses
        settings = {
            "train.steps": grid.steps[-1],
            "space.adapter.rank": grid.ranks,
            "space.optimizer.lr": {"low": grid.learning_rates[0], "high": grid.learning_rates[-1], "log": True},
            "search.objective": self.objective,
        }
        width = round(OWN_WIDTHS[self.name] / start_factor**2)
        scores = self._scores.value if self._scores else None
        return simulate(load_spec(_ENGINE | settings | changes), grid.value, width, scores=scores)

    def results(self) -> list[float]:
        grid = self._scores or self._losses
        quarters = [grid.steps.index(grid.steps[-1] * quarter // 4) for quarter in (1, 2, 3, 4)]
        curves = ([curve[index] for index in quarters] for curve in grid.curves.values())
        return [self.best_of(curve) for curve in curves if not math.isnan(sum(curve))]


class LongTable(Table):
    """A file with a row for each evaluation. The columns before `step` are the space, and the next is the objective.

    With `args.` keys it stands for a user's trainer: the learning rate is a range, a trial takes the nearest recorded
    curve, and its score is its last. Otherwise it stands for our engine: each key is a list of choices, a trial's score
    is its best, and the file's name ends with the model's width, as in `-1024x24`.
    """

    def __init__(self, path: Path, pauses: bool = True) -> None:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = filter(None, csv.reader(file))
        if "step" not in header[1:-1] or not rows:
            raise InputError(f"{path} needs rows under the columns of a space, then step, then the objective")
        at = header.index("step")
        self.name = path.stem
        self.objective = header[at + 1]
        self.is_maximized = bool(_MAXIMIZED.search(self.objective))
        self._keys = header[:at]
        self._is_program = self._keys[0].startswith("args.")
        self._pauses = pauses
        self._curves: dict[tuple[float, ...], dict[int, float]] = defaultdict(dict)
        for row in rows:
            values = tuple(int(cell) if cell.isdigit() else float(cell) for cell in row[:at])
            self._curves[values][int(row[at])] = float(row[at + 1] or "nan")
        self._steps = sorted({step for curve in self._curves.values() for step in curve} - {0})

    def _value(self, config: TrialConfig, step: int) -> float:
        """Return what the nearest recorded run had at this step. One that ended early keeps its last value."""
        flat = config.flat()

        def distance(values: tuple[float, ...]) -> float:
            pairs = zip(values, (flat[key] for key in self._keys), strict=True)
            return sum(abs(math.log(own / wanted)) if own and wanted else abs(own - wanted) for own, wanted in pairs)

        steps, values = zip(*sorted(self._curves[min(self._curves, key=distance)].items()), strict=True)
        return float(np.interp(step, steps, values))

    def sweep(self, changes: dict[str, Any], start_factor: float = 1) -> list[Trial]:
        columns = zip(self._keys, zip(*self._curves, strict=True), strict=True)
        space: dict[str, Any] = {key: sorted(set(column)) for key, column in columns}
        if self._is_program:
            return self._sweep_program(space, changes, start_factor)
        settings = {"train.steps": self._steps[-1], "train.eval_every": self._steps[0]}
        spec = load_spec(_ENGINE | settings | {"space": space, "search.objective": self.objective} | changes)
        width = re.search(r"(\d+)x\d+$", self.name)
        scores = None if self.objective == "eval_loss" else self._value
        sign = -1 if self.is_maximized else 1
        return simulate(
            spec,
            lambda config, step: sign * self._value(config, step),
            round((int(width[1]) if width else 2000) / start_factor**2),
            scores=scores,
        )

    def _sweep_program(self, space: dict[str, Any], changes: dict[str, Any], start_factor: float) -> list[Trial]:
        direction = "maximize" if self.is_maximized else "minimize"
        settings: dict[str, Any] = {
            "command.run": "train {args}",
            "search.objective": {"name": self.objective, "direction": direction},
        }
        key = key_of("learning_rate", self._keys)
        if key:
            low, high = space[key][0], space[key][-1]
            space[key] = {"low": low, "high": high, "log": True}
            if start_factor != 1:
                settings[key] = start_factor * math.sqrt(low * high)
        spec = load_spec(settings | {"space": space} | changes)
        return simulate(spec, self._value, program=Program(self._steps, pauses=self._pauses))

    def results(self) -> list[float]:
        curves = ([value for step, value in sorted(curve.items()) if step] for curve in self._curves.values())
        sound = [curve for curve in curves if not math.isnan(sum(curve))]
        return [curve[-1] if self._is_program else self.best_of(curve) for curve in sound]


def open_table(name: str, pauses: bool = True) -> Table:
    """Return one of our own tables by its name or its path, or else the table in this file."""
    path = Path(name)
    is_own = path.stem in OWN_WIDTHS and (name == path.stem or path.resolve().parent == TABLES.resolve())
    if is_own:
        return OwnTable(path.stem)
    if not path.is_file():
        raise InputError(f"{name} is neither a file nor one of {', '.join(OWN_WIDTHS)}")
    return LongTable(path, pauses)
