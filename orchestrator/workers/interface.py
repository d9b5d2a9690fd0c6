"""What the orchestrator needs of a worker, wherever it runs."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from engine import protocol
from engine.config import ModelConfig, TrialConfig
from engine.errors import FinesweepError, InputError
from engine.facts import Device
from engine.failures.modes import OUT_OF_MEMORY
from engine.failures.remedies import remedy_for

POLL_SECONDS = 0.1
R = TypeVar("R", bound=protocol.Result)


class StoppedError(Exception):
    """The sweep is stopping, so the wait for a worker was given up."""


class WorkerLostError(FinesweepError):
    """The worker died while starting, or its machine has left."""


class OutOfMemoryError(FinesweepError):
    """A job that is not a trial ran out of memory."""


class Worker(ABC):
    """One device, or the GPUs of one trial. Its process starts when it is first needed, and after `stop`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.device: Device | None = None
        self.gone = False
        """It takes no more trials: its machine has left, it was left out, or its GPUs were regrouped."""
        self.unfit: str | None = None
        """Why it was left out."""
        self.most_devices = 1
        """How many GPUs like its own the pool could give one worker."""
        self.may_regroup = False
        """A sweep's loop is running it, and so a trial can wait for a larger worker."""
        self.wanted_devices = 1
        """How many GPUs a trial has asked for."""
        self.retiring = False
        """The pool wants its GPUs back once its trial has ended or paused."""
        self.only_commands = False
        """Its process can only run the user's program, and so needs neither torch nor a CUDA context."""
        self.on_download: Callable[[int], None] = lambda _: None
        self.stopping = threading.Event()
        self._ready = False

    @abstractmethod
    def launch(self) -> None:
        """Start the engine process unless there is one, without waiting for it."""

    @abstractmethod
    def send(self, message: protocol.Message) -> None:
        """Do nothing if the process has died: `receive` reports that."""

    @abstractmethod
    def receive(self, timeout: float) -> protocol.Message | None:
        """Return the next message. A process that has died gives a `Failed` whose cause is `signal` or `lost`."""

    @abstractmethod
    def put(self, path: Path) -> str:
        """Make a file or folder available to the worker, and return its path there."""

    @abstractmethod
    def fetch(self, path: str, destination: Path) -> None:
        """Move a job's output here, before the next job. The destination appears whole or not at all."""

    @abstractmethod
    def take_log(self) -> str:
        """Return what the process has printed since the last call."""

    @abstractmethod
    def _kill(self) -> None: ...

    def stop(self) -> None:
        self._ready = False
        self._kill()

    def leave_out(self, reason: str) -> None:
        self.unfit = reason
        self.stop()
        self.gone = True

    def ready(self) -> Device:
        if self._ready and self.receive(0):  # it died while idle
            self.stop()
        if not self._ready:
            self.launch()
            first = next(filter(None, self._messages()))
            if isinstance(first, protocol.Failed):
                self.stop()
                if first.cause == "input":
                    raise InputError(first.finding.evidence)
                error = WorkerLostError if first.cause == "lost" else FinesweepError
                raise error(f"the worker on {self.name} did not start: {first.finding.evidence}")
            assert isinstance(first, protocol.Ready)
            self.device = first.device
            self._ready = True
        assert self.device
        return self.device

    def _messages(self) -> Iterator[protocol.Message | None]:
        while not self.stopping.is_set():
            yield self.receive(POLL_SECONDS)
        raise StoppedError

    def _suit(self, job: protocol.Message) -> None:
        """Change to the kind of process that this job needs. The user's program gets its GPUs to itself."""
        is_command = isinstance(job, protocol.RunCommand)
        if is_command != self.only_commands and (self.only_commands or self.ready().backend == "cuda"):
            self.stop()
            self.only_commands = is_command

    def submit(self, job: protocol.Message) -> Iterator[protocol.Message | None]:
        """Yield the job's events, the last of them a `Result`, and None at each quiet moment."""
        self._suit(job)
        self.ready()
        self.send(job)
        where = protocol.Position(phase="load")
        for message in self._messages():
            if isinstance(message, protocol.Position):
                where = message
                if message.downloaded:
                    self.on_download(message.downloaded)
            elif isinstance(message, protocol.Failed):
                if message.cause in ("signal", "lost"):
                    message = message.model_copy(update={"phase": where.phase, "step": where.step})
                if _spoils_process(message):
                    self.stop()
            yield message
            if isinstance(message, protocol.Result):
                return

    def ask(
        self,
        job: protocol.Message,
        kind: type[R],
        progress: Callable[[int], None] = lambda _: None,
        listen: Callable[[protocol.Message], None] = lambda _: None,
    ) -> R:
        """Run a job that is not a trial, and raise if it fails."""
        for message in self.submit(job):
            if isinstance(message, protocol.Position) and message.done:
                progress(message.done)
            if message:
                listen(message)
        if isinstance(message, protocol.Failed):
            finding = message.finding
            if message.cause == "input":
                raise InputError(finding.evidence)
            error = WorkerLostError if message.cause == "lost" else FinesweepError
            error = OutOfMemoryError if finding.mode in OUT_OF_MEMORY else error
            raise error(f"{finding.mode}: {finding.evidence}\n{remedy_for(finding, None)}")
        assert isinstance(message, kind)
        return message

    def put_data(self, file: protocol.DataFile) -> protocol.DataFile:
        return file.model_copy(update={"path": self.put(Path(file.path))})

    def put_model(self, model: ModelConfig) -> ModelConfig:
        named = {"name": model.name, "chat_template": model.chat_template or ""}
        here = {key: name for key, name in named.items() if os.path.isabs(name) and os.path.exists(name)}
        return model.model_copy(update={key: self.put(Path(name)) for key, name in here.items()})

    def put_config(self, config: TrialConfig) -> TrialConfig:
        start = config.adapter.init_from
        adapter = config.adapter.model_copy(update={"init_from": start and self.put(Path(start))})
        return config.model_copy(update={"model": self.put_model(config.model), "adapter": adapter})


def _spoils_process(failed: protocol.Failed) -> bool:
    """Return whether the process should be replaced.

    After running out of memory it has less room, and after a library's error its model may be broken.
    """
    return failed.cause not in ("input", "trial", "fast_path") or failed.finding.mode in OUT_OF_MEMORY


class Pool(ABC):
    """The workers of a sweep."""

    @abstractmethod
    def workers(self) -> list[Worker]:
        """Return the workers that there are now: the same objects each time, with any that have joined."""

    @abstractmethod
    def close(self) -> None: ...

    def first(self, waiting: Callable[[], None] = lambda: None) -> Worker:
        while not (workers := self.workers()):
            waiting()
            time.sleep(1)
        return workers[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
