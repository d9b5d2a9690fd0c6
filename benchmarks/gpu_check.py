"""Runs parts of `make gpu-check`, and adds what each prints to one file. A part that fails stops no other."""

import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from engine.runtime import hardware
from engine.units import GIB

FIGURES = Path("gpu-check.md")
_PARTS = {
    "gpu-tests": ["pytest", "-q", "--tb=short", "-m", "cuda", "tests/engine/training/test_cuda.py"],
    "gpu-two": ["pytest", "-q", "--tb=short", "-m", "cuda", "tests/engine/model/test_split.py"],
    "gpu-memory": ["benchmarks.memory", "gpu"],
    "gpu-long": ["benchmarks.memory", "gpu-long"],
}


def record(part: str, figures: Path) -> bool:
    command = _PARTS.get(part, ["benchmarks.versus_trl", part])
    began = time.time()
    with figures.open("a", encoding="utf-8", buffering=1) as file:
        file.write(f"\n## {part}, {time.strftime('%Y-%m-%d %H:%M')}\n\n{_machine()}\n\n")
        with subprocess.Popen(
            [sys.executable, "-u", "-m", *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        ) as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                file.write(line)
        file.write(f"\n{'Failed' if process.returncode else 'Done'} after {time.time() - began:.0f} s\n")
    return not process.returncode


def _describe() -> str:
    device = hardware.describe(*hardware.choose("auto"))
    versions = ", ".join(f"{name} {version}" for name, version in device.versions.items())
    return f"{device.name}, {device.memory / GIB:.0f} GiB, driver {device.driver}; {versions}"


def _machine() -> str:
    """Describe the machine from another process, so that this one holds none of the GPU's memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_describe).result()


def main() -> None:
    failed = [part for part in sys.argv[1:] if not record(part, FIGURES)]
    print(f"\nThe figures are in {FIGURES}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
