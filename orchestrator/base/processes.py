"""Other people's programs as child processes that end when we do, even if we are killed."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

from engine.errors import FinesweepError

HOST = "127.0.0.1"
Post = Callable[[str, dict[str, Any]], Any]
"""Posts JSON to a path of a server, and returns the reply."""

_QUOTED_LINES = 4
_PATIENCE_SECONDS = 3600
_STOP_SECONDS = 10
# A watchdog's input closes when we end, however that happens. No `finally` can promise that.
_WAIT = "import os, shutil, signal, sys, time\nsys.stdin.read()\n"
# A worker writes on for a moment, until it finds that we are gone.
_REMOVE = "for pause in (0, 1, 5): time.sleep(pause); shutil.rmtree(sys.argv[1], ignore_errors=True)"
_STOP = "os.killpg(int(sys.argv[1]), signal.SIGTERM)"


@contextmanager
def _watchdog(code: str, argument: object) -> Iterator[None]:
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WAIT + code, str(argument)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def removed_if_killed(folder: Path) -> AbstractContextManager[None]:
    return _watchdog(_REMOVE, folder)


@contextmanager
def child_process(
    command: Sequence[str | Path], env: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a program in the folder of its `log`, and afterwards stop it with all that it has started."""
    with log.open("wb") as output:
        # Its own session makes it a group that we can stop, and keeps Ctrl-C from reaching it twice.
        process = subprocess.Popen(
            command,
            env=env,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with ending_with_us(process):
        yield process


@contextmanager
def ending_with_us(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """On leaving the block, or if we are killed, stop this session leader and all that it has started."""
    with _watchdog(_STOP, process.pid):
        try:
            yield
        finally:
            _stop_group(process)


def _stop_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group that has ended
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(_STOP_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _failure(name: str, log: Path) -> FinesweepError:
    lines = [line[:300] for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    return FinesweepError("\n".join([f"{name} failed:", *lines[-_QUOTED_LINES:]]))


def run_program(name: str, command: Sequence[str | Path], env: Mapping[str, str], scratch: Path) -> None:
    """Run a program to its end. If it fails, raise an error with the last lines that it printed."""
    log = scratch / "program.log"
    with child_process(command, env, log) as process:
        if process.wait():
            raise _failure(name, log)


@contextmanager
def private_server(
    name: str, command: Sequence[str | Path], env: Mapping[str, str], port: int, health: str, scratch: Path
) -> Iterator[Post]:
    """Start a server on the loopback address, wait until its `health` path answers, and yield a way to post to it."""
    address = f"http://{HOST}:{port}"
    log = scratch / "server.log"

    def post(path: str, body: dict[str, Any]) -> Any:
        try:
            response = session.post(address + path, json=body, timeout=_PATIENCE_SECONDS)
        except requests.RequestException:
            raise _failure(name, log) from None
        if not response.ok:
            raise FinesweepError(f"{name} failed: {response.text[:500]}")
        return response.json()

    with child_process(command, env, log) as process, requests.Session() as session:
        session.trust_env = False  # the user's data does not go through a proxy
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            with suppress(requests.RequestException):
                if session.get(address + health, timeout=5).ok:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failure(name, log)
            time.sleep(0.1)
        yield post
