import sys
import textwrap

import pytest

PREAMBLE = """\
import json, os, shutil, sys, time
from pathlib import Path
args = {name.removeprefix("--"): value for name, value in zip(sys.argv[1::2], sys.argv[2::2])}
output = Path(os.environ["FINESWEEP_OUTPUT"])
def report(**values):
    with open(os.environ["FINESWEEP_METRICS"], "a") as file:
        print(json.dumps(values), file=file)
"""


@pytest.fixture
def script(sweeps):
    """Writes a program with no library beside the spec, and gives the settings that run it."""
    sweeps.basics = {}

    def write(body):
        (sweeps.folder / "train.py").write_text(PREAMBLE + textwrap.dedent(body))
        return {"command.run": [sys.executable, "train.py", "{args}"], "search.sampler": "grid"}

    return write
