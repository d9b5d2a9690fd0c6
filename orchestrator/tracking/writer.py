"""One background thread that copies journals to MLflow. It is the batching, the outage buffer and the crash repair."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from orchestrator.store.journal import Event
from orchestrator.store.trial_files import Cursor, TrialFiles
from orchestrator.tracking.connection import Tracking, import_mlflow, is_refusal

_PAUSE_SECONDS = 2.0
_EVENTS_A_BATCH = 150


class Writer:
    def __init__(
        self, tracking: Tracking, experiment: str, tags: Mapping[str, str], note: Callable[[str], None]
    ) -> None:
        self._tracking, self._name, self._tags, self._note = tracking, experiment, tags, note
        self._target = tracking.address or "store"
        self._experiment: str | None = None
        self._pending: dict[Path, TrialFiles] = {}
        self._open: set[Path] = set()
        self._lock = threading.Lock()
        self._wake, self._closing, self._abandoned = threading.Event(), threading.Event(), threading.Event()
        self.error: Exception | None = None
        """Why the last try failed."""
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def follow(self, files: TrialFiles) -> None:
        with self._lock:
            self._pending[files.folder] = files
            self._open.add(files.folder)

    def finish(self, files: TrialFiles) -> None:
        """Nothing more will be written to it, so it is dropped once it has been sent."""
        with self._lock:
            self._pending[files.folder] = files
            self._open.discard(files.folder)

    def holds(self, files: TrialFiles) -> bool:
        """Whether this writer may still read it."""
        with self._lock:
            return files.folder in self._pending

    def is_sent(self, files: TrialFiles) -> bool:
        cursor = files.cursor()
        return cursor.target == self._target and cursor.offset == files.journal.path.stat().st_size

    def close(self, patience: float) -> bool:
        """Whether everything was sent. Waits as long as sending makes progress, or `patience` seconds if it fails."""
        self._closing.set()
        self._wake.set()
        failing_since = time.monotonic()
        while self._thread.is_alive():
            self._thread.join(0.05)
            if self.error is None:
                failing_since = time.monotonic()
            elif is_refusal(self.error) or time.monotonic() - failing_since > patience:
                break
        return self.abandon(0)

    def abandon(self, seconds: float) -> bool:
        """Like `close`, but waits no longer than this."""
        self._closing.set()
        self._wake.set()
        self._thread.join(seconds)
        self._abandoned.set()
        return not self._pending

    def _work(self) -> None:
        while not self._abandoned.is_set():
            closing = self._closing.is_set()
            try:
                self._send_all()
            except Exception as error:  # whatever went wrong, the journals keep everything
                if self.error is None:
                    self._note(f"{self._tracking.explain(error)} Results are kept, and sent when it answers.")
                self.error = error
            else:
                if self.error:
                    self._note("MLflow answers again, and is up to date.")
                self.error = None
                if closing:
                    return
            self._wake.wait(_PAUSE_SECONDS)
            self._wake.clear()

    def _send_all(self) -> None:
        if not self._experiment:
            experiment = self._tracking.experiment(self._name)
            for key, value in self._tags.items():
                self._tracking.client.set_experiment_tag(experiment, key, value)
            self._experiment = experiment
        with self._lock:
            journals = list(self._pending.values())
        for files in journals:
            try:
                self._send(files)
            except Exception:
                with self._lock:  # to the back, so that one that the server rejects holds up no other
                    self._pending[files.folder] = self._pending.pop(files.folder)
                raise
            with self._lock:
                if files.folder not in self._open and self.is_sent(files):
                    del self._pending[files.folder]

    def _send(self, files: TrialFiles) -> None:
        cursor = files.cursor()
        if cursor.target != self._target:
            cursor = Cursor(target=self._target)
        while not self._abandoned.is_set() and (
            batch := list(islice(files.journal.events(cursor.offset), _EVENTS_A_BATCH))
        ):
            events = [event for event, _ in batch]
            cursor.run_id = cursor.run_id or self._run(events[0])
            try:
                self._log(files, cursor.run_id, events)
            except Exception as error:
                if "must be in the 'active' state" not in str(error):  # someone has deleted the run: let it be
                    raise
            # A crash before this line sends the batch again, and MLflow drops the exact repeats.
            cursor.offset = batch[-1][1]
            files.move_cursor(cursor)

    def _run(self, first: Event) -> str:
        client, key = self._tracking.client, first.tags["run.key"]
        if found := client.search_runs([self._experiment], f"tags.`run.key` = '{key}'", max_results=1):
            return found[0].info.run_id
        return client.create_run(self._experiment, first.time, _storable(first.tags)).info.run_id

    def _log(self, files: TrialFiles, run_id: str, events: list[Event]) -> None:
        client, entities = self._tracking.client, import_mlflow().entities
        tags = {key: value for event in events for key, value in event.tags.items()}
        last = next((event for event in reversed(events) if event.status), None)
        if last and last.status != "RUNNING":  # first, so that a run that says it is complete has its adapter
            self._upload(files.artifacts, run_id)
        client.log_batch(
            run_id,
            [entities.Metric(key, value, e.time, e.step) for e in events for key, value in e.metrics.items()],
            [entities.Param(key, value) for event in events for key, value in _storable(event.params).items()],
            [entities.RunTag(key, value) for key, value in _storable(tags).items()],
        )
        if last and last.status == "RUNNING":
            client.update_run(run_id, "RUNNING")
        elif last:
            client.set_terminated(run_id, last.status, last.time)

    def _upload(self, artifacts: Path, run_id: str) -> None:
        client = self._tracking.client
        location = urlparse(client.get_run(run_id).info.artifact_uri)
        if location.scheme == "file" and not self._tracking.address:
            shutil.copytree(artifacts, url2pathname(location.path), copy_function=_link, dirs_exist_ok=True)
        else:
            client.log_artifacts(run_id, str(artifacts))


def _storable(texts: Mapping[str, str]) -> dict[str, str]:
    """PostgreSQL refuses a NUL, which a crashed library's last words may hold."""
    return {key: text.replace("\0", "\\x00") for key, text in texts.items()}


def _link(source: str, destination: str) -> None:
    """Inside the store an adapter takes its space once, and appears whole."""
    partial = f"{destination}.partial"
    for path in (partial, destination):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    try:
        os.link(source, partial)
    except OSError:
        shutil.copyfile(source, partial)
    os.replace(partial, destination)
