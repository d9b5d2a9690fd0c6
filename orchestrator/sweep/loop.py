"""The sweep's loop: one thread for each worker takes the next trial, runs it and records it."""

import contextlib
import threading
from typing import Any

from engine.facts import Device
from orchestrator.base.reporter import Reporter
from orchestrator.runners.interface import TrialRunner
from orchestrator.store.records import Trial
from orchestrator.sweep.scheduler import TrialScheduler
from orchestrator.workers.interface import POLL_SECONDS, Pool, StoppedError, Worker, WorkerLostError

_INTERRUPT_PATIENCE_SECONDS = 4


class Loop:
    def __init__(self, scheduler: TrialScheduler, runner: TrialRunner, pool: Pool, reporter: Reporter) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.pool = pool
        self.reporter = reporter
        self.stopping = threading.Event()
        self.threads: dict[Worker, threading.Thread] = {}
        self.workers: list[Worker] = []
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            while not self.scheduler.is_done() and not self.error:
                self._employ_new_workers()
                self.stopping.wait(POLL_SECONDS)
        finally:
            self.stopping.set()
            for thread in self.threads.values():
                thread.join(_INTERRUPT_PATIENCE_SECONDS)
        if self.error:
            raise self.error
        for worker in self.threads:  # they have more to do, for the winner
            worker.stopping = threading.Event()
            worker.may_regroup = False

    def _employ_new_workers(self) -> None:
        self.workers = self.pool.workers()
        for worker in self.workers:
            if worker not in self.threads:
                worker.stopping = self.stopping
                worker.may_regroup = True
                self.threads[worker] = threading.Thread(target=self._serve, args=(worker,), daemon=True)
                self.threads[worker].start()
        if not self.workers:
            self.reporter.notify("Waiting for a worker to join the cluster")

    def _serve(self, worker: Worker) -> None:
        previous: dict[str, Any] = {}
        try:
            while not worker.gone and not self.stopping.is_set():
                if worker.retiring:
                    worker.stop()
                    worker.gone = True
                    return
                if not worker.device:  # what it is given depends on what it is
                    with contextlib.suppress(WorkerLostError):
                        worker.ready()
                    continue
                trial = self.scheduler.take(worker.device, self._devices(), previous)
                if trial:
                    self._run(trial, worker)
                    previous = trial.params
                else:
                    self.stopping.wait(POLL_SECONDS)
        except StoppedError:
            pass
        except BaseException as error:
            self.error = self.error or error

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
