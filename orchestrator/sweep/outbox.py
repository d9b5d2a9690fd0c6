"""Running a replay, whose journal is kept only until MLflow has it."""

import contextlib
import hashlib
import shutil
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal

from engine.files import write_whole
from orchestrator.base.reporter import Reporter
from orchestrator.report.progress import SweepProgress
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.interface import Supervisor, TrialRunner
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import ANSWERS, TrialFiles, read_answers, write_answers
from orchestrator.sweep.loop import WorkerLoop
from orchestrator.tracking.writer import Writer, writing
from orchestrator.workers.interface import Worker

_RECORD = "trial.json"


class _ReplayLoop(WorkerLoop):
    """A list of replays, on a fixed set of workers. It also ends once all of those have left."""

    def __init__(
        self,
        replays: Sequence[tuple[Trial, TrialRunner]],
        workers: Sequence[Worker],
        replay: Callable[[Trial, TrialRunner, Worker], None],
    ) -> None:
        super().__init__()
        self._waiting = deque(replays)
        self._workers = workers
        self._replay = replay
        self._running = 0
        self._lock = threading.Lock()

    def is_done(self) -> bool:
        with self._lock:
            can_start_more = self._waiting and not all(worker.gone for worker in self._workers)
            return not (self._running or can_start_more)

    def find_workers(self) -> Sequence[Worker]:
        return self._workers

    def work(self, worker: Worker) -> bool:
        with self._lock:
            if not self._waiting:
                return False
            trial, runner = self._waiting.popleft()
            self._running += 1
        self._replay(trial, runner, worker)
        with self._lock:
            self._running -= 1
        return True


class Outbox:
    """The journals of a sweep's replays."""

    def __init__(self, stored: StoredSweep, activity: Literal["run", "replay"], writer: Writer) -> None:
        """The caller holds the sweep's lock for `activity`. Each has its own journals, so the two can go on at once."""
        self._stored = stored
        self._writer = writer
        self._folder = stored.store.replays(stored.name)
        # Two servers may each have a sweep of this name.
        self._prefix = hashlib.sha256((stored.tracking.address or "").encode()).hexdigest()[:8]
        if activity == "run":
            self._prefix = f"confirm{self._prefix}"
        self._ended: list[TrialFiles] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        self._remove_sent()
        with contextlib.suppress(OSError):  # it is not empty
            self._folder.rmdir()

    def _remove_sent(self) -> None:
        for files in list(self._ended):
            if not self._writer.holds(files):
                self._keep_answers(files)
                self._keep_logs(files)
                shutil.rmtree(files.folder)
                self._ended.remove(files)

    def _keep_answers(self, files: TrialFiles) -> None:
        """Copy a replay's answers to the store. A user's metric needs them, and a server may lack them."""
        answers = files.artifacts / ANSWERS
        run_id = files.cursor().run_id
        if self._stored.source.is_local and self._stored.tracking.address and run_id and answers.exists():
            kept = self._stored.replay_answers(run_id)
            kept.parent.mkdir(parents=True, exist_ok=True)
            write_answers(kept, read_answers(answers))

    def _keep_logs(self, files: TrialFiles) -> None:
        """Move a replay's logs to the store. A server gets no log and no evidence, so these are the only copies."""
        run_id = files.cursor().run_id
        if not (self._stored.tracking.address and run_id):
            return
        kept = self._folder / "logs" / run_id
        for log in (*files.artifacts.glob("*.txt"), *files.artifacts.glob("*.log")):
            kept.mkdir(parents=True, exist_ok=True)
            log.replace(kept / log.name)

    def take_over(self) -> None:
        """Send what is here. We hold the lock, so it was left by a replay that is gone."""
        for folder in sorted(self._folder.glob(f"{self._prefix}-*")):
            recorder = Recorder(folder)
            if not recorder.state:
                shutil.rmtree(folder)
                continue
            if recorder.state == "running":
                self._end(Trial.model_validate_json((folder / _RECORD).read_bytes()), recorder)
            self._hand_over(recorder)

    def run(
        self, replays: Sequence[tuple[Trial, TrialRunner]], workers: Sequence[Worker], progress: SweepProgress
    ) -> None:
        """Run the replays in their order, each on the next worker that is free."""
        trials = [trial for trial, _ in replays]
        progress.rerun(trials)
        supervisor = Supervisor(progress, trials, planned=len(replays))
        _ReplayLoop(replays, workers, partial(self._replay, supervisor=supervisor)).run()

    def _replay(self, trial: Trial, runner: TrialRunner, worker: Worker, supervisor: Supervisor) -> None:
        stored = self._stored
        supervisor.progress.taken(trial)
        with self._lock:
            self._remove_sent()
        key = uuid.uuid4().hex
        recorder = Recorder(self._folder / f"{self._prefix}-{key}")
        write_whole(recorder.files.folder / _RECORD, trial.model_dump_json())
        recorder.begin(
            trial, sweep=stored.name, sweep_id=stored.id, key=key, objectives=stored.objectives, modules=stored.folder
        )
        self._writer.follow(recorder.files)
        try:
            runner.run(trial, recorder, worker, supervisor)
        finally:
            self._end(trial, recorder)
            self._hand_over(recorder)
        with self._lock:
            supervisor.progress.ended(trial)

    def _end(self, trial: Trial, recorder: Recorder) -> None:
        if not trial.finished:
            trial.move("interrupt")
            recorder.files.drop_checkpoint()  # a replay is never resumed
        recorder.record_state(trial)

    def _hand_over(self, recorder: Recorder) -> None:
        self._writer.finish(recorder.files)
        self._ended.append(recorder.files)


@contextmanager
def open_outbox(stored: StoredSweep, activity: Literal["run", "replay"], reporter: Reporter) -> Iterator[Outbox]:
    with ExitStack() as after_the_writer, writing(stored.tracking, stored.name, {}, reporter) as writer:
        outbox = Outbox(stored, activity, writer)
        after_the_writer.callback(outbox.close)
        outbox.take_over()
        yield outbox
