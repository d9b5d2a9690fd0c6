"""What many tests need: the command, and where things are."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from engine.config import nest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-P", "-m", "finesweep"]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public sample data is not beside the checkout")


def finesweep(*arguments, status=0, timeout=300, **options):
    """Runs the command as a user would, and checks its exit status."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def write_spec(path, settings):
    """From dotted keys; a swept one is `space.optimizer.lr`."""
    path.write_text(yaml.safe_dump(nest(settings), sort_keys=False), encoding="utf-8")
    return path


def write_data(path, count=40, prompt="Count to {end}{please} ({n})."):
    rows = (
        {"prompt": prompt.format(n=n, end=n % 9 + 2, please=", please" * (n % 4)), "completion": _count(n)}
        for n in range(count)
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def _count(n):
    return " ".join(map(str, range(1, n % 9 + 3)))


def fake_nvidia_smi(folder, name, capability, driver):
    """A program in this folder that answers `--query-gpu` for one card."""
    answers = {"name": name, "compute_cap": capability, "driver_version": driver}
    cases = "".join(f"--query-gpu={field}) echo '{answer}';;\n" for field, answer in answers.items())
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in\n{cases}esac\n")
    (folder / "nvidia-smi").chmod(0o755)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def use_pool(patch, pool):
    """Give every command in this process the same worker."""
    patch.setattr("orchestrator.workers.local_pool.LocalPool", lambda *_, **__: pool)
