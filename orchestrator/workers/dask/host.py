"""What runs inside a Dask worker: a local worker, lent to one sweep at a time.

The engine is a child process, so its crash never takes the Dask worker down, and it exits when the Dask worker dies.
"""

import asyncio
import contextlib
import logging
import os
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine import protocol
from engine.files import remove
from orchestrator.workers.dask import files
from orchestrator.workers.interface import POLL_SECONDS
from orchestrator.workers.local import LocalWorker

# A nanny sets these for Dask's own tasks. They would hold the engine to one thread and slow its allocations.
_NANNY_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": "65536",
}
_lock = threading.Lock()
_leases: dict[str, "Lease"] = {}


class LeaseEndedError(Exception):
    """It ran out, or the Dask worker is closing or has restarted."""


class HostError(Exception):
    """The call failed here. It has a type of its own because an `OSError` means a broken connection."""


def engine_environment(inherited: Mapping[str, str], has_nanny: bool, threads: int) -> dict[str, str]:
    kept = {name: value for name, value in inherited.items() if not has_nanny or _NANNY_DEFAULTS.get(name) != value}
    return {"OMP_NUM_THREADS": str(threads)} | kept


class Lease:
    """A sweep's hold on this worker. It ends, with its process and files, after `seconds` without a call."""

    def __init__(self, sweep: str, token: str, seconds: float, dask_worker: Any) -> None:
        self.sweep = sweep
        self.token = token
        self.renewed = time.monotonic()
        self.ended = threading.Event()
        self._seconds = seconds
        self._folder = Path(tempfile.mkdtemp(prefix="finesweep-", dir=dask_worker.local_directory))
        environment = engine_environment(os.environ, bool(dask_worker.nanny), dask_worker.state.nthreads)
        self._worker = LocalWorker("auto", self._folder, self._folder / "cache", environment)
        self._outbox: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._halt = threading.Event()
        self._reader: threading.Thread | None = None
        threading.Thread(target=self._expire, daemon=True).start()

    def _expire(self) -> None:
        while not self.ended.wait(self._seconds / 10):
            if time.monotonic() - self.renewed > self._seconds:
                self.end()

    def end(self) -> None:
        with self._lock:
            self.ended.set()
            self._stop()
            shutil.rmtree(self._folder, ignore_errors=True)

    def launch(self, process: int, only_commands: bool) -> None:
        """Start an engine process. `process` tags its messages, to tell them from those of one that was stopped."""
        with self._lock:
            if not self.ended.is_set():
                self._stop()
                self._worker.only_commands = only_commands
                self._worker.launch()
                self._halt.clear()
                self._reader = threading.Thread(target=self._read, args=(process,), daemon=True)
                self._reader.start()

    def _read(self, process: int) -> None:
        while not self._halt.is_set():
            message = self._worker.receive(POLL_SECONDS)
            if message:
                self._outbox.put((process, protocol.encode(message)))
                if isinstance(message, protocol.Failed) and message.cause in ("signal", "lost"):
                    return

    def _stop(self) -> None:
        self._halt.set()
        if self._reader:
            self._reader.join()
        self._worker.stop()

    def stop(self) -> str:
        """Stop the engine process, and return the rest of its log."""
        with self._lock:
            self._stop()
            return self._worker.take_log()

    def send(self, line: str) -> None:
        self._worker.send(protocol.decode(line))

    def news(self) -> tuple[list[tuple[int, str]], str]:
        """Wait a moment for a message. Return all there are, and what has been printed up to the last of them."""
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._outbox.get(timeout=min(1, self._seconds / 10)))
            while True:
                messages.append(self._outbox.get_nowait())
        with self._lock:
            return messages, self._worker.take_log()

    def find(self, digest: str, name: str) -> str | None:
        path = self._folder / digest / name
        return str(path) if path.exists() else None

    def write(self, digest: str, name: str, offset: int, chunk: bytes) -> None:
        files.write_chunk(self._folder / f"{digest}.partial" / name, offset, chunk)

    def seal(self, digest: str, name: str) -> str:
        partial = self._folder / f"{digest}.partial"
        if not (partial / name).exists():  # a folder without files
            (partial / name).mkdir(parents=True)
        return str(partial.rename(self._folder / digest) / name)

    def sizes(self, path: str) -> dict[str, int]:
        return files.sizes(Path(path))

    def read(self, path: str, name: str, offset: int) -> bytes:
        return files.read_chunk(Path(path, name), offset)

    def remove(self, path: str) -> None:
        remove(Path(path))


def _is_not_a_call(record: logging.LogRecord) -> bool:
    """Filter out Dask's log lines about our calls, of which there are several a second."""
    return record.levelno > logging.INFO or repr(call_lease.__name__) not in record.getMessage()


def _claim(sweep: str, token: str, seconds: float, dask_worker: Any) -> bool:
    with _lock:
        held = _leases.get(dask_worker.id)
        if held:
            if held.sweep != sweep and not held.ended.is_set():
                return False
            held.end()  # also waits for one that is ending, so that two engines never share the device
        _leases[dask_worker.id] = Lease(sweep, token, seconds, dask_worker)
        return True


async def claim_lease(sweep: str, token: str, seconds: float, dask_worker: Any) -> bool | HostError:
    """Lease this worker to a sweep. Return False while another sweep holds it."""
    logging.getLogger("distributed.worker").addFilter(_is_not_a_call)
    try:
        return await asyncio.to_thread(_claim, sweep, token, seconds, dask_worker)
    except OSError as error:
        return HostError(str(error))


async def call_lease(token: str, method: str, arguments: tuple[Any, ...], dask_worker: Any) -> Any:
    """Call a method of the lease. Errors are returned, since on a raised one Dask would log the user's data."""
    lease = _leases.get(dask_worker.id)
    if not lease or lease.token != token or lease.ended.is_set():
        return LeaseEndedError()
    lease.renewed = time.monotonic()
    try:
        # In a thread: a Dask worker whose event loop is held up misses its heartbeats.
        answer = await asyncio.to_thread(getattr(lease, method), *arguments)
    except Exception as error:
        answer = HostError(f"{type(error).__name__}: {error}")
    # A closing Dask worker deletes its folder, and what the engine makes of that is not the trial's failure.
    closing = dask_worker.status.name in ("closing", "closed", "failed")
    return LeaseEndedError() if closing or lease.ended.is_set() else answer
