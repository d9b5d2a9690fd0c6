"""Decides and records. Never imports torch.

These are the functions of `finesweep`. They import what they need when called, so the command starts quickly.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import FinesweepError, InputError
from orchestrator.hosting import hosted

if TYPE_CHECKING:
    from orchestrator.report.progress import Progress
    from orchestrator.spec.schema import Spec
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.use.evaluation import Metrics

__all__ = [
    "FinesweepError",
    "InputError",
    "best",
    "evaluate",
    "export_trial",
    "final",
    "load_spec",
    "predict",
    "run",
    "trials",
]


def load_spec(path: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | Sequence[str] = ()) -> "Spec":
    """Reads and checks a spec file, or the same as a dict. `overrides` are dotted keys and values, as for `--set`."""
    from orchestrator.spec import loading

    return loading.load_spec(path, overrides)


@hosted
def run(
    spec: "Spec | str | Path | Mapping[str, Any]",
    store: str | Path = "mlruns",
    *,
    devices: Sequence[str] = (),
    cluster: str | None = None,
    hardware: str | None = None,
    restart: bool = False,
    retry_failed: bool = False,
) -> list[dict[str, Any]]:
    """Runs or resumes a sweep, and returns its trials."""
    from orchestrator.export.report import conclude
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console
    from orchestrator.store.store import Store
    from orchestrator.sweep.runner import run_sweep
    from orchestrator.sweep.stored import StoredSweep

    spec = load_spec(spec) if isinstance(spec, str | Path | Mapping) else spec
    with Progress(make_console()) as progress:
        run_sweep(spec, Store(store), progress, devices, cluster, hardware, restart, retry_failed)
        conclude(StoredSweep(spec, Store(store)), progress.note)
    return trials(spec.name, store)


@hosted
def trials(sweep: str | Path, store: str | Path = "mlruns", *, tracking: str | None = None) -> list[dict[str, Any]]:
    """A sweep's trials, as `finesweep trials --json` prints them. `sweep` is a name or a spec file."""
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    return [trial.public() for trial in StoredSweep(str(sweep), Store(store), tracking).trials]


@hosted
def best(sweep: str | Path, store: str | Path = "mlruns", *, tracking: str | None = None) -> dict[str, Any]:
    """The winner, how sure that is, and what to do next, as `finesweep best --json` prints them."""
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.verdict.reaching import verdict_of

    return verdict_of(StoredSweep(str(sweep), Store(store), tracking)).public()


@hosted
def evaluate(
    sweep: str | Path,
    data: str | Path,
    store: str | Path = "mlruns",
    *,
    metrics: "Metrics" = (),
    trial: int | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    device: str = "auto",
    tracking: str | None = None,
) -> dict[str, Any]:
    """Scores the best adapter and its base on a file, and returns what `finesweep evaluate --json` prints.

    A metric is a name, or a function of (answers, references). A mapping gives names to functions.
    """
    from orchestrator.use import evaluation

    with _opened(sweep, store, tracking) as (stored, progress):
        return evaluation.evaluate(stored, data, metrics, trial, overrides, device, progress).public()


@hosted
def predict(
    sweep: str | Path,
    file: str | Path,
    out: str | Path,
    store: str | Path = "mlruns",
    *,
    trial: int | None = None,
    force: bool = False,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    device: str = "auto",
    tracking: str | None = None,
) -> dict[str, Any]:
    """Writes each row of `file` to `out` with its answer, and returns the counts of rows."""
    from orchestrator.use import prediction

    with _opened(sweep, store, tracking) as (stored, progress):
        return vars(prediction.predict(stored, file, Path(out), trial, overrides, force, device, progress))


@hosted
def final(
    sweep: str | Path,
    store: str | Path = "mlruns",
    *,
    trial: int | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    restart: bool = False,
    device: str = "auto",
    tracking: str | None = None,
) -> list[dict[str, Any]]:
    """Trains the winning settings on all of `data.train`, as the sweep `NAME-final`, and returns its one trial."""
    from orchestrator.use.final import final_spec

    with _opened(sweep, store, tracking) as (stored, progress):
        spec = final_spec(stored, trial, overrides, device, progress)
    return run(spec, store, devices=[device], restart=restart)


# This is `finesweep.export`. Here, that name is the package's.
@hosted
def export_trial(
    sweep: str | Path,
    out: str | Path,
    store: str | Path = "mlruns",
    *,
    trial: int | None = None,
    merged: bool = False,
    gguf: str | None = None,
    check_ollama: bool = False,
    register: str | None = None,
    force: bool = False,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    device: str = "auto",
    tracking: str | None = None,
) -> dict[str, Any]:
    """Writes the best trial to the folder `out`, as `finesweep export` does, and returns what its checks found."""
    from orchestrator.export.exporting import Request, export

    request = Request(Path(out), trial, merged, gguf, check_ollama, register, force, overrides, device)
    with _opened(sweep, store, tracking) as (stored, progress):
        return export(stored, request, progress)


@contextmanager
def _opened(sweep: str | Path, store: str | Path, tracking: str | None) -> Iterator[tuple["StoredSweep", "Progress"]]:
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    with Progress(make_console()) as progress:
        yield StoredSweep(str(sweep), Store(store), tracking), progress
