"""The one reader of `nvidia-smi`. It needs no torch, and takes no memory on a GPU."""

import shutil
import subprocess
from typing import Literal

_SECONDS = 30


def _run(*arguments: str) -> tuple[bool, str]:
    """Return whether the program worked, and what it printed."""
    program = shutil.which("nvidia-smi")
    if not program:
        return False, ""
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, (done.stdout or done.stderr).strip()


def query(subject: Literal["gpu", "compute-apps"], *fields: str) -> list[list[str]]:
    """Return a row of these fields for each GPU or process, or no rows if the program is absent or fails.

    Values are not quoted, so a field that may hold a comma has to be the last. A driver that does not know one of the
    fields fails the whole query.
    """
    worked, printed = _run(f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits")
    if not worked:
        return []
    rows = ([cell.strip() for cell in line.split(",", len(fields) - 1)] for line in printed.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def of_first_gpu(field: str) -> str:
    """Return one field of the first GPU, or an empty string."""
    rows = query("gpu", field)
    return rows[0][0] if rows else ""


def mib_to_bytes(cell: str) -> int | None:
    """Return None for "[N/A]", which a GPU that shares the host's memory reports."""
    return int(cell) * 2**20 if cell.isdecimal() else None


def complaint() -> str:
    """Return the first line of what the program says if it cannot list the GPUs, or an empty string."""
    worked, printed = _run("-L")
    if worked or not printed:
        return ""
    return printed.splitlines()[0].rstrip(".")
