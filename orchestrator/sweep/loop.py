"""The worker loop: one thread for each worker takes the next trial, runs it and records it."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from engine.facts import Device
from orchestrator.base.reporter import Reporter
from orchestrator.runners.interface import TrialRunner
from orchestrator.store.records import Trial
from orchestrator.sweep.scheduler import TrialScheduler
from orchestrator.workers.interface import POLL_SECONDS, Pool, StoppedError, Worker, WorkerLostError

_INTERRUPT_PATIENCE_SECONDS = 4


class WorkerLoop(ABC):
    """Keeps workers busy until the work is done. The first error, or an interrupt, stops all of them."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._threads: dict[Worker, threading.Thread] = {}
        self._error: BaseException | None = None

    @abstractmethod
    def is_done(self) -> bool:
        """Return whether nothing is running, and nothing is left to start."""

    @abstractmethod
    def find_workers(self) -> Sequence[Worker]:
        """Return the workers that there are now."""

    @abstractmethod
    def work(self, worker: Worker) -> bool:
        """Do this worker's next piece of work, in its own thread. Return False if there is none at present."""

    def run(self) -> None:
        try:
            while not self.is_done() and not self._error:
                self._employ_new_workers()
                self._stopping.wait(POLL_SECONDS)
        finally:
            self._stopping.set()
            for thread in self._threads.values():
                thread.join(_INTERRUPT_PATIENCE_SECONDS)
        if self._error:
            raise self._error
        for worker in self._threads:  # they have more to do, for the winner
            worker.stopping = threading.Event()
            worker.may_regroup = False

    def _employ_new_workers(self) -> None:
        for worker in self.find_workers():
            if worker not in self._threads:
                worker.stopping = self._stopping
                self._threads[worker] = threading.Thread(target=self._serve, args=(worker,), daemon=True)
                self._threads[worker].start()

    def _serve(self, worker: Worker) -> None:
        try:
            while not worker.gone and not self._stopping.is_set():
                if not self.work(worker):
                    self._stopping.wait(POLL_SECONDS)
        except StoppedError:
            pass
        except BaseException as error:
            self._error = self._error or error


class Loop(WorkerLoop):
    """A sweep's own trials, on a pool that workers may join and leave."""

    def __init__(self, scheduler: TrialScheduler, runner: TrialRunner, pool: Pool, reporter: Reporter) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.runner = runner
        self.pool = pool
        self.reporter = reporter
        self.workers: list[Worker] = []
        self._last_params: dict[Worker, dict[str, Any]] = {}

    def is_done(self) -> bool:
        return self.scheduler.is_done()

    def find_workers(self) -> Sequence[Worker]:
        self.workers = self.pool.workers()
        for worker in self.workers:
            worker.may_regroup = True
        if not self.workers:
            self.reporter.notify("Waiting for a worker to join the cluster")
        return self.workers

    def work(self, worker: Worker) -> bool:
        if worker.retiring:
            worker.stop()
            worker.gone = True
            return True
        if not worker.device:  # what it is given depends on what it is
            with contextlib.suppress(WorkerLostError):
                worker.ready()
            return True
        trial = self.scheduler.take(worker.device, self._devices(), self._last_params.get(worker, {}))
        if not trial:
            return False
        self._run(trial, worker)
        self._last_params[worker] = trial.params
        return True

    def _run(self, trial: Trial, worker: Worker) -> None:
        recorder = self.scheduler.begin(trial)
        try:
            self.runner.run(trial, recorder, worker, self.scheduler)
        except BaseException:
            worker.stop()
            if trial.state not in ("complete", "pruned", "paused"):
                trial.move("interrupt")
            with contextlib.suppress(Exception):  # with a full disk, the next start does this
                self.scheduler.record(trial, recorder)
            raise
        self.scheduler.hand_back(trial, recorder, worker, self._devices())

    def _devices(self) -> list[Device | None]:
        return [worker.device for worker in self.workers if not worker.gone]
