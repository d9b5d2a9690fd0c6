"""`finesweep ui`."""

import os
import shutil
import socket
import sys
from typing import Annotated

import typer

from engine.errors import InputError
from orchestrator.cli import options

_HOST = "127.0.0.1"


def command(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Serve MLflow's UI for the store, to this machine only."""
    from orchestrator.report.text import make_console, say
    from orchestrator.tracking.connection import Tracking
    from orchestrator.tracking.store import Store

    opened, console = Store(store), make_console()
    if not opened.mlflow_db.exists():
        servers = {info.tracking_uri for info in map(opened.info, opened.names()) if info.tracking_uri}
        hint = f"its sweeps are tracked at {', '.join(servers)}" if servers else "run a sweep first, or pass --store"
        raise InputError(f"{opened.root} has no MLflow database; {hint}")
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port") from error

    tracking = Tracking(opened)
    say(console, f"MLflow will be at http://{_HOST}:{port} in a few seconds. Ctrl-C stops it.")
    with tracking.errors():
        for experiment in tracking.client.search_experiments():
            if experiment.name in opened.names():
                say(
                    console, f"  {experiment.name}: http://{_HOST}:{port}/#/experiments/{experiment.experiment_id}/runs"
                )
    sys.stdout.flush()
    # MLflow's server contacts Docker at start-up if it can find it.
    path = [folder for folder in os.get_exec_path() if not shutil.which("docker", path=folder)]
    environment = os.environ | {
        "PATH": os.pathsep.join(path),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
    }
    arguments = ["server", "--backend-store-uri", tracking.uri, "--host", _HOST, "--port", str(port), "--workers", "1"]
    arguments += ["--no-serve-artifacts", "--default-artifact-root", opened.artifacts.as_uri()]
    arguments += ["--uvicorn-opts", "--log-level warning"]
    os.chdir(opened.root)  # its children import from the working folder
    os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", *arguments], environment)
