"""Opening a sweep: its lock, its workers, its preflight and its line to MLflow."""

import shutil
from collections.abc import Sequence

from engine.errors import InputError
from orchestrator.report.progress import Progress
from orchestrator.search.objectives import load_metrics
from orchestrator.spec.schema import Spec
from orchestrator.store.inputs import Inputs, inputs_in, use_of
from orchestrator.store.records import SweepInfo
from orchestrator.store.store import Store
from orchestrator.sweep import resume
from orchestrator.sweep.agenda import Agenda
from orchestrator.sweep.closing import Closing
from orchestrator.sweep.confirming import confirm
from orchestrator.sweep.earlier import read_lessons
from orchestrator.sweep.loop import Loop
from orchestrator.sweep.preflight import Preflight, run_preflight
from orchestrator.sweep.stored import StoredSweep
from orchestrator.sweep.tracking import try_server, writing
from orchestrator.tracking.connection import Tracking, default_uri
from orchestrator.tracking.runs import experiment_tags
from orchestrator.workers.interface import Pool, WorkerLostError
from orchestrator.workers.local import LocalPool

_PREFLIGHT_TRIES = 3


def run_sweep(
    spec: Spec,
    store: Store,
    progress: Progress,
    devices: Sequence[str] = (),
    cluster: str | None = None,
    hardware: str | None = None,
    restart: bool = False,
    retry_failed: bool = False,
) -> None:
    tracking = Tracking(store, default_uri(spec.tracking.uri))
    metrics = load_metrics(spec.search.objectives, spec.modules)
    store.refuse_taken_folder(spec.name)
    lessons = read_lessons(spec, store)
    with store.own(spec.name), _pool(store, spec.name, devices, cluster, progress) as pool:
        earlier = store.find(spec.name)
        if earlier and earlier.tracking_uri and not restart and not default_uri(spec.tracking.uri):
            tracking = Tracking(store, earlier.tracking_uri)
            progress.note(f"Tracking at {tracking.address}, as this sweep did before")
        try_server(tracking, spec.name)
        preflight = _preflight(spec, pool, store, progress, None if restart else earlier)
        preflight.refuse_missing_weights()
        preflight.refuse_failing_metrics(metrics)
        closing = Closing(preflight, metrics, progress)
        for worker in pool.workers() if devices else ():
            worker.ready()  # a device that does not exist is bad input
        if restart and earlier:
            inputs = [Inputs(spec.name, spec), *inputs_in(store, apart_from=spec.name)]
            if use := use_of(store.sweep(spec.name), inputs):
                raise InputError(f"--restart would move {use} away. Use another name instead (--set name=NEW)")
            progress.note(f"The old sweep is now called {resume.set_aside(earlier, store, tracking)}")
            earlier = None
        info = resume.settle(preflight, store, tracking, earlier)
        for notice in (*preflight.notices(), *closing.notices()):
            progress.note(notice)
        with writing(tracking, info.name, experiment_tags(info), progress) as writer:
            agenda = Agenda(info, store, writer, preflight, progress, lessons)
            if retry_failed:
                agenda.retry_failed()
            context = agenda.context(metrics, hardware)
            Loop(agenda, pool, context).run()
            closing.run(info, agenda.trials, store, pool, writer)
        if spec.search.confirm:
            confirm(StoredSweep(spec, store), info, context, pool)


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
