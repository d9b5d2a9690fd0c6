"""A Dask worker as the orchestrator sees it. The other end is in `host.py`."""

import contextlib
import queue
import threading
import time
import uuid
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from engine import protocol
from engine.errors import FinesweepError
from engine.facts import Device
from engine.failures.modes import Finding
from engine.files import written_aside
from engine.units import GIB
from orchestrator.workers.dask import files, host
from orchestrator.workers.dask.scheduler import NoAnswerError, Scheduler, SchedulerLostError
from orchestrator.workers.interface import StoppedError, Worker, WorkerLostError

MEMORY_RESOURCE = "finesweep-memory-gib"
# Lets messages gather, so that quick steps do not cost a call each.
_BATCH_SECONDS = 0.05


class RemoteWorker(Worker):
    """One lease on a Dask worker. After any call has gone unanswered it is `gone`, so no call is ever repeated."""

    def __init__(self, scheduler: Scheduler, address: str, listed: dict[str, Any], note: Callable[[str], None]) -> None:
        super().__init__(str(listed["name"]))
        self._scheduler = scheduler
        self._address = address
        self._note = note
        self._cap = max(0, int(listed["resources"].get(MEMORY_RESOURCE, 0) * GIB))
        self._token = uuid.uuid4().hex
        self._process = 0
        self._launched = False
        self._inbox: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        self._printed: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._left = f"the worker {self.name} left the cluster"

    def claim(self, sweep: str) -> bool:
        """Take the worker. Return False if it is unfit, or another sweep has it."""
        # A function of the standard library, which a worker without finesweep can still be asked to run.
        theirs = self._run(metadata.version, "finesweep")
        ours = metadata.version("finesweep")
        if theirs != ours:
            has = f"has finesweep {theirs}" if isinstance(theirs, str) else "does not have finesweep"
            self.unfit = f"the worker {self.name} {has}. Install version {ours} there, and start it again"
            return False
        answer = self._run(host.claim_lease, sweep, self._token, self._scheduler.lease_seconds)
        if isinstance(answer, Exception):
            self.unfit = f"the worker {self.name} cannot run finesweep: {answer}"
        elif answer:
            threading.Thread(target=self._listen, daemon=True).start()
        return answer is True

    def release(self) -> None:
        with contextlib.suppress(FinesweepError):
            self._call("end", stoppable=False)
        self.gone = True

    def _run(self, function: Callable[..., Any], *arguments: Any, stoppable: bool = False) -> Any:
        def check() -> None:
            if stoppable and self.stopping.is_set():
                raise StoppedError
            self._scheduler.check()
            if self.gone:
                raise WorkerLostError(self._left)

        check()
        try:
            return self._scheduler.run(self._address, check, function, *arguments)
        except NoAnswerError:
            self.gone = True
            raise WorkerLostError(self._left) from None

    def _call(self, method: str, *arguments: Any, stoppable: bool = True) -> Any:
        answer = self._run(host.call_lease, self._token, method, arguments, stoppable=stoppable)
        if isinstance(answer, host.HostError):
            raise FinesweepError(f"on the worker {self.name}: {answer}")
        if isinstance(answer, Exception):
            self._left = f"the worker {self.name} was lost: it is closing, or its lease ran out"
            self.gone = True
            raise WorkerLostError(self._left)
        return answer

    def _listen(self) -> None:
        """Receive the worker's messages, which also renews the lease."""
        try:
            while True:
                messages, printed = self._call("news", stoppable=False)
                if printed:
                    self._printed.put(printed)
                for message in messages:
                    self._inbox.put(message)
                time.sleep(_BATCH_SECONDS)
        except FinesweepError:
            self.gone = True

    def ready(self) -> Device:
        first = not self.device
        try:
            device = super().ready()
        except (WorkerLostError, SchedulerLostError):
            raise
        except FinesweepError as error:  # one machine with a broken driver must not end the sweep
            self.leave_out(str(error))
            raise WorkerLostError(str(error)) from None
        if first and len(device.gpus) > 1:
            self._note(
                f"the worker {self.name} sees {len(device.gpus)} GPUs, and runs one trial at a time on as few as fit. "
                "To run more at once, start one Dask worker for each trial's GPUs, with its own CUDA_VISIBLE_DEVICES"
            )
        return device

    def leave_out(self, reason: str) -> None:
        self.unfit = reason
        self.release()

    def launch(self) -> None:
        if not self._launched:
            self._process += 1
            self._call("launch", self._process, self.only_commands)
            self._launched = True

    def send(self, message: protocol.Message) -> None:
        if self._cap and isinstance(message, protocol.Train):
            limit = min(message.config.limits.memory_bytes or self._cap, self._cap)
            config = message.config.with_values({"limits.memory": f"{limit / GIB:.9f}GiB"})
            message = message.model_copy(update={"config": config})
        with contextlib.suppress(WorkerLostError):
            self._call("send", protocol.encode(message))

    def receive(self, timeout: float) -> protocol.Message | None:
        try:
            process, line = self._inbox.get(timeout=timeout)
            while process != self._process:
                process, line = self._inbox.get_nowait()
        except queue.Empty:
            self._scheduler.check()
            if not self.gone:
                return None
            return protocol.Failed(finding=Finding("crash", self._left), phase="load", step=0, cause="lost")
        message = protocol.decode(line)
        if self._cap and isinstance(message, protocol.Ready):
            capped = {"memory": min(self._cap, message.device.memory)}
            return protocol.Ready(device=message.device.model_copy(update=capped))
        return message

    def put(self, path: Path) -> str:
        digest = files.digest(path)
        found = self._call("find", digest, path.name)
        if found:
            return found
        for name, offset in files.chunks(files.sizes(path)):
            self._call("write", digest, f"{path.name}/{name}", offset, files.read_chunk(path / name, offset))
        return self._call("seal", digest, path.name)

    def fetch(self, path: str, destination: Path) -> None:
        with written_aside(destination) as partial:
            sizes = self._call("sizes", path)
            if not sizes:
                partial.mkdir()
            for name, offset in files.chunks(sizes):
                files.write_chunk(partial / name, offset, self._call("read", path, name, offset))
        with contextlib.suppress(WorkerLostError):
            self._call("remove", path)

    def take_log(self) -> str:
        return "".join(self._printed.get() for _ in range(self._printed.qsize()))

    def _kill(self) -> None:
        if self._launched:
            self._launched = False
            with contextlib.suppress(FinesweepError, StoppedError):  # then the end of the lease does it
                self._printed.put(self._call("stop"))
