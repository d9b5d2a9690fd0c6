"""Commands for the user to paste."""

import shlex
from pathlib import Path

DEFAULT_STORE = Path("mlruns")


def command_line(command: str, sweep: str, store: Path, *more: str) -> str:
    elsewhere = ("--store", str(store)) if store != DEFAULT_STORE else ()
    return shlex.join(["finesweep", command, *filter(None, [sweep]), *more, *elsewhere])
