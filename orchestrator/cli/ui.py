"""`finesweep ui`."""

import contextlib
import signal
from typing import Annotated

import typer

from engine.errors import FinesweepError, InputError
from orchestrator.cli import options


def command(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Serve MLflow's UI for the store, to this machine only."""
    from orchestrator.report.text import make_console, say
    from orchestrator.store.store import Store
    from orchestrator.tracking.connection import Tracking
    from orchestrator.tracking.server import HOST, LOG, serving, wait_until_listening
    from orchestrator.tracking.views import page_of

    opened, console = Store(store), make_console()
    if not opened.mlflow_db.exists():
        servers = {info.tracking_uri for info in map(opened.info, opened.names()) if info.tracking_uri}
        hint = f"its sweeps are tracked at {', '.join(servers)}" if servers else "run a sweep first, or pass --store"
        if opened.names() and not servers:
            hint = "`finesweep run` sends a sweep's results to a new one"
        raise InputError(f"{opened.root} has no MLflow database; {hint}")

    tracking = Tracking(opened)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # a closed terminal stops the server too, except under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), serving(tracking, port) as server:
        say(console, "Starting MLflow", "dim")
        with tracking.errors():
            experiments = list(filter(None, map(tracking.client.get_experiment_by_name, opened.names())))
        wait_until_listening(server, port)
        say(console, f"MLflow is at http://{HOST}:{port}. Ctrl-C stops it.")
        for experiment in experiments:
            say(console, f"  {experiment.name}: http://{HOST}:{port}{page_of(experiment)}")
        say(console, "Press `Model training` at the top left once, and a click on a sweep opens its runs.", "dim")
        raise FinesweepError(f"MLflow's server ended with status {server.wait()}; see {opened.root / LOG}")
