"""Running a replay, whose journal is kept only until MLflow has it."""

import contextlib
import hashlib
import shutil
import uuid
from pathlib import Path
from typing import Literal, Self

from orchestrator.store.records import Trial
from orchestrator.store.store import write_whole
from orchestrator.store.trial_files import ANSWERS, TrialFiles
from orchestrator.sweep.attempts import Context, TrialRun
from orchestrator.sweep.events import Recorder
from orchestrator.sweep.stored import StoredSweep
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Worker

_RECORD = "trial.json"


class Outbox:
    """The journals of a sweep's replays. Leave it after its writer has closed."""

    def __init__(self, stored: StoredSweep, activity: Literal["run", "replay"]) -> None:
        """The caller holds the sweep's lock for `activity`. Each has its own journals, so the two can go on at once."""
        self._stored, self._folder = stored, stored.store.replays(stored.name)
        # Two servers may each have a sweep of this name.
        self._prefix = hashlib.sha256((stored.tracking.address or "").encode()).hexdigest()[:8]
        if activity == "run":
            self._prefix = f"confirm{self._prefix}"
        self._ended: list[TrialFiles] = []
        self._writer: Writer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_sent()
        with contextlib.suppress(OSError):  # it is not empty
            self._folder.rmdir()

    def _remove_sent(self) -> None:
        for files in list(self._ended):
            if self._writer and not self._writer.holds(files):
                self._keep_answers(files)
                shutil.rmtree(files.folder)
                self._ended.remove(files)

    def _keep_answers(self, files: TrialFiles) -> None:
        """The verdict resamples them for a user's own metric, and a server may not have been given them."""
        answers, run_id = files.artifacts / ANSWERS, files.cursor().run_id
        if self._stored.info and self._stored.tracking.address and run_id and answers.exists():
            kept = self._stored.replay_answers(run_id)
            kept.parent.mkdir(parents=True, exist_ok=True)
            answers.replace(kept)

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

    def run(self, trial: Trial, worker: Worker, context: Context, writer: Writer) -> None:
        context.progress.trial_taken(trial)
        self._remove_sent()
        stored, key = self._stored, uuid.uuid4().hex
        recorder = Recorder(self._folder / f"{self._prefix}-{key}")
        write_whole(recorder.files.folder / _RECORD, trial.model_dump_json())
        recorder.begin(trial, stored.name, stored.id, key, stored.objectives, stored.folder)
        writer.follow(recorder.files)
        try:
            TrialRun(trial, recorder, worker, context).run()
        finally:
            self._end(trial, recorder)
            self._hand_over(recorder, writer)
        context.progress.trial_ended(trial)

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
