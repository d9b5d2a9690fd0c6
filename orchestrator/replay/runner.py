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
from orchestrator.replay.reproduction import Reproduction
from orchestrator.report.progress import Progress
from orchestrator.report.ranking import in_rank_order
from orchestrator.store.records import Trial, ranked
from orchestrator.store.store import write_whole
from orchestrator.store.trial_files import TrialFiles
from orchestrator.sweep.attempts import Context, TrialRun
from orchestrator.sweep.events import Recorder
from orchestrator.sweep.preflight import Preflight
from orchestrator.sweep.stored import StoredSweep
from orchestrator.sweep.tracking import writing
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
            progress.trial_taken(trial)
            with outbox.recording(trial, writer) as recorder:
                TrialRun(trial, recorder, worker, context).run()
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


class _Outbox:
    """The journals of a sweep's replays. Each is kept only until MLflow has it."""

    def __init__(self, stored: StoredSweep) -> None:
        self._stored, self._folder = stored, stored.store.replays(stored.name)
        # Two servers may each have a sweep of this name.
        self._prefix = hashlib.sha256((stored.tracking.address or "").encode()).hexdigest()[:8]
        self._ended: list[TrialFiles] = []
        self._writer: Writer | None = None

    def __enter__(self) -> "_Outbox":
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_sent()
        with contextlib.suppress(OSError):  # it is not empty
            self._folder.rmdir()

    def _remove_sent(self) -> None:
        for files in list(self._ended):
            if self._writer and not self._writer.holds(files):
                shutil.rmtree(files.folder)
                self._ended.remove(files)

    def take_over(self, writer: Writer) -> None:
        """We hold the lock, so whatever is here was left by a replay that is gone."""
        self._writer = writer
        for folder in sorted(self._folder.glob(f"{self._prefix}-*")):
            recorder = Recorder(folder)
            if not recorder.state:
                shutil.rmtree(folder)
                continue
            if recorder.state == "running":
                self._end(_read_record(folder), recorder)
            self._hand_over(recorder, writer)

    @contextlib.contextmanager
    def recording(self, trial: Trial, writer: Writer) -> Iterator[Recorder]:
        self._remove_sent()
        stored, key = self._stored, uuid.uuid4().hex
        recorder = Recorder(self._folder / f"{self._prefix}-{key}")
        write_whole(recorder.files.folder / _RECORD, trial.model_dump_json())
        recorder.begin(trial, stored.name, stored.id, key, stored.objectives, stored.folder)
        writer.follow(recorder.files)
        try:
            yield recorder
        finally:
            self._end(trial, recorder)
            self._hand_over(recorder, writer)

    def _end(self, trial: Trial, recorder: Recorder) -> None:
        if not trial.finished:
            trial.state = "interrupted"
            recorder.files.checkpoint.unlink(missing_ok=True)  # a replay is never resumed
        recorder.end(trial)

    def _hand_over(self, recorder: Recorder, writer: Writer) -> None:
        writer.finish(recorder.files)
        self._ended.append(recorder.files)


def _read_record(folder: Path) -> Trial:
    return Trial.model_validate_json((folder / _RECORD).read_bytes())
