"""Opening a sweep that names a model and data: its preflight, and what is stored about it."""

import uuid
from contextlib import suppress
from functools import partial
from typing import Any

from engine.facts import Device
from engine.planning.plans import Planner
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine.fingerprint import TrainingCheck
from orchestrator.runners.engine.preflight import Preflight, largest_sample, run_preflight
from orchestrator.runners.interface import Opening
from orchestrator.spec.space import corners
from orchestrator.store import identity
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import SweepInfo
from orchestrator.store.store import FORMAT, Store
from orchestrator.workers.interface import Pool, Worker, WorkerLostError

_PREFLIGHT_TRIES = 3


def checked_preflight(opening: Opening) -> Preflight:
    preflight = _preflight(opening)
    preflight.refuse_missing_weights()
    preflight.refuse_unfit_metrics(opening.metrics)
    return preflight


def _preflight(opening: Opening) -> Preflight:
    pool = opening.pool
    reporter = opening.reporter
    earlier = opening.resumed if opening.resumed and opening.resumed.data_digest else None

    def try_once() -> Preflight:
        worker = pool.first(lambda: reporter.notify("Waiting for a worker to join the cluster"))
        peers = partial(_started, pool)
        store = opening.store
        return run_preflight(opening.spec, worker, store.cache, reporter, store=store, earlier=earlier, peers=peers)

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


def sweep_info(preflight: Preflight, opening: Opening) -> SweepInfo:
    earlier = opening.resumed
    spec = preflight.spec
    first = spec.trial({"model.name": spec.space.extremes("model.name")[0]} | preflight.wording.settings)
    sample = earlier.data_sample if earlier else largest_sample(spec)
    revision = spec.model.revision
    if earlier and revision in earlier.revisions.values():
        revision = earlier.settings["model.revision"]  # the commit that it was resolved to
    retain_digest = earlier.retain_digest if earlier else None
    if preflight.retain:
        retain_digest = preflight.retain.file.digest
    return SweepInfo(
        id=earlier.id if earlier else uuid.uuid4().hex,
        name=spec.name,
        objectives=spec.search.objectives,
        settings=identity.learned_settings(preflight.resolve(first)) | {"model.revision": revision},
        swept=list(spec.space.keys),
        precision=preflight.precision,
        eval_cutoff_len=preflight.eval_cutoff,
        revisions={name: found.facts.revision for name, found in preflight.models.items()},
        data_commits=opening.commits,
        contents={
            name: identity.content_of(spec.trial({key: name}).flat()[key]) or ""
            for key in identity.FOLDER_KEYS
            if key in spec.space.keys
            for name in filter(None, spec.space.extremes(key))
        }
        | {f"data.mix.{name}": f"digest {source.digest[:12]}" for name, source in preflight.mix.sources.items()}
        | {
            f"the data in prompt {wording.key}": f"digest {one.prepared(sample).digest[:12]}"
            for wording, one in preflight.reworded.items()
        },
        data_digest=preflight.prepared(sample).digest,
        data_sample=sample,
        made_in_format=earlier.made_in_format if earlier else FORMAT,
        held_out_digest=preflight.held_out and preflight.held_out.digest,
        reworded_digests={one.wording.key: one.held_out.digest for one in preflight.reworded.values() if one.held_out},
        split_wordings=preflight.split.wordings or (),
        held_out_overlap=preflight.all_data.eval_overlap,
        held_out_is_capped=preflight.all_data.eval_is_capped,
        held_out_recalled=preflight.all_data.eval_recalled,
        retain_digest=retain_digest,
        locations=identity.data_locations(spec),
        day=preflight.day,
        execution=earlier.execution if earlier else {},
        metric_revisions={metric.name: metric.revision for metric in opening.metrics if metric.revision},
        judge=spec.judge,
        modules=spec.modules,
        origin=spec.origin,
        tracking_uri=opening.tracking.address,
        experiment=opening.tracking.experiment_name,
    )


def refuse_other_training(preflight: Preflight, earlier: SweepInfo, store: Store, worker: Worker) -> None:
    stored = StoredSweep(earlier.name, store)
    checks = {one.wording: TrainingCheck(stored, one.held_out, worker) for one in preflight.in_each_wording}
    for trial in read_trials(store, earlier.name):
        config = preflight.current_config(trial, earlier.execution)
        if trial.state == "failed" or not config:
            continue
        difference = checks[preflight.of(config).wording].difference(trial, config, preflight.train_file(config))
        if difference:
            raise identity.incomparable(earlier, [f"trial {trial.number} would not run as it did: {difference}"])


def one_plan(preflight: Preflight) -> dict[str, Any]:
    """Return the execution settings of the costliest configuration, for all to use if memory or speed ranks them."""
    spec = preflight.spec
    if not any(objective.metric.is_resource for objective in spec.search.objectives):
        return {}
    batches = []
    split = []
    kinds = []
    for params in corners(spec.space):
        config = preflight.resolve(spec.trial(params), {"execution.compile": "none"})
        work = preflight.workload(config)
        batches.append(config.train.batch_size)
        choice = Planner(work, preflight.device).next_plan()
        if choice and choice.fits:
            kinds.append(choice.plan.checkpointing)
            size = work.examples_that_fit(choice.plan)
            if size < config.train.batch_size:
                split.append(size)
    return {
        "execution.micro_batch_size": min(split, default=max(batches)),
        "execution.checkpointing": max(kinds, key=("none", "recompute", "offload").index, default="none"),
        "execution.compile": "none",
    }
