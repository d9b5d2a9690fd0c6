"""`run`, `stop`, `add`, `final`, `replay` and `clean`."""

import sys
from typing import Annotated

import typer

import finesweep
from finesweep.cli import options


def run(
    spec: options.SpecFile,
    overrides: options.Overrides = None,
    devices: Annotated[str, typer.Option(metavar="LIST", help="Such as cuda:0,cuda:1. The default is every GPU.")] = "",
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    hardware: options.Hardware = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set an existing sweep aside, and start anew.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also try each failed trial's settings once more.")
    ] = False,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Run a sweep, or resume it."""
    finesweep.run(
        spec,
        store,
        overrides=overrides or (),
        devices=options.device_names(devices),
        cluster=cluster,
        hardware=hardware,
        restart=restart,
        retry_failed=retry_failed,
        show=True,
    )


def stop(
    sweep: options.Sweep,
    trial: Annotated[int | None, typer.Option(metavar="N", help="Prune only this trial.")] = None,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """End a running sweep as Ctrl-C would, or prune one trial."""
    finesweep.stop(sweep, store, trial=trial)


def add(
    sweep: options.Sweep, overrides: options.Overrides = None, store: options.StoreDir = options.DEFAULT_STORE
) -> None:
    """Queue a trial with the settings of --set, also while the sweep runs."""
    finesweep.add(sweep, store, overrides=overrides or ())


def final(
    sweep: options.Sweep,
    trial: options.TrialNumber = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set an earlier final run aside.")] = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Train the winning settings on all of the training data, as the sweep NAME-final."""
    finesweep.final(
        sweep,
        store,
        trial=trial,
        restart=restart,
        overrides=overrides or (),
        device=device,
        tracking=tracking,
        show=True,
    )


def replay(
    sweep: options.Sweep,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="The K best trials. The default is 1, or 2 with --seeds.")
    ] = None,
    trials: Annotated[list[int] | None, typer.Option("--trial", metavar="N", help="This trial. Repeatable.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Every trial that failed.")] = False,
    seeds: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Run each under N new seeds, and test the lead.")
    ] = None,
    data_curve: Annotated[
        bool, typer.Option("--data-curve", help="Train the winner on a quarter and on a half of its examples.")
    ] = False,
    hardware: options.Hardware = None,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Run trials of a sweep again on this machine, unpruned and outside the search."""
    finesweep.replay(
        sweep,
        store,
        top=top,
        trials=trials or (),
        failed=failed,
        seeds=seeds,
        data_curve=data_curve,
        hardware=hardware,
        overrides=overrides or (),
        device=device,
        tracking=tracking,
        show=True,
    )


def clean(
    sweep: options.Sweep,
    keep: Annotated[int | None, typer.Option(min=0, metavar="K", help="Keep the best K adapters, tied or not.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove the whole sweep, results included.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even on a terminal.")] = False,
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Free disk space, after saying what will go. The results stay, and the winner's and tied adapters."""

    def confirm() -> bool:
        return yes or not sys.stdin.isatty() or typer.confirm("Remove it?")

    finesweep.clean(sweep, store, keep=keep, everything=everything, dry_run=dry_run, confirm=confirm)
