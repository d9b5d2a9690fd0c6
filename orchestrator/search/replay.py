"""Running a sweep's trials again on this machine: unpruned, outside the search, and recorded only in MLflow."""

import contextlib
import hashlib
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from engine.errors import FinesweepError, InputError
from orchestrator.records import Trial, ranked
from orchestrator.report.progress import Progress
from orchestrator.report.ranking import in_rank_order
from orchestrator.search.attempts import Context, TrialRun
from orchestrator.search.objectives import Metric, load_metrics
from orchestrator.search.reproduction import Reproduction
from orchestrator.search.survey import Survey
from orchestrator.search.sweep import writing
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.store import write_whole
from orchestrator.tracking.sweeps import StoredSweep
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Worker
from orchestrator.workers.local import LocalPool

_RECORD = "trial.json"


def select(stored: StoredSweep, top: int | None, numbers: Sequence[int], failed: bool, default_top: int) -> list[Trial]:
    """The trials that any of the options name, best first."""
    best = ranked(stored.trials, stored.objectives)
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


def fresh_seeds(originals: Sequence[Trial], how_many: int) -> list[int]:
    """None that an original had: the winner was chosen partly for its luck with that one."""
    used = {trial.config.seed for trial in originals}
    return list(islice((seed for seed in count() if seed not in used), how_many))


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
        _Outbox(stored) as outbox,
        _worker(stored, device) as worker,
        writing(stored.tracking, name, {}, progress) as writer,
    ):
        outbox.take_over(writer)
        metrics = _trusted_metrics(stored, progress)
        reproductions = [Reproduction(original, changes, stored, progress) for original in originals]
        planned = [
            (reproduction.trial(survey, seed), survey)
            for reproduction, survey in _surveyed(reproductions, worker, progress)
            for seed in seeds or (None,)
        ]
        replays = [trial for trial, _ in planned]
        one_plan = any(objective.measures_the_plan for objective in stored.objectives)
        progress.expect(stored.objectives, len(replays))
        for trial, survey in planned:
            context = Context(survey, progress, replays, metrics, hardware, len(replays), one_plan)
            progress.trial_taken(trial)
            with outbox.recording(trial, writer) as journal:
                TrialRun(trial, journal, worker, context).run()
            progress.trial_ended(trial)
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


def _trusted_metrics(stored: StoredSweep, progress: Progress) -> dict[str, Metric]:
    """Whoever can write to a server could name any function there, so only this machine's word counts."""
    named_here = [objective.name for objective in stored.spec.search.objectives] if stored.spec else []
    metrics: dict[str, Metric] = {}
    for objective in stored.objectives:
        if ":" not in objective.name or objective.name in named_here:
            metrics |= load_metrics([objective], stored.folder)
            continue
        reason = "a function that only the server names is not imported"
        if stored.info:
            try:
                metrics |= load_metrics([objective], stored.folder)
                continue
            except InputError as error:
                reason = str(error)
        progress.note_once(f"{objective.name} is not scored ({reason}). To score it, give the spec file as SWEEP")
    return metrics


def _surveyed(
    reproductions: Sequence[Reproduction], worker: Worker, progress: Progress
) -> list[tuple[Reproduction, Survey]]:
    surveyed = []
    for reproduction in reproductions:
        try:
            surveyed.append((reproduction, reproduction.survey(worker)))
        except InputError as error:
            # Settings that failed in the sweep may be refused outright when they stand alone.
            failure = reproduction.original.failure
            is_hopeless = failure and failure.mode in ("bad_config", "bad_data")
            if not is_hopeless or (not surveyed and reproduction is reproductions[-1]):
                raise
            progress.note(f"Trial {reproduction.original.number} is left out: {error}", "yellow")
    return surveyed


class _Outbox:
    """The journals of a sweep's replays. Each is kept only until MLflow has it."""

    def __init__(self, stored: StoredSweep) -> None:
        self._stored, self._folder = stored, stored.store.replays(stored.name)
        # Two servers may each have a sweep of this name.
        self._prefix = hashlib.sha256((stored.tracking.address or "").encode()).hexdigest()[:8]
        self._ended: list[Journal] = []
        self._writer: Writer | None = None

    def __enter__(self) -> "_Outbox":
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_sent()
        with contextlib.suppress(OSError):  # it is not empty
            self._folder.rmdir()

    def _remove_sent(self) -> None:
        for journal in list(self._ended):
            if self._writer and not self._writer.holds(journal):
                shutil.rmtree(journal.folder)
                self._ended.remove(journal)

    def take_over(self, writer: Writer) -> None:
        """We hold the lock, so whatever is here was left by a replay that is gone."""
        self._writer = writer
        for folder in sorted(self._folder.glob(f"{self._prefix}-*")):
            journal = Journal(folder)
            if not (state := journal.open()):
                shutil.rmtree(folder)
                continue
            if state == "running":
                self._end(_read_record(folder), journal)
            self._hand_over(journal, writer)

    @contextlib.contextmanager
    def recording(self, trial: Trial, writer: Writer) -> Iterator[Journal]:
        self._remove_sent()
        stored, key = self._stored, uuid.uuid4().hex
        journal = Journal(self._folder / f"{self._prefix}-{key}")
        journal.open()
        write_whole(journal.folder / _RECORD, trial.model_dump_json())
        journal.begin(trial, stored.name, stored.id, key, stored.objectives)
        writer.follow(journal)
        try:
            yield journal
        finally:
            self._end(trial, journal)
            self._hand_over(journal, writer)

    def _end(self, trial: Trial, journal: Journal) -> None:
        if not trial.finished:
            trial.state = "interrupted"
            journal.checkpoint.unlink(missing_ok=True)  # a replay is never resumed
        journal.end(trial)

    def _hand_over(self, journal: Journal, writer: Writer) -> None:
        writer.finish(journal)
        self._ended.append(journal)


def _read_record(folder: Path) -> Trial:
    return Trial.model_validate_json((folder / _RECORD).read_bytes())
