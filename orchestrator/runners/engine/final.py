"""`final` for our engine: the spec that trains a sweep's winning settings on all of its training data."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.config import TrialConfig
from engine.data.sources import files_of
from engine.units import format_seconds
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.training_data import find_training_data
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine.preflight import run_preflight
from orchestrator.runners.interface import Finalizing
from orchestrator.spec.loading import read_spec
from orchestrator.spec.paths import keeping_options
from orchestrator.spec.schema import SearchConfig, Spec
from orchestrator.spec.writing import dump_trial
from orchestrator.store.records import Trial
from orchestrator.workers.local_pool import temporary_pool

_LENGTH_KEYS = {"train.steps", "train.epochs"}
# The best learning rate falls by about the cube root of a run's length, so this much longer matters.
_FAR_LONGER = 3
_NOTHING_HELD_OUT = {
    "data.eval": "none",
    "data.max_train_examples": None,
    "train.eval_every": None,
    "generation.examples": None,
}


def engine_final(finalizing: Finalizing) -> Spec:
    stored = finalizing.stored
    trial = finalizing.trial
    given = finalizing.given
    name = finalizing.name
    reporter = finalizing.reporter
    config = trial.config.with_values(stored.locations() | _NOTHING_HELD_OUT)
    before = config.flat()
    changes = finalizing.tracking | {key: keeping_options(value, before.get(key)) for key, value in given.items()}
    if "model.name" in changes and not Path(before["model.name"]).is_absolute():
        changes.setdefault("model.revision", None)  # it was a commit of the other model
    read = partial(read_spec, dump_trial(config, name), stored.folder / f"{name}.yaml")
    spec = read(changes)
    examples = _count_examples(stored, spec, finalizing.device, reporter)
    if not given.keys() & _LENGTH_KEYS and spec.train.total_steps(examples) * spec.train.batch_size < examples:
        spec = read(changes | {"train.epochs": 1})

    # The objectives rank nothing here, but they are what `data.test` and `evaluate` score.
    scored = [metric.name for metric in stored.trusted_metrics(reporter.notify)]
    objectives = [
        o for o in stored.objectives if o.name in scored or not (o.metric.is_generated or o.metric.is_resource)
    ]
    objectives = [o for o in objectives if o.name != "retain_loss" or spec.data.retain]
    reporter.say(_announcement(trial, spec, examples))
    for remark in _remarks(trial, spec, examples, given):
        reporter.notify(remark)
    with TemporaryDirectory() as scratch:
        if "data.train" not in given and not find_training_data(
            stored, trial, [stored.locations()], Path(scratch), reporter
        ):
            reporter.notify("The data has changed or moved since the sweep. --set data.train=PATH names other data")
    spec = spec.model_copy(update={"judge": stored.judge}) if "judge_score" in scored else spec
    if objectives:
        return spec.model_copy(update={"search": SearchConfig(objective=tuple(objectives))})
    return spec


def _count_examples(stored: StoredSweep, spec: Spec, device: str, reporter: Reporter) -> int:
    """Count the training examples by tokenizing, since a record can be skipped or split. The run reuses the tokens."""
    with temporary_pool([device], cache=stored.store.cache) as (pool, _):
        preflight = run_preflight(spec, pool.first(), stored.store.cache, reporter)
    return preflight.models[spec.model.name].counts[spec.data.cutoff_len].examples


def _announcement(trial: Trial, spec: Spec, examples: int) -> str:
    steps = spec.train.total_steps(examples)
    seen = steps * spec.train.batch_size
    amount = f"{seen:,} of the {examples:,} examples of data.train"
    if seen >= examples:
        amount = f"all of data.train ({examples:,} examples, {seen / examples:.1f} epochs)"
    text = (
        f"Training the settings of trial {trial.number} on {amount}, as the sweep {spec.name}. That is {steps:,} steps"
    )
    if not {"train_seconds", "steps"} <= trial.metrics.keys():
        return text
    seconds_an_example = trial.metrics["train_seconds"] / trial.metrics["steps"] / trial.config.train.batch_size
    return f"{text}: about {format_seconds(seen * seconds_an_example)} at that trial's speed on {trial.hardware}"


def _remarks(trial: Trial, config: TrialConfig, examples: int, given: dict[str, Any]) -> list[str]:
    remarks = []
    steps = config.train.total_steps(examples)
    tuned = trial.total_steps or trial.config.train.steps or int(trial.metrics.get("steps", 0))
    if tuned and steps >= _FAR_LONGER * tuned and "optimizer.lr" not in given:
        remarks.append(
            f"This run is {steps / tuned:.0f} times as long as the {tuned:,} steps that the learning rate was tuned "
            "on, and a longer run often wants a lower one. --set optimizer.lr=X or train.steps=N changes either"
        )
    best = trial.metrics.get("best_step")
    if trial.state == "complete" and best and best < tuned and not given.keys() & _LENGTH_KEYS:
        remarks.append(
            f"Trial {trial.number} was at its best at step {best:.0f} of {tuned:,}. With nothing held out, the "
            "last step is kept: consider a shorter run, with --set train.steps=N or train.epochs=N"
        )
    if set(files_of(trial.config.data.eval)) - set(files_of(config.data.train)) and "data.train" not in given:
        remarks.append("The files in data.eval are not trained on. To add them, --set 'data.train=[FILE, FILE]'")
    return remarks
