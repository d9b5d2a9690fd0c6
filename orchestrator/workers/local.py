"""A worker that is a child process on this machine."""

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
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import psutil

from engine import protocol
from engine.command.guardian import oom_kills
from engine.failures.modes import OUT_OF_MEMORY, Finding
from engine.failures.signatures import match_error, match_signal
from engine.files import written_aside
from engine.units import format_bytes
from orchestrator.workers.environment import worker_environment
from orchestrator.workers.interface import Worker

_LOG_TAIL = 8000
# How virtual GPUs and Jetsons refuse expandable segments, at the first allocation.
_REFUSED = re.compile(r"CUDA driver error|operation not supported|expandable_segments|NVML_SUCCESS")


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
        self._expandable = True
        """Whether to ask PyTorch's allocator for expandable segments."""
        self._is_starting = False

    def launch(self) -> None:
        if self._process:
            return
        self._is_starting = True
        self._oom_kills = oom_kills()
        self._was_short_of_memory = False
        jobs = "commands" if self.only_commands else "all"
        with self._log.open("ab") as log:
            self._job_began = log.tell()
            # -P keeps the working folder off the path. Its own session keeps Ctrl-C for us to handle.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.worker", self.name, self._scratch, self._cache, jobs],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
                env=worker_environment(self._environment, self._expandable),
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
        message = self._receive(timeout)
        if message and self._is_starting:
            self._is_starting = False
            if self._expandable and isinstance(message, protocol.Failed) and _REFUSED.search(message.traceback):
                self._expandable = False
                self._kill()
                self.launch()
                return None
        return message

    def _receive(self, timeout: float) -> protocol.Message | None:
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
