"""One background thread that copies journals to MLflow. It is the batching, the outage buffer and the crash repair."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from engine.errors import InputError
from engine.files import written_aside
from orchestrator.base.reporter import Reporter
from orchestrator.store.journal import Event
from orchestrator.store.trial_files import Cursor, TrialFiles
from orchestrator.tracking.announcing import Announcements, Announcer
from orchestrator.tracking.connection import NAME_TAG, Tracking, import_mlflow, is_outage, is_refusal, is_rejection
from orchestrator.tracking.runs import SWEEP_TAG, active_runs
from orchestrator.tracking.sharing import shared_copy, shared_events

_PAUSE_SECONDS = 2.0
_EVENTS_A_BATCH = 150

_OUTAGE_PATIENCE_SECONDS = 120
_INTERRUPT_PATIENCE_SECONDS = 4
# A database or a plug-in need not time out, and a call that never returns must not keep a command from ending.
_STALL_SECONDS = 300


class Writer:
    def __init__(
        self, tracking: Tracking, experiment: str, tags: Mapping[str, str], note: Callable[[str], None]
    ) -> None:
        self._tracking = tracking
        self._name = experiment
        self._tags = tags
        self._note = note
        self._target = tracking.address or "store"
        self._experiment: str | None = None
        self._statuses: dict[str, str] = {}
        """Of the runs that the experiment has, by id: a cursor may name one that has gone."""
        self._said: set[str] = set()
        self._pending: dict[Path, TrialFiles] = {}
        self._open: set[Path] = set()
        self._lock = threading.Lock()
        self._announcements: Announcements | None = None
        self._has_news = False
        """A run has begun or ended since the last announcement."""
        self._advanced_at = time.monotonic()
        self._is_uploading = False
        self._wake = threading.Event()
        self._caught_up = threading.Event()
        """A caller that waits puts a new one here. It is set after a whole pass that began later."""
        self._caught_up.set()
        self._stopped = threading.Event()
        self.error: Exception | None = None
        """Why the last try failed."""
        self.is_refused = False
        """The server answers, and waiting will not change its answer."""
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def keep_announcing(self, announcer: Announcer) -> None:
        """From now on, also send how far the sweep is."""
        self._announcements = Announcements(self._tracking, announcer)
        self._wake.set()

    def follow(self, files: TrialFiles) -> None:
        with self._lock:
            self._pending[files.folder] = files
            self._open.add(files.folder)

    def finish(self, files: TrialFiles) -> None:
        """Mark a journal as complete, so that it is dropped once it has been sent."""
        with self._lock:
            self._pending[files.folder] = files
            self._open.discard(files.folder)

    def holds(self, files: TrialFiles) -> bool:
        """Return whether this writer may still read it."""
        with self._lock:
            return files.folder in self._pending

    def is_sent(self, files: TrialFiles) -> bool:
        cursor = files.cursor()
        return (
            cursor.target == self._target
            and cursor.offset == files.journal.path.stat().st_size
            and not cursor.artifacts_owed
        )

    def catch_up(self, patience: float | None = None) -> None:
        """Wait for what has been written so far: as long as sending advances, or `patience` seconds if it fails."""
        if patience is None:
            patience = _OUTAGE_PATIENCE_SECONDS if self._tracking.address else 0
        caught_up = self._caught_up = threading.Event()
        self._wake.set()
        failing_since = self._advanced_at = time.monotonic()
        while not caught_up.wait(0.05):
            now = time.monotonic()
            if self.error is None:
                failing_since = now
            elif self.is_refused or now - failing_since > patience:
                return
            if not self._thread.is_alive() or (now - self._advanced_at > _STALL_SECONDS and not self._is_uploading):
                return

    def close(self, patience: float | None = None) -> bool:
        """Catch up and stop. Return whether everything was sent."""
        self.catch_up(patience)
        return self._stop()

    def abandon(self, seconds: float) -> bool:
        """Close the writer, but wait no longer than this."""
        if not self._stopped.is_set():
            caught_up = self._caught_up = threading.Event()
            self._wake.set()
            caught_up.wait(seconds)
        return self._stop()

    def _stop(self) -> bool:
        self._stopped.set()
        self._wake.set()
        return not self._pending

    def _work(self) -> None:
        while True:
            self._wake.clear()  # first, so that a call during this pass starts the next at once
            if self._stopped.is_set():
                return
            caught_up = self._caught_up
            try:
                self._send_all(is_awaited=not caught_up.is_set())
            except Exception as error:  # whatever went wrong, the journals keep everything
                self._on_error(error)
            else:
                if self.error:
                    self._note("MLflow answers again, and is up to date.")
                self.error = None
                self.is_refused = False
                caught_up.set()
            self._wake.wait(_PAUSE_SECONDS)

    def _on_error(self, error: Exception) -> None:
        # One rejection may only mean that someone has deleted what we were writing to, which the next try repairs.
        is_repeated = self.error is not None and is_rejection(self.error)
        self.is_refused = is_refusal(error) or (is_rejection(error) and is_repeated)
        if self.is_refused:
            self._say_once(f"{self._tracking.explain(error)} That is a refusal, not an outage. Results are kept here.")
        elif self.error is None and not is_rejection(error):
            self._note(f"{self._tracking.explain(error)} Results are kept, and sent when it answers.")
        self.error = error
        self._experiment = None

    def _send_all(self, is_awaited: bool) -> None:
        if not self._experiment:
            experiment = self._tracking.experiment(self._name)
            for key, value in self._tags.items():
                self._tracking.client.set_experiment_tag(experiment, key, value)
            self._statuses = {run.info.run_id: run.info.status for run in active_runs(self._tracking, self._name)}
            self._experiment = experiment
            if self._announcements:
                self._announcements.forget()
        with self._lock:
            journals = list(self._pending.values())
        for files in journals:
            try:
                self._send(files, is_awaited)
            except Exception:
                with self._lock:  # to the back, so that one that the server rejects holds up no other
                    self._pending[files.folder] = self._pending.pop(files.folder)
                raise
            with self._lock:
                if files.folder not in self._open and self.is_sent(files):
                    del self._pending[files.folder]
        announcements = self._announcements
        if announcements and not self._stopped.is_set() and (is_awaited or self._has_news or announcements.is_due()):
            self._has_news = False
            if not announcements.send(self._experiment, self._statuses):
                self._say_once("MLflow does not take finesweep's saved views; the runs are sent without them.")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._note(text)

    def _start(self, files: TrialFiles) -> Cursor:
        """Return where to go on from: the beginning, unless MLflow still has what was sent."""
        cursor = files.cursor()
        if cursor.target != self._target:
            return Cursor(target=self._target)
        if cursor.run_id not in self._statuses:
            self._say_once(f"MLflow no longer has some runs under {self._name!r}, so they are being sent again.")
            return Cursor(target=self._target)
        if self._statuses[cursor.run_id] in (
            "RUNNING",
            "SCHEDULED",
            "KILLED",
        ):  # it may be an older copy of the database
            self._statuses[cursor.run_id] = ""
            cursor.offset = 0
        return cursor

    def _send(self, files: TrialFiles, retries_uploads: bool) -> None:
        cursor = self._start(files)
        if retries_uploads and cursor.run_id and cursor.artifacts_owed:
            cursor.artifacts_owed = not self._upload(files, cursor.run_id)
            files.move_cursor(cursor)
        while not self._stopped.is_set() and (
            batch := list(islice(files.journal.events(cursor.offset), _EVENTS_A_BATCH))
        ):
            if self._tracking.address:
                events = shared_events(batch, files)
            else:
                events = [event for event, _ in batch]
            cursor.run_id = cursor.run_id or self._run(events[0])
            last = next((event for event in reversed(events) if event.status), None)
            if last and last.status != "RUNNING":  # first, so that a run that says it is complete has its adapter
                cursor.artifacts_owed = not self._upload(files, cursor.run_id)
            else:
                for folder in {event.folder for event in events if event.folder}:
                    cursor.artifacts_owed |= not self._upload(files, cursor.run_id, folder)
            self._log(cursor.run_id, events, last)
            # A crash before this line sends the batch again, and MLflow drops the exact repeats.
            cursor.offset = batch[-1][1]
            files.move_cursor(cursor)
            self._advanced_at = time.monotonic()
            self._has_news |= any("trial.state" in event.tags for event in events)

    def _run(self, first: Event) -> str:
        client = self._tracking.client
        key = first.tags["run.key"]
        everything = import_mlflow().entities.ViewType.ALL
        found = client.search_runs([self._experiment], f"tags.`run.key` = '{key}'", everything, max_results=1)
        run = (found[0] if found else client.create_run(self._experiment, first.time, _storable(first.tags))).info
        if run.lifecycle_stage == "deleted":
            client.restore_run(run.run_id)
        self._statuses[run.run_id] = ""
        return run.run_id

    def _log(self, run_id: str, events: list[Event], last: Event | None) -> None:
        client = self._tracking.client
        entities = import_mlflow().entities
        tags = {key: value for event in events for key, value in event.tags.items()}
        params = {key: value for event in events for key, value in event.params.items()}
        if params:  # MLflow refuses to change a param, and an earlier release may have sent one that is now withheld
            present = client.get_run(run_id).data.params
            params = {key: value for key, value in params.items() if key not in present}
        client.log_batch(
            run_id,
            [entities.Metric(key, value, e.time, e.step) for e in events for key, value in e.metrics.items()],
            [entities.Param(key, value) for key, value in _storable(params).items()],
            [entities.RunTag(key, value) for key, value in _storable(tags).items()],
        )
        if last and last.status == "RUNNING":
            client.update_run(run_id, "RUNNING")
        elif last:
            client.set_terminated(run_id, last.status, last.time)

    def _upload(self, files: TrialFiles, run_id: str, only: str = "") -> bool:
        """Upload the files, and return False if it failed.

        Files often go elsewhere than the metrics do, and must not hold those up.
        """
        client = self._tracking.client
        location = urlparse(client.get_run(run_id).info.artifact_uri)
        self._is_uploading = True
        try:
            if location.scheme == "file" and not self._tracking.address:
                there = Path(url2pathname(location.path), only)
                shutil.copytree(files.artifacts / only, there, copy_function=_link, dirs_exist_ok=True)
            else:
                with shared_copy(files) as copy:
                    client.log_artifacts(run_id, str(copy / only), only or None)
        except Exception as error:
            client.get_run(run_id)  # raises if this is an outage of the whole server
            cause = self._tracking.explain(error).replace(run_id, "RUN")
            self._say_once(
                f"Adapters and logs could not be uploaded ({location.scheme}:); the metrics are sent. {cause}"
            )
            return False
        finally:
            self._advanced_at = time.monotonic()
            self._is_uploading = False
        return True


def _storable(texts: Mapping[str, str]) -> dict[str, str]:
    """Escape NUL characters, which PostgreSQL refuses and a crashed library's output may hold."""
    return {key: text.replace("\0", "\\x00") for key, text in texts.items()}


def _link(source: str, destination: str) -> None:
    """Link a file where that is possible, so that an adapter takes its space in the store once."""
    with written_aside(Path(destination)) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)


def try_server(tracking: Tracking, name: str, create: bool = False) -> None:
    """Raise `InputError` for wrong credentials or a refused experiment. A server that is down is only an outage."""
    if not (tracking.address or tracking.experiment_name):
        return
    tracking.refuse_unusable()
    try:
        found = tracking.find(name)
        if create and not found:
            tracking.experiment(name)
    except Exception as error:
        # A plug-in reports a wrong address or missing credentials in its own way, before any request.
        is_from_plugin = tracking.backend == "plugin" and not is_outage(error)
        if is_from_plugin or is_refusal(error) or is_rejection(error) or isinstance(error, ImportError):
            raise InputError(tracking.explain(error)) from None
        return
    if found and SWEEP_TAG in found.tags and found.tags.get(NAME_TAG, found.name) != name:
        raise InputError(
            f"tracking.experiment: {found.name!r} holds the sweep {found.tags.get(NAME_TAG, found.name)!r}, and an "
            "experiment holds one sweep. Name another, with --set tracking.experiment=NAME"
        )


@contextlib.contextmanager
def writing(tracking: Tracking, name: str, tags: dict[str, str], reporter: Reporter) -> Iterator[Writer]:
    writer = Writer(tracking, name, tags, reporter.say)
    sent = False
    try:
        yield writer
        reporter.status("Writing to MLflow")
        sent = writer.close()
    finally:
        reporter.status(None)
        if not (sent or writer.abandon(_INTERRUPT_PATIENCE_SECONDS)):
            when = "run again once the server accepts them" if writer.is_refused else "run again"
            reporter.say(f"Some results have not reached MLflow yet. The same command, {when}, sends them.")
