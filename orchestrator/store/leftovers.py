"""Clearing up after this process if it is killed, which no `finally` can do."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

# Its input closes when we end, however that happens.
_WAIT = "import os, shutil, signal, sys, time\nsys.stdin.read()\n"
# A worker writes on for a moment, until it finds that we are gone.
_REMOVE = "for pause in (0, 1, 5): time.sleep(pause); shutil.rmtree(sys.argv[1], ignore_errors=True)"
_STOP = "os.kill(int(sys.argv[1]), signal.SIGTERM)"


@contextmanager
def _watchdog(code: str, argument: object) -> Iterator[None]:
    command, nowhere = [sys.executable, "-I", "-S", "-c", _WAIT + code, str(argument)], subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
    ) as one:
        try:
            yield
        finally:
            one.kill()


def removed_if_killed(folder: Path) -> AbstractContextManager[None]:
    return _watchdog(_REMOVE, folder)


def stopped_if_killed(pid: int, group: bool = False) -> AbstractContextManager[None]:
    return _watchdog(_STOP, -pid if group else pid)
