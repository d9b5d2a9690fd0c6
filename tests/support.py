"""What many tests need: the command, and where things are."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-P", "-m", "orchestrator"]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public sample data is not beside the checkout")


def finesweep(*arguments, status=0, timeout=300, **options):
    """Runs the command as a user would, and checks its exit status."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done
