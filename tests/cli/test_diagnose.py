import json
import os
import pty

import pytest

from tests.support import finesweep

LOG = "step 1 loss 2.0\nstep 2 loss nan\n"


@pytest.mark.parametrize("arguments", [["-"], []])
def test_piped_input_gives_json(arguments):
    verdict = json.loads(finesweep("diagnose", *arguments, "--json", input=LOG).stdout)
    assert list(verdict) == ["mode", "evidence", "remedy", "runs"]
    assert (verdict["mode"], verdict["evidence"]) == ("nonfinite", "The loss is NaN or infinite from step 2 on.")


def test_each_run_is_reported():
    log = LOG + "step 1 loss 2.0\nstep 2 loss 1.5\n"
    verdict = json.loads(finesweep("diagnose", "--json", input=log).stdout)
    failed, healthy = verdict.pop("runs")
    assert (failed, healthy["mode"]) == (verdict, "none")
    assert "run 2: none. No lasting failure." in finesweep("diagnose", input=log).stdout


def test_a_file_with_broken_bytes_is_read_without_torch(tmp_path):
    log = tmp_path / "train.log"
    log.write_bytes(b"\xef\xbb\xbfstep 1 loss 2.0\r\xe2\x96\nstep 2 loss 1.5\n")
    done = finesweep("diagnose", log, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout.splitlines()[:2] == ["mode:     none", "evidence: No lasting failure. The last loss is 1.5."]
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize("name", ["missing.log", "."])
def test_unreadable_input_is_refused(tmp_path, name):
    done = finesweep("diagnose", tmp_path / name, "--json", status=2)
    assert f"cannot read {tmp_path / name}" in done.stderr
    assert done.stdout == ""


def test_it_does_not_wait_on_a_terminal():
    keyboard, terminal = pty.openpty()
    try:
        assert "no log to read" in finesweep("diagnose", stdin=terminal, status=2).stderr
    finally:
        os.close(keyboard)
        os.close(terminal)
