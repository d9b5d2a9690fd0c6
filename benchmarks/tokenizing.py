"""The time and memory that `plan` takes over many examples, the first time and from the cache."""

import contextlib
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.materials import FINESWEEP, SMOL, header, pairs, row, workplace, write_spec


def _plan(spec: Path) -> tuple[str, str]:
    began = time.perf_counter()
    peak = 0
    process = psutil.Popen(
        [*FINESWEEP, "plan", spec], cwd=spec.parent, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(0.2)
    assert process.returncode == 0
    return f"{time.perf_counter() - began:.0f} s", f"{peak / 2**20:.0f} MiB"


def main() -> None:
    header("Examples", "First time", "Peak of both processes", "From the cache", "Peak")
    for count in (100_000, 1_000_000):
        with workplace() as folder:
            settings = {"model.name": SMOL, "data.train": pairs(folder / "data.jsonl", count)}
            spec = write_spec(folder, "many", settings)
            row(f"{count:,}", *_plan(spec), *_plan(spec))


if __name__ == "__main__":
    main()
