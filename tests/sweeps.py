"""Fixtures that run sweeps in this process, on one real worker."""

import io
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
from rich.console import Console
from typer.testing import CliRunner

import finesweep
from finesweep.cli import app
from orchestrator.report.reporter import TerminalReporter
from orchestrator.store.ledger import open_storage, read_trials
from orchestrator.store.store import Store
from orchestrator.sweep.run import run_sweep
from orchestrator.tracking.connection import Tracking
from orchestrator.workers.local_pool import LocalPool
from tests.support import use_pool, write_data, write_spec


class WarmPool(LocalPool):
    """A real worker process that outlives its sweep, which saves each test the import of torch."""

    def __enter__(self):
        self.first().stopping = threading.Event()
        return self

    def __exit__(self, *_):
        self.first().stopping = threading.Event()


@pytest.fixture(scope="session")
def warm_pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    pool = WarmPool(["cpu"], folder, folder / "cache")
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Copying databases is quicker than creating them."""
    store = Store(tmp_path_factory.mktemp("empty"))
    assert Tracking(store).uri
    open_storage(store)
    return store.root


@pytest.fixture(scope="session")
def unlike(tmp_path_factory):
    """Settings for many examples that begin differently, so that a large batch of them takes memory."""
    path = write_data(tmp_path_factory.mktemp("unlike") / "pairs.jsonl", 1220, "({n}) Count to {end}{please}.")
    return {"data.train": str(path), "data.max_eval_examples": 8}


@dataclass
class Sweeps:
    folder: Path
    store: Store
    basics: dict
    output: str = ""

    def run(self, settings=(), name="sweep", **options):
        given = {key: value for key, value in (self.basics | dict(settings)).items() if value is not None}
        spec, printed = finesweep.load_spec(write_spec(self.folder / f"{name}.yaml", given)), io.StringIO()
        try:
            with TerminalReporter(Console(file=printed, width=400)) as reporter:
                run_sweep(spec, self.store, reporter, **options)
        finally:
            self.output = printed.getvalue()
        return read_trials(self.store, name)

    @property
    def mlflow(self):
        return Tracking(self.store).client

    def curve(self, trial, metric):
        return {point.step: point.value for point in self.mlflow.get_metric_history(trial.run_id, metric)}

    def adapter(self, trial, name="sweep"):
        return self.store.trial(name, trial.number) / "artifacts" / "adapter"


@pytest.fixture
def sweeps(tmp_path, basics, warm_pool, empty_store, monkeypatch):
    """Runs sweeps in this process."""
    use_pool(monkeypatch, warm_pool)
    shutil.copytree(empty_store, tmp_path / "mlruns")
    return Sweeps(tmp_path, Store(tmp_path / "mlruns"), basics)


@pytest.fixture
def command(sweeps, monkeypatch):
    """Runs a command in this process, beside the sweeps, and returns what it printed."""
    monkeypatch.chdir(sweeps.folder)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
