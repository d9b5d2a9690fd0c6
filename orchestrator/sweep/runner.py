"""The sweep loop: one thread for each worker takes the next trial, runs it and records it."""

import contextlib
import shutil
import threading
import time
from collections.abc import Sequence
from typing import Any

from engine.errors import InputError
from engine.facts import Device
from engine.units import parse_seconds
from orchestrator.report.progress import Progress
from orchestrator.search.futility import is_futile
from orchestrator.search.objectives import Metric, load_metrics
from orchestrator.search.pruning import choose_pruner
from orchestrator.search.sampling import Sampler
from orchestrator.spec.schema import Spec
from orchestrator.store.identity import config_digest
from orchestrator.store.ledger import Ledger
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.sweep import resume
from orchestrator.sweep.attempts import Context, TrialRun
from orchestrator.sweep.events import Recorder
from orchestrator.sweep.placement import Placement
from orchestrator.sweep.preflight import Preflight, run_preflight
from orchestrator.sweep.tracking import try_server, writing
from orchestrator.tracking.connection import Tracking, default_uri
from orchestrator.tracking.runs import experiment_tags
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import POLL_SECONDS, Pool, StoppedError, Worker, WorkerLostError
from orchestrator.workers.local import LocalPool

_INTERRUPT_PATIENCE_SECONDS = 4
_PREFLIGHT_TRIES = 3


def run_sweep(
    spec: Spec,
    store: Store,
    progress: Progress,
    devices: Sequence[str] = (),
    cluster: str | None = None,
    hardware: str | None = None,
    restart: bool = False,
) -> None:
    tracking = Tracking(store, default_uri(spec.tracking.uri))
    metrics = load_metrics(spec.search.objectives, spec.folder)
    with store.own(spec.name), _pool(store, spec.name, devices, cluster, progress) as pool:
        earlier = store.find(spec.name)
        if earlier and earlier.tracking_uri and not restart and not default_uri(spec.tracking.uri):
            tracking = Tracking(store, earlier.tracking_uri)
            progress.note(f"Tracking at {tracking.address}, as this sweep did before")
        try_server(tracking, spec.name)
        preflight = _preflight(spec, pool, store, progress, None if restart else earlier)
        preflight.refuse_missing_weights()
        for worker in pool.workers() if devices else ():
            worker.ready()  # a device that does not exist is bad input
        if restart and earlier:
            progress.note(f"The old sweep is now called {resume.set_aside(earlier, store, tracking)}")
            earlier = None
        info = resume.settle(preflight, store, tracking, earlier)
        for notice in preflight.notices():
            progress.note(notice)
        with writing(tracking, info.name, experiment_tags(info), progress) as writer:
            _Sweep(info, store, pool, writer, preflight, progress, metrics, hardware).run()


def _pool(store: Store, name: str, devices: Sequence[str], cluster: str | None, progress: Progress) -> Pool:
    shutil.rmtree(store.scratch(name), ignore_errors=True)
    if cluster and devices:
        raise InputError("--devices is for this machine, and --cluster for others; give one of them")
    if cluster is not None:
        from orchestrator.workers.dask.pool import ClusterPool

        return ClusterPool(cluster, progress.note_once)
    return LocalPool(devices, store.scratch(name), store.cache)


def _preflight(spec: Spec, pool: Pool, store: Store, progress: Progress, earlier: SweepInfo | None) -> Preflight:
    tries = 1
    while True:
        worker = pool.first(lambda: progress.note_once("Waiting for a worker to join the cluster"))
        try:
            return run_preflight(spec, worker, store.cache, progress, earlier)
        except WorkerLostError:
            if (tries := tries + 1) > _PREFLIGHT_TRIES:
                raise


class _Sweep:
    def __init__(
        self,
        info: SweepInfo,
        store: Store,
        pool: Pool,
        writer: Writer,
        preflight: Preflight,
        progress: Progress,
        metrics: dict[str, Metric],
        hardware: str | None,
    ) -> None:
        self.info, self.store, self.pool, self.writer = info, store, pool, writer
        self.preflight, self.spec, self.progress = preflight, preflight.spec, progress
        self.ledger = Ledger(store, info.name, info.objectives, self.spec.space)
        self.trials = self.ledger.trials
        self.sampler, self.pruner = Sampler(self.spec), choose_pruner(self.spec)
        planned, one_plan = self.spec.trial_count, bool(info.execution)
        self.context = Context(
            preflight, progress, self.trials, metrics, hardware, planned, one_plan, self._save, self._should_prune
        )
        self.lock, self.stopping = threading.RLock(), threading.Event()
        self.threads: dict[Worker, threading.Thread] = {}
        self.workers: list[Worker] = []
        self.waiting: list[Trial] = []
        self.placement = Placement()
        self.in_hand: set[int] = set()
        self.ended_now: list[Trial] = []
        self.proposing = True
        self.error: BaseException | None = None
        self.began = time.monotonic() - info.seconds

    def run(self) -> None:
        self._repair()
        self.progress.sweep_began(self.info, self.trials, self.spec.trial_count)
        try:
            while not self._is_done() and not self.error:
                self.workers = self.pool.workers()
                for worker in self.workers:
                    if worker not in self.threads:
                        worker.stopping = self.stopping
                        self.threads[worker] = threading.Thread(target=self._serve, args=(worker,), daemon=True)
                        self.threads[worker].start()
                if not any(thread.is_alive() for thread in self.threads.values()):
                    self.progress.note_once("Waiting for a worker to join the cluster")
                self.stopping.wait(POLL_SECONDS)
        finally:
            self.stopping.set()
            for thread in self.threads.values():
                thread.join(_INTERRUPT_PATIENCE_SECONDS)
        if self.error:
            raise self.error

    def _repair(self) -> None:
        """We own the sweep, so whatever is unfinished was interrupted."""
        for trial in self.trials:
            recorder = self._recorder(trial)
            if not trial.finished:
                trial.state, trial.config = "interrupted", resume.resumed_config(trial, self.preflight, self.info)
                self.waiting.append(trial)
                continue
            self.sampler.tell(trial)
            if recorder.state != trial.state:
                recorder.end(trial)
            if not self.writer.is_sent(recorder.files):
                self.writer.finish(recorder.files)

    def _recorder(self, trial: Trial) -> Recorder:
        return Recorder(self.store.trial(self.info.name, trial.number))

    def _is_done(self) -> bool:
        with self.lock:
            return not self._has_budget() and not self.waiting and not self.in_hand

    def _has_budget(self) -> bool:
        budget = self.spec.search.time
        if self.proposing and budget and time.monotonic() - self.began > parse_seconds(budget):
            self.progress.note(f"search.time ({budget}) is used up, so no new trial will start")
            self.proposing = False
        # A grid that has changed is done when its points are, however many older trials there are.
        whole_grid = self.spec.search.sampler == "grid" and not self.spec.search.trials
        return self.proposing and (whole_grid or len(self.trials) < self.spec.trial_count)

    def _serve(self, worker: Worker) -> None:
        previous: dict[str, Any] = {}
        try:
            while not worker.gone and not self.stopping.is_set():
                if trial := self._take(worker, previous):
                    self._run(trial, worker)
                    previous = trial.params
                else:
                    self.stopping.wait(POLL_SECONDS)
        except StoppedError:
            pass
        except BaseException as error:
            self.error = self.error or error

    def _take(self, worker: Worker, previous: dict[str, Any]) -> Trial | None:
        if not worker.device:  # offers depend on what it is
            with contextlib.suppress(WorkerLostError):
                worker.ready()
            return None
        with self.lock:
            for trial in list(self.waiting):
                if self.placement.suits(trial, worker.device):
                    self.waiting.remove(trial)
                    self.in_hand.add(trial.number)
                    return trial
                if failure := self.placement.final_failure(trial, self._devices()):
                    trial.state, trial.failure = "failed", failure
                    self._end(trial, self._recorder(trial))
                    self.waiting.remove(trial)
            # A small device must not spend the whole budget on trials for others, before the sampler has any result.
            if not self._has_budget() or len(self.waiting) >= len(self.workers):
                return None
            if not (proposal := self.sampler.propose(self.trials, previous)):
                self.proposing = False
                return None
            config = self.preflight.resolve(self.spec.trial(proposal.params), self.info.execution)
            data_digest = self.preflight.prepared(config.data.max_train_examples).digest
            trial = Trial(
                number=len(self.trials),
                params=proposal.params,
                start_with=proposal.start_with,
                draw=proposal.draw,
                config=config,
                config_digest=config_digest(config, data_digest),
                data_digest=data_digest,
            )
            self.ledger.add(trial)
            self.in_hand.add(trial.number)
            return trial

    def _devices(self) -> list[Device | None]:
        return [worker.device for worker in self.workers if not worker.gone]

    def _run(self, trial: Trial, worker: Worker) -> None:
        info, recorder = self.info, self._recorder(trial)
        self.progress.trial_taken(trial)
        recorder.begin(trial, info.name, info.id, f"{info.id}-{trial.number}", info.objectives)
        if self.placement.was_refused(trial):
            recorder.tag({"failure.predicted": False})
            (recorder.files.artifacts / "traceback.txt").unlink(missing_ok=True)
        self.writer.follow(recorder.files)
        try:
            TrialRun(trial, recorder, worker, self.context).run()
        except BaseException:
            worker.stop()
            trial.state, trial.failure = "interrupted", None
            with contextlib.suppress(Exception):  # with a full disk, the next start does this
                self._record(trial, recorder)
            raise
        with self.lock:
            mode = trial.failure and trial.failure.mode
            if self.placement.refused(trial, worker.device) and not self.placement.final_failure(
                trial, self._devices()
            ):
                self.progress.note(f"Trial {trial.number}: {mode} on {worker.name}; offering it to another device")
                trial.state, trial.failure = "interrupted", None
            self._end(trial, recorder)
            self.in_hand.remove(trial.number)

    def _end(self, trial: Trial, recorder: Recorder) -> None:
        self._record(trial, recorder)
        if not trial.finished:
            return self.waiting.append(trial)
        self.sampler.tell(trial)
        self.ended_now.append(trial)
        nothing_ran = not any(other.state in ("complete", "pruned") for other in self.trials)
        if self._has_budget() and nothing_ran and is_futile(self.ended_now, self.spec.space.keys):
            self.progress.note("Stopping early: every trial fails for one reason, which no swept setting affects")
            self.proposing = False

    def _record(self, trial: Trial, recorder: Recorder) -> None:
        """The adapter is in place by now. Optuna comes next, and MLflow last."""
        with self.lock:
            self.ledger.save(trial)
            recorder.end(trial)
            self.writer.finish(recorder.files)
            self.info.seconds = time.monotonic() - self.began
            self.store.save(self.info)
            self.progress.trial_ended(trial)

    def _save(self, trial: Trial) -> None:
        with self.lock:
            self.ledger.save(trial)

    def _should_prune(self, trial: Trial) -> bool:
        with self.lock:
            return bool(self.pruner and self.pruner(trial, self.trials))
