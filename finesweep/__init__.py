"""finesweep from Python: a function for every command. Calls leave the program's own state alone, from any thread."""

import finesweep._neighbours  # noqa: F401  (it has to come before the packages that it checks)

# isort: split
from engine.errors import DiskFullError, FinesweepError, InputError, OutsideError, RequirementError
from finesweep.api.inference import evaluate, export, generate, predict
from finesweep.api.preparing import data, doctor, init, load_spec, plan
from finesweep.api.results import best, compare, diagnose, report, trials, ui
from finesweep.api.running import add, clean, final, replay, run, stop

__all__ = [
    "DiskFullError",
    "FinesweepError",
    "InputError",
    "OutsideError",
    "RequirementError",
    "add",
    "best",
    "clean",
    "compare",
    "data",
    "diagnose",
    "doctor",
    "evaluate",
    "export",
    "final",
    "generate",
    "init",
    "load_spec",
    "plan",
    "predict",
    "replay",
    "report",
    "run",
    "stop",
    "trials",
    "ui",
]
