"""Opening a sweep: its lock, its workers, its runner and its connection to MLflow."""

import shutil
from collections.abc import Sequence
from functools import partial

from engine.errors import InputError
from orchestrator.base.reporter import Reporter
from orchestrator.report.live import LiveSweep, until_the_end
from orchestrator.report.progress import SweepProgress
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.interface import Opening
from orchestrator.runners.kinds import kind_of
from orchestrator.search.warm_start import read_prior_sweeps
from orchestrator.spec.objectives import load_metrics
from orchestrator.spec.schema import Spec
from orchestrator.store.data_sets import find_commits, pinned
from orchestrator.store.status import retire_status, save_status
from orchestrator.store.store import Store
from orchestrator.sweep.budget import refuse_too_few_trials
from orchestrator.sweep.loop import Loop
from orchestrator.sweep.replay import confirm
from orchestrator.sweep.resume import save_sweep, set_aside
from orchestrator.sweep.scheduler import TrialScheduler
from orchestrator.sweep.steering import stoppable
from orchestrator.tracking.connection import Tracking, default_uri
from orchestrator.tracking.runs import experiment_tags
from orchestrator.tracking.writer import try_server, writing
from orchestrator.workers import local_pool
from orchestrator.workers.interface import Pool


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
    """Run or resume a sweep.

    With `samples`, the winner answers a few held-out prompts even if no objective needs answers.
    """
    tracking = Tracking(store, default_uri(spec.tracking.uri), spec.tracking.experiment)
    tracking.refuse_unusable()
    metrics = load_metrics(spec.search.objectives, spec.modules, spec.judge, store.cache)
    store.refuse_taken_folder(spec.name)
    prior = read_prior_sweeps(spec, store)
    with store.own(spec.name), stoppable(store, spec.name), _pool(store, spec, devices, cluster, reporter) as pool:
        retire_status(store, spec.name)
        earlier = store.find(spec.name)
        if earlier and earlier.tracking_uri and not restart and not default_uri(spec.tracking.uri):
            tracking = Tracking(store, earlier.tracking_uri, spec.tracking.experiment)
            reporter.say(f"Tracking at {tracking.address}, as this sweep did before")
        try_server(tracking, spec.name)

        # Everything that can refuse the spec comes before anything is changed.
        resumed = None if restart else earlier
        if not resumed:
            refuse_too_few_trials(spec)
        commits = find_commits(spec.data, resumed.data_commits if resumed else {}, reporter.notify)
        spec = pinned(spec, commits)
        opening = Opening(
            spec=spec,
            resumed=resumed,
            store=store,
            pool=pool,
            tracking=tracking,
            reporter=reporter,
            commits=commits,
            metrics=metrics,
            hardware=hardware,
            samples=samples,
        )
        opened = kind_of(spec).open(opening)
        if devices:
            for worker in pool.workers():
                worker.ready()  # a device that does not exist is bad input

        if restart and earlier:
            reporter.say(f"The old sweep is now called {set_aside(earlier, spec, store, tracking)}")
        try_server(tracking, spec.name, create=True)
        save_sweep(opened, resumed, spec, store)
        for notice in opened.notices:
            reporter.say(notice)

        info = opened.info
        runner = opened.runner
        progress = SweepProgress(reporter, info.objectives, on_status=partial(save_status, store, info.name))
        with writing(tracking, info.name, experiment_tags(info), reporter) as writer, until_the_end(progress):
            scheduler = TrialScheduler(
                spec=spec,
                info=info,
                store=store,
                runner=runner,
                writer=writer,
                reporter=reporter,
                progress=progress,
                prior=prior,
                retry_failed=retry_failed,
            )
            writer.keep_announcing(LiveSweep(tracking, info, progress, reporter))
            Loop(scheduler, runner, pool, reporter).run()
            scheduler.close()
            if spec.search.confirm:
                writer.catch_up()
                confirm(StoredSweep(spec, store), spec.search.confirm, runner, pool, progress, reporter)
            if opened.score_winner:  # only now, since new seeds can change the winner
                progress.score_winner()
                opened.score_winner(info, scheduler.trials, store, pool, writer)


def _pool(store: Store, spec: Spec, devices: Sequence[str], cluster: str | None, reporter: Reporter) -> Pool:
    shutil.rmtree(store.scratch(spec.name), ignore_errors=True)
    if cluster and devices:
        raise InputError("--devices is for this machine, and --cluster for others; give one of them")
    if cluster is not None:
        from orchestrator.workers.dask.pool import ClusterPool

        return ClusterPool(cluster, reporter.notify)
    scratch = store.scratch(spec.name)
    return local_pool.LocalPool(
        devices, scratch, store.cache, spec.devices, reporter.notify, only_commands=not spec.names_model
    )
