"""Creating a sweep, taking an existing one up again, or setting it aside."""

import shutil
import uuid
from pathlib import Path
from typing import Any

from engine.config import TrialConfig
from engine.data.split import READING
from engine.planning.adapted import ADAPTING
from engine.planning.plans import Planner
from orchestrator.spec.corners import corners
from orchestrator.store import identity
from orchestrator.store.ledger import copy_study, delete_study, read_trials
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.sweep.preflight import Preflight, largest_sample
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.runs import SWEEP_TAG

HELD_OUT = "held_out.jsonl"


def settle(preflight: Preflight, store: Store, tracking: Tracking, earlier: SweepInfo | None) -> SweepInfo:
    """Saves what today's spec says, unless that would make an earlier run's trials incomparable."""
    spec = preflight.spec
    first = spec.trial({"model.name": spec.space.extremes("model.name")[0]})
    sample = earlier.data_sample if earlier else largest_sample(spec)
    revision = spec.model.revision
    if earlier and revision in earlier.revisions.values():
        revision = earlier.settings["model.revision"]  # the commit that it was resolved to
    info = SweepInfo(
        id=earlier.id if earlier else uuid.uuid4().hex,
        name=spec.name,
        objectives=spec.search.objectives,
        settings=identity.learned_settings(preflight.resolve(first)) | {"model.revision": revision},
        swept=list(spec.space.keys),
        precision=preflight.precision,
        eval_cutoff_len=preflight.eval_cutoff,
        revisions={name: found.facts.revision for name, found in preflight.models.items()},
        contents={
            name: identity.content_of(spec.trial({key: name}).flat()[key]) or ""
            for key in identity.FOLDER_KEYS
            if key in spec.space.keys
            for name in filter(None, spec.space.extremes(key))
        },
        data_digest=preflight.prepared(sample).digest,
        data_sample=sample,
        reading=READING,
        adapting=ADAPTING,
        exact_split=earlier.exact_split if earlier else False,
        held_out_digest=preflight.held_out and preflight.held_out.digest,
        retain_digest=preflight.retain.file.digest if preflight.retain else earlier.retain_digest if earlier else None,
        locations=identity.data_locations(spec),
        rendering=preflight.rendering,
        day=preflight.day,
        execution=earlier.execution if earlier else _one_plan(preflight),
        modules=spec.modules,
        origin=spec.origin,
        tracking_uri=tracking.address,
    )
    if earlier:
        identity.refuse_changes(earlier, info, preflight.data.read_differently(earlier.reading))
        _refuse_other_layers(preflight, earlier, store)
        info.swept = list(dict.fromkeys(earlier.swept + info.swept))
        info.revisions, info.contents = earlier.revisions | info.revisions, earlier.contents | info.contents
        info.seconds = earlier.seconds
    else:
        # Whatever has this name is left from a restart or a removal that was cut short.
        delete_study(store, spec.name)
        shutil.rmtree(store.sweep(spec.name), ignore_errors=True)
        store.sweep(spec.name).mkdir(parents=True)
        if preflight.held_out:  # `export` scores it again
            shutil.copyfile(Path(preflight.held_out.path), store.sweep(spec.name) / HELD_OUT)
    store.save(info)
    return info


def _refuse_other_layers(preflight: Preflight, earlier: SweepInfo, store: Store) -> None:
    for trial in read_trials(store, earlier.name) if earlier.adapting < ADAPTING else ():
        config = (
            trial.config
            if len(preflight.models) > 1
            else trial.config.with_values({"model.name": next(iter(preflight.models))})
        )
        if trial.state != "failed" and (why := preflight.ran_differently(config, earlier.adapting)):
            raise identity.incomparable(earlier, [f"when an earlier release ran trial {trial.number}, {why}"])


def _one_plan(preflight: Preflight) -> dict[str, Any]:
    """Where memory or speed ranks trials, all of them run as the costliest has to."""
    spec = preflight.spec
    if not any(objective.measures_the_plan for objective in spec.search.objectives):
        return {}
    batches, split, kinds = [], [], []
    for params in corners(spec.space):
        config = preflight.resolve(spec.trial(params), {"execution.compile": "none"})
        work = preflight.workload(config)
        batches.append(config.train.batch_size)
        if (choice := Planner(work, preflight.device).next_plan()) and choice.fits:
            kinds.append(choice.plan.checkpointing)
            split += [size] if (size := work.examples_that_fit(choice.plan)) < batches[-1] else []
    return {
        "execution.micro_batch_size": min(split, default=max(batches)),
        "execution.checkpointing": max(kinds, key=("none", "recompute", "offload").index, default="none"),
        "execution.compile": "none",
    }


def resumed_config(trial: Trial, preflight: Preflight, info: SweepInfo) -> TrialConfig | None:
    """Its own settings, with today's paths, limits and execution keys. None if its model has left the space."""
    asked = preflight.spec.trial(trial.params)
    if asked.model.name not in preflight.models:
        return None
    today = preflight.resolve(asked, info.execution)
    if identity.config_digest(today, trial.data_digest) == trial.config_digest:
        return today
    own = trial.config.with_values({key: value for key, value in today.flat().items() if identity.may_change(key)})
    return own if own.model.name in preflight.models else None


def set_aside(info: SweepInfo, store: Store, tracking: Tracking) -> str:
    """Renames a sweep, and returns its new name. Each step can be repeated after a crash."""
    name, aside = info.name, info.aside
    with tracking.errors():
        found = tracking.client.get_experiment_by_name(name)
        # On a team's server, the experiment may by now be someone else's too.
        if found and found.lifecycle_stage == "active" and info.id in found.tags.get(SWEEP_TAG, ""):
            tracking.client.rename_experiment(found.experiment_id, aside)
    copy_study(store, name, aside)
    store.sweep(name).rename(store.sweep(aside))
    return aside
