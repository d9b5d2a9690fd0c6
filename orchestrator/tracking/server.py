"""MLflow's own server, for one store and this machine only."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import FinesweepError, InputError
from orchestrator.store.leftovers import stopped_if_killed
from orchestrator.tracking.connection import Tracking

HOST = "127.0.0.1"
LOG = "ui.log"
# Meant for a team's server: a static prefix, say, would break the links that we print.
_NOT_INHERITED = ("MLFLOW_SERVER_", "MLFLOW_STATIC_PREFIX", "MLFLOW_ARTIFACTS_", "UVICORN_")
_STOP_SECONDS = 10


def _environment() -> dict[str, str]:
    # The server contacts Docker at start-up if it can find it.
    path = [folder for folder in os.get_exec_path() if not shutil.which("docker", path=folder)]
    return {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)} | {
        "PATH": os.pathsep.join(path),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
        "PYTHONWARNINGS": "ignore",
    }


@contextmanager
def serving(tracking: Tracking, port: int) -> Iterator[subprocess.Popen[bytes]]:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {reason}. Choose another with --port") from error
    store, uri = tracking.store, tracking.uri  # migrated by now, which the server would do in place
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", uri, "--registry-store-uri", uri, "--uvicorn-opts", "--log-level warning"]
    command += ["--no-serve-artifacts", "--default-artifact-root", store.artifacts.as_uri()]
    # In a session of its own: Ctrl-C would reach its worker twice, and end it with a traceback.
    # In the store, because its worker imports from the working folder.
    # Its output goes to a file: it logs errors for ordinary things, such as opening an artifact.
    with (store.root / LOG).open("wb") as log:
        server = subprocess.Popen(
            command, cwd=store.root, env=_environment(), stdout=log, stderr=log, start_new_session=True
        )
    with stopped_if_killed(server.pid, group=True):
        try:
            yield server
        finally:
            _stop(server)


def _stop(server: subprocess.Popen[bytes]) -> None:
    try:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_STOP_SECONDS)
    except ProcessLookupError:
        pass
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        os.killpg(server.pid, signal.SIGKILL)


def wait_until_listening(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.1)
    raise FinesweepError(
        f"MLflow's server ended with status {server.returncode} before it was ready; see {LOG} in the store"
    )
