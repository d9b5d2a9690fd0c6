"""Opening a sweep: its lock, its workers, its preflight and its line to MLflow."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from engine.errors import InputError
from engine.facts import Device
from orchestrator.base.reporter import Reporter
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.command.runner import CommandRunner
from orchestrator.runners.engine.final_evaluation import FinalEvaluation
from orchestrator.runners.engine.preflight import Preflight, run_preflight
from orchestrator.runners.engine.runner import EngineRunner
from orchestrator.runners.interface import TrialRunner
from orchestrator.search.warm_start import read_prior_sweeps
from orchestrator.spec.objectives import load_metrics
from orchestrator.spec.schema import Spec
from orchestrator.store.data_sets import find_commits, pinned
from orchestrator.store.records import SweepInfo
from orchestrator.store.store import Store
from orchestrator.sweep.budget import refuse_too_few_trials
from orchestrator.sweep.loop import Loop
from orchestrator.sweep.replay import confirm
from orchestrator.sweep.resume import create_or_resume, create_or_resume_command, set_aside
from orchestrator.sweep.scheduler import TrialScheduler
from orchestrator.sweep.steering import stoppable
from orchestrator.tracking.connection import Tracking, default_uri
from orchestrator.tracking.runs import experiment_tags
from orchestrator.tracking.writer import try_server, writing
from orchestrator.workers import local_pool
from orchestrator.workers.interface import Pool, WorkerLostError

_PREFLIGHT_TRIES = 3


def run_sweep(
    spec: Spec,
    store: Store,
    reporter: Reporter,
    *,
    devices: Sequence[str] = (),
    cluster: str | None = None,
    hardware: str | None = None,
    restart: bool = False,
    retry_failed: bool = False,
    samples: bool = False,
) -> None:
    """With `samples`, the winner answers a few held-out prompts even if no objective needs answers."""
    tracking = Tracking(store, default_uri(spec.tracking.uri), spec.tracking.experiment)
    metrics = load_metrics(spec.search.objectives, spec.modules, spec.judge, store.cache)
    store.refuse_taken_folder(spec.name)
    prior = read_prior_sweeps(spec, store)
    with store.own(spec.name), stoppable(store, spec.name), _pool(store, spec, devices, cluster, reporter) as pool:
        earlier = store.find(spec.name)
        if earlier and earlier.tracking_uri and not restart and not default_uri(spec.tracking.uri):
            tracking = Tracking(store, earlier.tracking_uri, spec.tracking.experiment)
            reporter.say(f"Tracking at {tracking.address}, as this sweep did before")
        try_server(tracking, spec.name)

        # Everything that can refuse the spec comes before anything is changed.
        if restart or not earlier:
            refuse_too_few_trials(spec)
        commits = find_commits(spec.data, earlier.data_commits if earlier and not restart else {}, reporter.notify)
        spec = pinned(spec, commits)
        preflight = final_evaluation = None
        if spec.names_model:
            preflight = _preflight(
                spec, pool, store, reporter, earlier if earlier and earlier.data_digest and not restart else None
            )
            preflight.refuse_missing_weights()
            preflight.refuse_unfit_metrics(metrics)
            final_evaluation = FinalEvaluation(preflight, metrics, reporter, samples=samples)
        command = CommandRunner(spec, reporter, preflight, hardware) if spec.is_command else None
        if devices:
            for worker in pool.workers():
                worker.ready()  # a device that does not exist is bad input

        if restart and earlier:
            reporter.say(f"The old sweep is now called {set_aside(earlier, spec, store, tracking)}")
            earlier = None
        try_server(tracking, spec.name, create=True)
        runner: TrialRunner
        if command:
            info = create_or_resume_command(command, store, tracking, earlier, commits)
            runner = command
            notices = [*spec.notices]
        else:
            assert preflight
            info = create_or_resume(preflight, store, tracking, earlier, commits, pool.first())
            runner = EngineRunner(preflight, reporter, metrics=metrics, hardware=hardware, execution=info.execution)
            notices = [*preflight.notices()]
        for notice in (*notices, *(final_evaluation.notices() if final_evaluation else ())):
            reporter.say(notice)

        with writing(tracking, info.name, experiment_tags(info), reporter) as writer:
            scheduler = TrialScheduler(
                spec=spec,
                info=info,
                store=store,
                runner=runner,
                writer=writer,
                reporter=reporter,
                prior=prior,
                retry_failed=retry_failed,
            )
            Loop(scheduler, runner, pool, reporter).run()
            scheduler.close()
            if final_evaluation:
                final_evaluation.run(info, scheduler.trials, store, pool, writer)
        if spec.search.confirm:
            confirm(StoredSweep(spec, store), spec.search.confirm, runner, pool, reporter)


def _pool(store: Store, spec: Spec, devices: Sequence[str], cluster: str | None, reporter: Reporter) -> Pool:
    shutil.rmtree(store.scratch(spec.name), ignore_errors=True)
    if cluster and devices:
        raise InputError("--devices is for this machine, and --cluster for others; give one of them")
    if cluster is not None:
        from orchestrator.workers.dask.pool import ClusterPool

        return ClusterPool(cluster, reporter.notify)
    return local_pool.LocalPool(devices, store.scratch(spec.name), store.cache, spec.devices, reporter.notify)


def _preflight(spec: Spec, pool: Pool, store: Store, reporter: Reporter, earlier: SweepInfo | None) -> Preflight:
    def try_once() -> Preflight:
        worker = pool.first(lambda: reporter.notify("Waiting for a worker to join the cluster"))
        return run_preflight(spec, worker, store.cache, reporter, earlier=earlier, peers=partial(_started, pool))

    for _ in range(_PREFLIGHT_TRIES - 1):
        with suppress(WorkerLostError):
            return try_once()
    return try_once()


def _started(pool: Pool) -> list[Device]:
    """Start every worker that there is now, and return the devices of those that do start."""
    workers = pool.workers()
    for worker in workers:
        with suppress(WorkerLostError):
            worker.launch()
    devices = []
    for worker in workers:
        with suppress(WorkerLostError):
            devices.append(worker.ready())
    return devices
