"""Decides and records. Never imports torch.

These are the functions of `finesweep`. They import what they need when called, so the command starts quickly.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import FinesweepError, InputError
from orchestrator.hosting import hosted

if TYPE_CHECKING:
    from orchestrator.spec.schema import Spec

__all__ = ["FinesweepError", "InputError", "export_trial", "load_spec", "run", "trials"]


@hosted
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
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console
    from orchestrator.store.store import Store
    from orchestrator.sweep.runner import run_sweep

    spec = load_spec(spec) if isinstance(spec, str | Path | Mapping) else spec
    with Progress(make_console()) as progress:
        run_sweep(spec, Store(store), progress, devices, cluster, hardware, restart, retry_failed)
    return trials(spec.name, store)


@hosted
def trials(sweep: str | Path, store: str | Path = "mlruns", *, tracking: str | None = None) -> list[dict[str, Any]]:
    """A sweep's trials, as `finesweep trials --json` prints them. `sweep` is a name or a spec file."""
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    return [trial.public() for trial in StoredSweep(str(sweep), Store(store), tracking).trials]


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
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    request = Request(Path(out), trial, merged, gguf, check_ollama, register, force, overrides, device)
    with Progress(make_console()) as progress:
        return export(StoredSweep(str(sweep), Store(store), tracking), request, progress)
