"""Creating a sweep, taking an existing one up again, or setting it aside."""

import shutil
from pathlib import Path
from typing import get_args

from engine.errors import InputError
from orchestrator.evaluation.training_data import keep_split
from orchestrator.results.commands import Sequel
from orchestrator.results.held_out import reworded_file
from orchestrator.runners.interface import OpenSweep
from orchestrator.spec.schema import Spec
from orchestrator.store.inputs import Inputs, inputs_in, use_of
from orchestrator.store.ledger import copy_study, delete_study
from orchestrator.store.records import SweepInfo
from orchestrator.store.store import HELD_OUT, Store
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.experiments import rename_experiment


def _parent_of(spec: Spec, store: Store) -> str | None:
    """Return the sweep that `final` or a piece of advice made this one from, or else the last that it learns from."""
    if spec.origin.final_of:
        return spec.origin.final_of.sweep
    stem, _, suffix = spec.name.rpartition("-")
    if suffix in get_args(Sequel) and stem in store.names():
        return stem
    return spec.search.learn_from[-1] if spec.search.learn_from else None


def save_sweep(opened: OpenSweep, earlier: SweepInfo | None, spec: Spec, store: Store) -> None:
    info = opened.info
    info.parent = _parent_of(spec, store)
    if earlier:
        info.swept = list(dict.fromkeys(earlier.swept + info.swept))
        info.revisions = earlier.revisions | info.revisions
        info.contents = earlier.contents | info.contents
        info.reworded_digests = earlier.reworded_digests | info.reworded_digests
        info.seconds = earlier.seconds
    else:
        # Whatever has this name is left from a restart or a removal that was cut short.
        delete_study(store, info.name)
        shutil.rmtree(store.sweep(info.name), ignore_errors=True)
        store.sweep(info.name).mkdir(parents=True)
        if opened.split:
            keep_split(store, info.name, opened.split)
    is_new_data = not earlier or earlier.held_out_digest != info.held_out_digest
    if opened.held_out and is_new_data:  # `export` scores it again
        shutil.copyfile(Path(opened.held_out.path), store.sweep(info.name) / HELD_OUT)
    for file in opened.reworded:
        shutil.copyfile(file.path, reworded_file(store.sweep(info.name), file.digest))
    store.save(info)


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
