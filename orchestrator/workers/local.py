"""Workers that are child processes on this machine."""

import codecs
import contextlib
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import psutil

from engine import protocol
from engine.command.guardian import oom_kills
from engine.errors import InputError
from engine.failures.modes import OUT_OF_MEMORY, Finding
from engine.failures.signatures import match_error, match_signal
from engine.files import written_aside
from engine.units import format_bytes
from orchestrator.workers.environment import worker_environment
from orchestrator.workers.interface import Pool, Worker

_LOG_TAIL = 8000


class LocalWorker(Worker):
    def __init__(self, device: str, scratch: Path, cache: Path, environment: Mapping[str, str] = os.environ) -> None:
        super().__init__(device)
        self._environment = environment
        scratch.mkdir(parents=True, exist_ok=True)
        self._scratch = Path(tempfile.mkdtemp(dir=scratch)).absolute()
        self._cache = cache.absolute()
        self._log = self._scratch / "log.txt"
        # Offsets into the log, which is never truncated, since the process may be writing to it.
        self._log_taken = self._job_began = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._process: subprocess.Popen[str] | None = None
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._oom_kills = self._resident = 0
        self._was_short_of_memory = False

    def launch(self) -> None:
        if self._process:
            return
        self._oom_kills = oom_kills()
        self._was_short_of_memory = False
        with self._log.open("ab") as log:
            self._job_began = log.tell()
            # -P keeps the working folder off the path. Its own session keeps Ctrl-C for us to handle.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.worker", self.name, self._scratch, self._cache],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
                env=worker_environment(self._environment),
                start_new_session=True,
            )
        self._lines = queue.SimpleQueue()
        threading.Thread(target=_read, args=(self._process.stdout, self._lines), daemon=True).start()

    def send(self, message: protocol.Message) -> None:
        if self._process and self._process.stdin:
            if not isinstance(message, protocol.ContinueDecision):
                self._job_began = self._log.stat().st_size
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(protocol.encode(message))
                self._process.stdin.flush()

    def receive(self, timeout: float) -> protocol.Message | None:
        assert self._process
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            self._look_at_memory(self._process.pid)
            # A child of the worker may be holding the pipe open.
            if self._process.poll() is not None and self._lines.empty():
                return self._death(self._process)
            return None
        if line.endswith("\n"):
            return protocol.decode(line)
        return self._death(self._process)

    def _look_at_memory(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            resident = psutil.Process(pid).memory_info().rss
            if resident:
                memory = psutil.virtual_memory()
                self._resident = resident
                self._was_short_of_memory = memory.available < 0.05 * memory.total

    def _death(self, process: "subprocess.Popen[str]") -> protocol.Failed:
        status = process.wait()
        tail = self._log_from(self._job_began)[-_LOG_TAIL:].decode(errors="replace")
        printed = match_error(tail)
        if status < 0:
            how = f"was killed by {signal.Signals(-status).name}"
        else:
            how = f"exited with status {status}"
        finding = Finding("crash", f"the worker {how}")
        lost = False
        if status == -signal.SIGKILL and (oom_kills() > self._oom_kills or self._was_short_of_memory):
            finding = Finding(
                "oom_host", f"the system killed the worker for memory, at {format_bytes(self._resident)} or more"
            )
        elif status in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP):
            lost = True
        elif printed and (status >= 0 or printed.mode in OUT_OF_MEMORY):  # native code aborts when it cannot allocate
            finding = printed
        else:
            finding = match_signal(-status) or finding
        return protocol.Failed(
            finding=finding, phase="load", step=0, traceback=tail, cause="lost" if lost else "signal"
        )

    def put(self, path: Path) -> str:
        return str(path.absolute())

    def fetch(self, path: str, destination: Path) -> None:
        with written_aside(destination) as partial:
            shutil.move(path, partial)

    def _log_from(self, offset: int) -> bytes:
        with self._log.open("a+b") as log:
            log.seek(offset)
            return log.read()

    def take_log(self) -> str:
        printed = self._log_from(self._log_taken)
        self._log_taken += len(printed)
        return self._decoder.decode(printed)

    def _kill(self) -> None:
        process = self._process
        if process:
            self._process = None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            with contextlib.suppress(BrokenPipeError):
                assert process.stdin
                process.stdin.close()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _read(stream: IO[str], lines: "queue.SimpleQueue[str]") -> None:
    with stream, contextlib.suppress(UnicodeDecodeError):  # killed in the middle of a character
        for line in stream:
            lines.put(line)
    lines.put("")


class LocalPool(Pool):
    """The named devices. By default, every GPU: the first worker tells us how many there are."""

    def __init__(self, devices: Sequence[str], scratch: Path, cache: Path, devices_per_trial: int = 1) -> None:
        """With several `devices_per_trial`, only the first GPU of each group gets a worker."""
        self._devices_per_trial = devices_per_trial
        self._scratch = scratch
        self._cache = cache
        self._all_gpus = not devices
        self._workers = [self._worker_of(group) for group in self._groups(devices or ["auto"])]
        for worker in self._workers:
            worker.launch()  # importing torch takes seconds, which we spend reading the data

    def _groups(self, devices: Sequence[str]) -> list[Sequence[str]]:
        size = self._devices_per_trial
        if size == 1 or not all(re.fullmatch(r"cuda:\d+", device) for device in devices):
            return [[device] for device in devices]
        if len(devices) < size:
            raise InputError(f"execution.devices_per_trial is {size}, and there are only {', '.join(devices)}")
        return [devices[start : start + size] for start in range(0, len(devices) - size + 1, size)]

    def _worker_of(self, group: Sequence[str]) -> LocalWorker:
        worker = LocalWorker(group[0], self._scratch, self._cache)
        if len(group) > 1:
            worker.gpus = [int(device.removeprefix("cuda:")) for device in group]
        return worker

    def workers(self) -> list[Worker]:
        first = self._workers[0].device
        if self._all_gpus and first and first.gpus:
            groups = self._groups([f"cuda:{index}" for index in first.gpus])
            self._workers += map(self._worker_of, groups[len(self._workers) :])
        return list(self._workers)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


@contextmanager
def temporary_pool(
    devices: Sequence[str], cache: Path | None = None, near: Path | None = None
) -> Iterator[tuple[LocalPool, Path]]:
    """Yield the pool, and a temporary folder inside `near` or the system's own."""
    with TemporaryDirectory(prefix=".finesweep-", dir=near) as name:
        folder = Path(name).absolute()
        with LocalPool(devices, folder, cache or folder / "cache") as pool:
            yield pool, folder
