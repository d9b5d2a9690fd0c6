"""Running a sweep's trials again on this machine: unpruned, outside the search, and recorded only in MLflow."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.errors import FinesweepError, InputError
from orchestrator.replay.reproduction import Reproduction
from orchestrator.report.progress import Progress
from orchestrator.report.ranking import in_rank_order
from orchestrator.store.records import Trial, ranked_settings
from orchestrator.sweep.attempts import Context
from orchestrator.sweep.outbox import Outbox
from orchestrator.sweep.preflight import Preflight
from orchestrator.sweep.stored import StoredSweep
from orchestrator.sweep.tracking import writing
from orchestrator.workers.interface import Worker
from orchestrator.workers.local import LocalPool


def select(stored: StoredSweep, top: int | None, numbers: Sequence[int], failed: bool, default_top: int) -> list[Trial]:
    """The trials that any of the options name, best first."""
    best = [setting[0] for setting in ranked_settings(stored.trials, stored.objectives)]
    chosen = [stored.trial(number) for number in numbers]
    chosen += [trial for trial in stored.trials if failed and trial.failure]
    if top or not (numbers or failed):
        chosen += best[: top or default_top]
        if not chosen:
            raise FinesweepError(f"no trial of {stored.name!r} has completed; choose some with --failed or --trial N")
    if not chosen:
        raise InputError(f"--failed: no trial of {stored.name!r} has failed")
    wanted = {trial.number for trial in chosen}
    return [trial for trial in in_rank_order(stored.trials, stored.objectives) if trial.number in wanted]


def run_replays(
    stored: StoredSweep,
    originals: Sequence[Trial],
    changes: Mapping[str, Any],
    progress: Progress,
    seeds: Sequence[int] = (),
    device: str = "auto",
    hardware: str | None = None,
) -> list[Trial]:
    store, name = stored.store, stored.name
    with (
        store.own(name, "replay"),
        Outbox(stored, "replay") as outbox,
        _worker(stored, device) as worker,
        writing(stored.tracking, name, {}, progress) as writer,
    ):
        for notice in stored.notices:
            progress.note_once(notice)
        outbox.take_over(writer)
        metrics = stored.trusted_metrics(progress.note_once)
        reproductions = [Reproduction(original, changes, stored, progress) for original in originals]
        planned = [
            (reproduction.trial(preflight, seed), preflight)
            for reproduction, preflight in _checked(reproductions, worker, progress)
            for seed in seeds or (None,)
        ]
        replays = [trial for trial, _ in planned]
        one_plan = any(objective.measures_the_plan for objective in stored.objectives)
        progress.expect(stored.objectives, len(replays))
        for trial, preflight in planned:
            context = Context(preflight, progress, replays, metrics, hardware, len(replays), one_plan)
            outbox.run(trial, worker, context, writer)
    return replays


@contextlib.contextmanager
def _worker(stored: StoredSweep, device: str) -> Iterator[Worker]:
    scratch = stored.store.replays(stored.name) / "scratch"  # the sweep's own may be in use
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with LocalPool([device], scratch, stored.store.cache) as pool:
            yield pool.first()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _checked(
    reproductions: Sequence[Reproduction], worker: Worker, progress: Progress
) -> list[tuple[Reproduction, Preflight]]:
    checked = []
    for reproduction in reproductions:
        try:
            checked.append((reproduction, reproduction.check(worker)))
        except InputError as error:
            # Settings that failed in the sweep may be refused outright when they stand alone.
            failure = reproduction.original.failure
            is_hopeless = failure and failure.mode in ("bad_config", "bad_data")
            if not is_hopeless or (not checked and reproduction is reproductions[-1]):
                raise
            progress.note(f"Trial {reproduction.original.number} is left out: {error}", "yellow")
    return checked
