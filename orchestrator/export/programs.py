"""Running other people's programs: to the end, or as a private server on the loopback address."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import requests

from engine.errors import FinesweepError
from orchestrator.store.leftovers import stopped_if_killed

HOST = "127.0.0.1"
_QUOTED_LINES = 4
_PATIENCE_SECONDS = 3600


def _failure(name: str, log: Path) -> FinesweepError:
    lines = [line[:300] for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    return FinesweepError("\n".join([f"{name} failed:", *lines[-_QUOTED_LINES:]]))


@contextmanager
def _started(command: Sequence[str | Path], env: Mapping[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=env, cwd=log.parent, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        with stopped_if_killed(process.pid):
            yield process
    finally:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
        process.wait()


def run(name: str, command: Sequence[str | Path], env: Mapping[str, str], scratch: Path) -> None:
    with _started(command, env, scratch / "program.log") as process:
        if process.wait():
            raise _failure(name, scratch / "program.log")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


Post = Callable[[str, dict[str, Any]], Any]


@contextmanager
def serving(
    name: str, command: Sequence[str | Path], env: Mapping[str, str], port: int, health: str, scratch: Path
) -> Iterator[Post]:
    """Yields a function that posts JSON to a path of the server."""
    address, log = f"http://{HOST}:{port}", scratch / "server.log"

    def post(path: str, body: dict[str, Any]) -> Any:
        try:
            response = session.post(address + path, json=body, timeout=_PATIENCE_SECONDS)
        except requests.RequestException:
            raise _failure(name, log) from None
        if not response.ok:
            raise FinesweepError(f"{name} failed: {response.text[:500]}")
        return response.json()

    with _started(command, env, log) as process, requests.Session() as session:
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
