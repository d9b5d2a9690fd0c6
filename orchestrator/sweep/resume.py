"""Creating a sweep, taking an existing one up again, or setting it aside."""

import shutil
import uuid
from pathlib import Path
from typing import Any, get_args

from engine.errors import InputError
from engine.planning.plans import Planner
from orchestrator.results.commands import Sequel
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.command.runner import CommandRunner
from orchestrator.runners.engine.fingerprint import TrainingCheck
from orchestrator.runners.engine.preflight import Preflight, largest_sample
from orchestrator.spec.schema import Spec
from orchestrator.spec.secrets import masked_settings
from orchestrator.spec.space import corners
from orchestrator.store import identity
from orchestrator.store.inputs import Inputs, inputs_in, use_of
from orchestrator.store.ledger import copy_study, delete_study, read_trials
from orchestrator.store.records import SweepInfo
from orchestrator.store.store import FORMAT, HELD_OUT, Store
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.experiments import rename_experiment
from orchestrator.workers.interface import Worker


def _info_of(preflight: Preflight, tracking: Tracking, earlier: SweepInfo | None, commits: dict[str, str]) -> SweepInfo:
    spec = preflight.spec
    first = spec.trial({"model.name": spec.space.extremes("model.name")[0]})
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
        data_commits=commits,
        contents={
            name: identity.content_of(spec.trial({key: name}).flat()[key]) or ""
            for key in identity.FOLDER_KEYS
            if key in spec.space.keys
            for name in filter(None, spec.space.extremes(key))
        }
        | {f"data.mix.{name}": f"digest {source.digest[:12]}" for name, source in preflight.mix.sources.items()},
        data_digest=preflight.prepared(sample).digest,
        data_sample=sample,
        made_in_format=earlier.made_in_format if earlier else FORMAT,
        exact_split=earlier.exact_split if earlier else False,
        held_out_digest=preflight.held_out and preflight.held_out.digest,
        held_out_overlap=preflight.all_data.eval_overlap,
        held_out_is_capped=preflight.all_data.eval_is_capped,
        retain_digest=retain_digest,
        locations=identity.data_locations(spec),
        day=preflight.day,
        execution=earlier.execution if earlier else _one_plan(preflight),
        judge=spec.judge,
        modules=spec.modules,
        origin=spec.origin,
        tracking_uri=tracking.address,
        experiment=tracking.experiment_name,
    )


def create_or_resume(
    preflight: Preflight,
    store: Store,
    tracking: Tracking,
    earlier: SweepInfo | None,
    commits: dict[str, str],
    worker: Worker,
) -> SweepInfo:
    """Save what today's spec says, unless that would make an earlier run's trials incomparable."""
    info = _info_of(preflight, tracking, earlier, commits)
    if earlier:
        identity.refuse_changes(earlier, info)
        _refuse_other_training(preflight, earlier, store, worker)
    return _saved(info, earlier, preflight.spec, preflight, store)


def create_or_resume_command(
    runner: CommandRunner, store: Store, tracking: Tracking, earlier: SweepInfo | None, commits: dict[str, str]
) -> SweepInfo:
    """Do as `create_or_resume`, but let the command be corrected for as long as no trial has succeeded."""
    spec = runner.spec
    settings = identity.learned_settings(runner.configure({}))
    if runner.preflight:
        info = _info_of(runner.preflight, tracking, earlier, commits)
        info.settings = settings | {"model.revision": info.settings["model.revision"]}
    else:
        info = SweepInfo(
            id=earlier.id if earlier else uuid.uuid4().hex,
            name=spec.name,
            objectives=spec.search.objectives,
            settings=settings,
            swept=list(spec.space.keys),
            made_in_format=FORMAT,
            origin=spec.origin,
            tracking_uri=tracking.address,
            experiment=tracking.experiment_name,
        )
    if earlier:
        earlier.settings = masked_settings(earlier.settings, earlier.swept)  # an earlier release knew fewer secrets
        has_results = any(
            trial.rungs or trial.state in ("complete", "pruned") for trial in read_trials(store, spec.name)
        )
        directions = [[objective.direction for objective in one.objectives] for one in (earlier, info)]
        if has_results or "command.run" not in earlier.settings or directions[0] != directions[1]:
            identity.refuse_changes(earlier, info)
    return _saved(info, earlier, spec, runner.preflight, store)


def _parent_of(spec: Spec, store: Store) -> str | None:
    """Return the sweep that `final` or a piece of advice made this one from, or else the last that it learns from."""
    if spec.origin.final_of:
        return spec.origin.final_of.sweep
    stem, _, suffix = spec.name.rpartition("-")
    if suffix in get_args(Sequel) and stem in store.names():
        return stem
    return spec.search.learn_from[-1] if spec.search.learn_from else None


def _saved(
    info: SweepInfo, earlier: SweepInfo | None, spec: Spec, preflight: Preflight | None, store: Store
) -> SweepInfo:
    info.parent = _parent_of(spec, store)
    if earlier:
        info.swept = list(dict.fromkeys(earlier.swept + info.swept))
        info.revisions = earlier.revisions | info.revisions
        info.contents = earlier.contents | info.contents
        info.seconds = earlier.seconds
    else:
        # Whatever has this name is left from a restart or a removal that was cut short.
        delete_study(store, info.name)
        shutil.rmtree(store.sweep(info.name), ignore_errors=True)
        store.sweep(info.name).mkdir(parents=True)
    is_new_data = not earlier or earlier.held_out_digest != info.held_out_digest
    if preflight and preflight.held_out and is_new_data:  # `export` scores it again
        shutil.copyfile(Path(preflight.held_out.path), store.sweep(info.name) / HELD_OUT)
    store.save(info)
    return info


def _refuse_other_training(preflight: Preflight, earlier: SweepInfo, store: Store, worker: Worker) -> None:
    check = TrainingCheck(StoredSweep(earlier.name, store), preflight.held_out, worker)
    for trial in read_trials(store, earlier.name):
        config = preflight.current_config(trial, earlier.execution)
        if trial.state == "failed" or not config:
            continue
        difference = check.difference(trial, config, preflight.train_file(config))
        if difference:
            raise identity.incomparable(earlier, [f"trial {trial.number} would not run as it did: {difference}"])


def _one_plan(preflight: Preflight) -> dict[str, Any]:
    """Where memory or speed ranks trials, all of them run as the costliest has to."""
    spec = preflight.spec
    if spec.is_command or not any(objective.metric.is_resource for objective in spec.search.objectives):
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


def set_aside(info: SweepInfo, spec: Spec, store: Store, tracking: Tracking) -> str:
    """Rename a sweep to make way for `spec`, and return its new name. Each step can be repeated after a crash."""
    inputs = [Inputs(spec.name, spec), *inputs_in(store, apart_from=spec.name)]
    use = use_of(store.sweep(info.name), inputs)
    if use:
        raise InputError(f"--restart would move {use} away. Use another name instead (--set name=NEW)")
    rename_experiment(tracking, info)
    copy_study(store, info.name, info.aside)
    store.sweep(info.name).rename(store.sweep(info.aside))
    return info.aside
