"""MLflow's own server, for one store and this machine only."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from engine.errors import FinesweepError, InputError
from orchestrator.base.processes import HOST, child_process
from orchestrator.base.reporter import Reporter
from orchestrator.store.store import Store
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.experiments import ui_pages

LOG = "ui.log"
DEFAULT_ADDRESS = f"http://{HOST}:5000"
_TIDY_SECONDS = 10
# Meant for a team's server: a static prefix, say, would break the links that we print.
_NOT_INHERITED = ("MLFLOW_SERVER_", "MLFLOW_STATIC_PREFIX", "MLFLOW_ARTIFACTS_", "UVICORN_")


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
    # It runs in the store, because its worker imports from the working folder.
    # Its output goes to a file, because it logs errors for ordinary things, such as opening an artifact.
    with child_process(command, _environment(), store.root / LOG) as server:
        yield server


def serve_ui(store: Store, port: int, reporter: Reporter, tidy: Callable[[Store], None]) -> None:
    """Serve until interrupted, and call `tidy` at the start and every few seconds."""
    _refuse_no_database(store)
    tracking = Tracking(store)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # a closed terminal stops the server too, except under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(tracking, port) as server:
        reporter.say("Starting MLflow", "faint")
        pages = ui_pages(tracking, store.names())
        tidy(store)
        wait_until_listening(server, port)
        reporter.say(f"MLflow is at http://{HOST}:{port}. Ctrl-C stops it.")
        for name, page in pages.items():
            reporter.say(f"  {name}: http://{HOST}:{port}{page}")
        reporter.say("Press `Model training` at the top left once, and a click on a sweep opens its runs.", "faint")
        while server.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                server.wait(_TIDY_SECONDS)
            tidy(store)
        raise FinesweepError(f"MLflow's server ended with status {server.returncode}; see {store.root / LOG}")


def _refuse_no_database(store: Store) -> None:
    if store.mlflow_db.exists():
        return
    servers = {info.tracking_uri for info in map(store.info, store.names()) if info.tracking_uri}
    if servers:
        hint = f"its sweeps are tracked at {', '.join(servers)}"
    elif store.names():
        hint = "`finesweep run` sends a sweep's results to a new one"
    else:
        hint = "run a sweep first, or pass --store"
    raise InputError(f"{store.root} has no MLflow database; {hint}")


def wait_until_listening(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.1)
    raise FinesweepError(
        f"MLflow's server ended with status {server.returncode} before it was ready; see {LOG} in the store"
    )
