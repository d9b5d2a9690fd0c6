"""Reading what happened: in a sweep, or in any training log."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.errors import InputError
from orchestrator.base.hosting import hosted


@hosted
def trials(
    sweep: str | Path | None = None, store: str | Path = "mlruns", *, tracking: str | None = None, show: bool = False
) -> list[dict[str, Any]]:
    """Return a sweep's trials, or with no sweep, a line on each sweep. `sweep` is a name or a spec file."""
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.report.views import show_sweeps, show_trials
    from orchestrator.results.stored import StoredSweep, list_sweeps
    from orchestrator.store.store import Store

    if not sweep:
        sweeps = list_sweeps(Store(store), tracking)
        if show:
            show_sweeps(make_console(), sweeps)
        return sweeps
    stored = StoredSweep(sweep, Store(store), tracking)
    for notice in stored.notices:
        TerminalReporter(make_console(stderr=True)).notify(notice)
    if show:
        show_trials(make_console(), stored)
    return [trial.public() for trial in stored.trials]


@hosted
def best(
    sweep: str | Path,
    store: str | Path = "mlruns",
    *,
    require: str | Sequence[str] = (),
    tracking: str | None = None,
    show: bool = False,
) -> dict[str, Any]:
    """Return the winner, how sure that is, and what to do next. Raise if it misses a `require`, such as `f1>=0.8`."""
    from orchestrator.report.terminal import make_console
    from orchestrator.report.views import show_best
    from orchestrator.results.requirements import enforce, read_requirements
    from orchestrator.results.stored import StoredSweep
    from orchestrator.results.verdict import verdict_of
    from orchestrator.store.store import Store

    requirements = read_requirements(require)
    stored = StoredSweep(sweep, Store(store), tracking)
    verdict = verdict_of(stored, requirements)
    if show:
        show_best(make_console(), stored, verdict)
    if requirements:
        enforce(requirements, verdict.winner.number, stored.scores(verdict.winner), verdict.public())
    return verdict.public()


@hosted
def compare(
    sweep: str | Path | Sequence[str | Path],
    store: str | Path = "mlruns",
    *,
    tracking: str | None = None,
    show: bool = False,
) -> list[dict[str, Any]] | dict[str, Any]:
    """Return each configuration of a sweep with its runs by hardware, or for a list of sweeps, their winners."""
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.report.views import show_comparison, show_winners
    from orchestrator.results.between_sweeps import compare_winners
    from orchestrator.results.comparison import configurations
    from orchestrator.results.stored import StoredSweep
    from orchestrator.spec.objectives import loss_metric
    from orchestrator.store.store import Store

    names = [sweep] if isinstance(sweep, str | Path) else sweep
    if not names:
        raise InputError("name a sweep to compare")
    stored, *others = (StoredSweep(name, Store(store), tracking) for name in names)
    if others:
        winners = compare_winners([stored, *others])
        if show:
            show_winners(make_console(), winners)
        return winners.public()
    compared = configurations(stored.runs)
    missing = stored.not_in_mlflow()
    if missing:
        TerminalReporter(make_console(stderr=True)).notify(missing)
    if show:
        show_comparison(make_console(), stored, compared)
    return [configuration.public(loss_metric(stored.objectives)) for configuration in compared]


@hosted
def report(sweep: str | Path, out: str | Path, store: str | Path = "mlruns", *, tracking: str | None = None) -> None:
    """Write a sweep's ranking, curves and failures as one HTML page."""
    from orchestrator.report.publishing import write_report
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store

    write_report(StoredSweep(sweep, Store(store), tracking), Path(out), TerminalReporter(make_console()))


@hosted
def ui(store: str | Path = "mlruns", *, port: int = 5000) -> None:
    """Serve MLflow's UI for the store to this machine, until interrupted."""
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.store.store import Store
    from orchestrator.tracking.server import serve_ui

    serve_ui(Store(store), port, TerminalReporter(make_console()))


def diagnose(log: str | Path, *, show: bool = False) -> dict[str, Any]:
    """Name the failure in any training log, with evidence and a remedy. `-` reads standard input."""
    from engine.failures.logs.diagnosis import diagnose_file

    found = diagnose_file(log)
    if show:
        print(found)
    return found.public()
