"""Reading what happened: in a sweep, or in any training log."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import InputError
from finesweep.api import FileOrTable, Settings
from finesweep.api.inference import file_source
from finesweep.api.objects import takes_objects
from orchestrator.base.hosting import hosted

if TYPE_CHECKING:
    from orchestrator.inference.metric_choice import Metrics
    from orchestrator.results.stored import StoredSweep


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
    for notice in stored.winner_notices if show else stored.notices:  # the table says how far the sweep is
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
        enforce(requirements, f"trial {verdict.winner.number}", stored.scores(verdict.winner), verdict.public())
    return verdict.public()


@takes_objects
@hosted
def compare(
    sweep: str | Path | Sequence[str | Path],
    store: str | Path = "mlruns",
    *,
    data: FileOrTable | None = None,
    metrics: "Metrics" = (),
    minimize: str | Sequence[str] = (),
    require: str | Sequence[str] = (),
    out: str | Path | None = None,
    sheet: str | None = None,
    overrides: Settings = (),
    device: str = "auto",
    tracking: str | None = None,
    show: bool = False,
) -> list[dict[str, Any]] | dict[str, Any]:
    """Compare candidates row by row: sweeps, `SWEEP:TRIAL`, adapters, whole models and files of answers.

    The first metric ranks them. Raise if the first candidate misses a `require`, such as `f1>=0.8` or `lead_low>0`.
    For one sweep alone, return each of its configurations with its runs by hardware.
    """
    from orchestrator.inference.candidates import find_candidates
    from orchestrator.inference.compare import Request, compare_candidates
    from orchestrator.report.candidates import show_candidates, write_candidates_page
    from orchestrator.report.publishing import prepare_out
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.results.between_sweeps import SweepTrial
    from orchestrator.results.requirements import enforce, read_requirements
    from orchestrator.store.store import Store

    requirements = read_requirements(require)
    candidates = find_candidates([sweep] if isinstance(sweep, str | Path) else sweep, Store(store), tracking)
    first = candidates[0]
    if len(candidates) == 1 and data is None and not (metrics or requirements or out or overrides):
        if isinstance(first, SweepTrial) and first.number is None:
            return _by_hardware(first.stored, show)
        raise InputError(f"name another candidate to compare {first.name} with")
    page = Path(out).expanduser() if out else None
    if page:
        prepare_out(page)
    request = Request(
        data=None if data is None else file_source(data, sheet),
        metrics=metrics,
        minimized=[minimize] if isinstance(minimize, str) else minimize,
        required=[requirement.metric for requirement in requirements],
        overrides=overrides,
        device=device,
    )
    with TerminalReporter(make_console(stderr=True)) as reporter:
        found = compare_candidates(candidates, request, Store(store), reporter)
    if show:
        show_candidates(make_console(), found)
    if page:
        write_candidates_page(found, page)
        TerminalReporter(make_console(stderr=not show)).say(f"Wrote {page}")
    enforce(requirements, first.name, found.scores_of(first.name), found.public())
    return found.public()


def _by_hardware(stored: "StoredSweep", show: bool) -> list[dict[str, Any]]:
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.report.views import show_comparison
    from orchestrator.results.comparison import configurations
    from orchestrator.spec.objectives import loss_metric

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
    from orchestrator.report.live import announce_killed_sweeps
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.store.store import Store
    from orchestrator.tracking.server import serve_ui

    serve_ui(Store(store), port, TerminalReporter(make_console()), tidy=announce_killed_sweeps)


def diagnose(log: str | Path, *, show: bool = False) -> dict[str, Any]:
    """Name the failure in any training log, with evidence and a remedy. `-` reads standard input."""
    from engine.failures.logs.diagnosis import diagnose_file

    found = diagnose_file(log)
    if show:
        print(found)
    return found.public()
