"""Training: sweeps and steering them, the final run and replays, and freeing their disk space."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from engine.errors import FinesweepError, InputError
from finesweep.api import Settings, SpecLike
from finesweep.api.objects import takes_objects
from finesweep.api.preparing import as_spec
from orchestrator.base.hosting import hosted


@takes_objects
@hosted
def run(
    spec: SpecLike,
    store: str | Path = "mlruns",
    *,
    overrides: Settings = (),
    devices: Sequence[str] = (),
    cluster: str | None = None,
    hardware: str | None = None,
    restart: bool = False,
    retry_failed: bool = False,
    show: bool = False,
) -> list[dict[str, Any]]:
    """Run or resume a sweep, and return its trials. Raise if none of them completed."""
    from orchestrator.report.publishing import publish_verdict
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console, say
    from orchestrator.report.views import show_end_of_run
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store
    from orchestrator.sweep.run import run_sweep

    loaded = as_spec(spec, overrides)
    console = make_console()
    try:
        with TerminalReporter(console) as reporter:
            run_sweep(
                loaded,
                Store(store),
                reporter,
                devices=devices,
                cluster=cluster,
                hardware=hardware,
                restart=restart,
                retry_failed=retry_failed,
                samples=show,
            )
    except KeyboardInterrupt:
        say(
            console,
            "Stopped. To resume, run it again without --restart." if restart else "Stopped. To resume, run it again.",
        )
        raise
    stored = StoredSweep(loaded, Store(store))
    verdict = publish_verdict(stored, reporter)
    if show:
        show_end_of_run(console, stored, verdict, Path(store))
    trials = [trial.public() for trial in stored.trials]
    if not any(trial.state == "complete" for trial in stored.trials):
        raise FinesweepError("no trial completed").with_result(trials)
    return trials


@hosted
def stop(sweep: str | Path, store: str | Path = "mlruns", *, trial: int | None = None) -> None:
    """End a running sweep as Ctrl-C would, or prune one of its trials. Return once that has happened."""
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store
    from orchestrator.sweep.steering import stop_sweep, stop_trial

    reporter = TerminalReporter(make_console())
    if trial is None:
        stop_sweep(sweep, Store(store), reporter)
    else:
        stop_trial(StoredSweep(sweep, Store(store)), trial, reporter)


@hosted
def add(sweep: str | Path, store: str | Path = "mlruns", *, overrides: Settings) -> dict[str, Any]:
    """Queue a trial with these settings, also while the sweep runs. Return them as they were read."""
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store
    from orchestrator.sweep.steering import add_trial

    return add_trial(StoredSweep(sweep, Store(store)), overrides, TerminalReporter(make_console()))


@takes_objects
@hosted
def final(
    sweep: str | Path,
    store: str | Path = "mlruns",
    *,
    trial: int | None = None,
    restart: bool = False,
    overrides: Settings = (),
    device: str = "auto",
    tracking: str | None = None,
    show: bool = False,
) -> list[dict[str, Any]]:
    """Train the winning settings on all of `data.train`, as the sweep `NAME-final`, and return its one trial."""
    from orchestrator.inference.final import final_spec
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store

    stored = StoredSweep(sweep, Store(store), tracking)
    with TerminalReporter(make_console()) as reporter:
        spec = final_spec(stored, trial, overrides, device, reporter)
    return run(spec, store, devices=[device], restart=restart, show=show)


@takes_objects
@hosted
def replay(
    sweep: str | Path,
    store: str | Path = "mlruns",
    *,
    top: int | None = None,
    trials: Sequence[int] = (),
    failed: bool = False,
    seeds: int | None = None,
    data_curve: bool = False,
    hardware: str | None = None,
    overrides: Settings = (),
    device: str = "auto",
    tracking: str | None = None,
    show: bool = False,
) -> list[dict[str, Any]]:
    """Run trials of a sweep again on this machine, and return the replays. Raise if none of them completed."""
    from orchestrator.report.publishing import publish_verdict
    from orchestrator.report.ranking import show_failures
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console, say
    from orchestrator.report.views import show_data_curve, show_replays, show_seeded_replays
    from orchestrator.results.commands import command_line
    from orchestrator.results.stored import StoredSweep
    from orchestrator.runners.engine.reproduction import why_not_in_a_replay
    from orchestrator.spec.loading import read_changes
    from orchestrator.store.store import Store
    from orchestrator.sweep.replay import data_curve_variants, fresh_seeds, run_replays, select

    changes = read_changes(overrides, why_not_in_a_replay)
    if seeds and "seed" in changes:
        raise InputError("--seeds chooses the seeds, so it cannot go with --set seed")
    if data_curve and (top or trials or failed or seeds):
        raise InputError("--data-curve trains the winner, so it cannot go with --top, --trial, --failed or --seeds")
    stored = StoredSweep(sweep, Store(store), tracking)
    originals = select(stored, top, trials, failed, default_top=2 if seeds else 1)
    new_seeds = fresh_seeds(stored.trials, seeds or 0)
    console = make_console()
    with TerminalReporter(console) as reporter:
        variants = data_curve_variants(stored, changes, reporter) if data_curve else [changes]
        replays = run_replays(stored, originals, variants, reporter, seeds=new_seeds, device=device, hardware=hardware)
    verdict = publish_verdict(StoredSweep(sweep, stored.store, tracking), reporter)
    if show:
        say(console)
        if seeds:
            show_seeded_replays(console, stored, originals, replays, verdict)
        elif data_curve and verdict and verdict.data_curve:
            show_data_curve(console, verdict.data_curve)
        else:
            show_replays(console, stored, originals, replays)
        show_failures(console, replays)
    found = [one.public() | {"changes": one.replay} for one in replays]
    if not any(one.state == "complete" for one in replays):
        raise FinesweepError("no replay completed").with_result(found)
    if show and not data_curve:
        server = []
        if tracking and stored.tracking.address:
            server = ["--tracking", stored.tracking.address]
        say(console, f"\nSee every machine's results:  {command_line('compare', stored.name, Path(store), *server)}")
    return found


@hosted
def clean(
    sweep: str | Path,
    store: str | Path = "mlruns",
    *,
    keep: int | None = None,
    everything: bool = False,
    dry_run: bool = False,
    confirm: Callable[[], bool] | None = None,
) -> dict[str, Any]:
    """Free a sweep's disk space. `confirm` is asked after what will go has been printed."""
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.results.cleaning import clean_sweep
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store

    def may_remove() -> bool:
        return not dry_run and (confirm is None or bool(confirm()))

    stored = StoredSweep(sweep, Store(store))
    reporter = TerminalReporter(make_console())
    return clean_sweep(stored, reporter, keep=keep, everything=everything, may_remove=may_remove)
