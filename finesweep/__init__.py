"""finesweep from Python. Calls leave the program's environment and its MLflow address as they were."""

from finesweep._neighbours import importing_our_packages

with importing_our_packages():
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
