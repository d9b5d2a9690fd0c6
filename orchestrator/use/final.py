"""`final`: the spec that trains a sweep's winning settings on all of its training data."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.config import TrialConfig
from engine.errors import InputError
from orchestrator.export.training_data import find_training_data
from orchestrator.report.progress import Progress
from orchestrator.spec.loading import parse_overrides, read_spec
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.paths import absolute, keeping_options
from orchestrator.spec.schema import SearchConfig, Spec
from orchestrator.spec.writing import dump_trial
from orchestrator.store.records import Trial
from orchestrator.sweep.stored import StoredSweep

_SUFFIX = "-final"
_NOTHING_HELD_OUT = {
    "data.eval": "none",
    "data.max_train_examples": None,
    "data.group_by": None,
    "train.eval_every": None,
    "generation.examples": None,
}


def final_spec(stored: StoredSweep, number: int | None, overrides: Overrides, progress: Progress) -> Spec:
    trial, given = stored.winner(number), parse_overrides(overrides)
    if searching := [key for key in given if key.startswith(("space.", "search."))]:
        raise InputError(f"--set {searching[0]}: `final` trains once, and searches nothing")
    stored.refuse_unasked_code(trial, given)
    config = trial.config.with_values(stored.locations() | _NOTHING_HELD_OUT)
    before = config.flat()
    changes = {key: keeping_options(absolute(key, value, Path.cwd()), before.get(key)) for key, value in given.items()}
    if "model.name" in changes and not Path(before["model.name"]).is_absolute():
        changes.setdefault("model.revision", None)  # it was a commit of the other model
    if stored.tracking.address:
        changes.setdefault("tracking.uri", stored.tracking.uri)
    name = stored.name.encode()[: 200 - len(_SUFFIX)].decode(errors="ignore") + _SUFFIX
    spec = read_spec(dump_trial(config, name), stored.folder / f"{name}.yaml", changes)
    # The objectives rank nothing here, but they are what `data.test` and `evaluate` score.
    scored = stored.trusted_metrics(progress.note_once)
    objectives = [o for o in stored.objectives if o.name in scored or not (o.generated or o.measures_the_plan)]
    objectives = [o for o in objectives if o.name != "retain_loss" or spec.data.retain]
    progress.note(f"Training the settings of trial {trial.number} on all of data.train, as the sweep {spec.name}")
    for remark in _remarks(trial, spec, given):
        progress.note_once(remark)
    with TemporaryDirectory() as scratch:
        if "data.train" not in given and not find_training_data(
            stored, trial, [stored.locations()], Path(scratch), progress
        ):
            progress.note_once("The data has changed or moved since the sweep. --set data.train=PATH names other data")
    return spec.model_copy(update={"search": SearchConfig(objective=tuple(objectives))}) if objectives else spec


def _remarks(trial: Trial, config: TrialConfig, given: dict[str, Any]) -> list[str]:
    remarks = []
    if not given.keys() & {"train.steps", "train.epochs"}:
        best, steps = trial.metrics.get("best_step"), trial.total_steps or trial.metrics.get("steps", 0)
        if best and best < steps:
            remarks.append(
                f"Trial {trial.number} was at its best at step {best:.0f} of {steps:.0f}. With nothing held out, the "
                "last step is kept: consider a shorter run, with --set train.steps=N or train.epochs=N"
            )
        elif config.train.steps:
            remarks.append(f"It takes {config.train.steps:,} steps, as before. --set train.steps=N changes that")
    held_out = trial.config.data.eval
    if held_out != "none" and not isinstance(held_out, float) and "data.train" not in given:
        remarks.append("The files in data.eval are not trained on. To add them, --set 'data.train=[FILE, FILE]'")
    return remarks
