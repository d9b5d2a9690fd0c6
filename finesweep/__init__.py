"""finesweep from Python. Calls leave the program's own state alone, from any thread."""

import finesweep._neighbours  # noqa: F401  (it has to come before the packages that it checks)

# isort: split
from engine.errors import DiskFullError, FinesweepError, InputError, OutsideError
from orchestrator import best, evaluate, final, load_spec, predict, run, trials
from orchestrator import export_trial as export

__all__ = [
    "DiskFullError",
    "FinesweepError",
    "InputError",
    "OutsideError",
    "best",
    "evaluate",
    "export",
    "final",
    "load_spec",
    "predict",
    "run",
    "trials",
]
