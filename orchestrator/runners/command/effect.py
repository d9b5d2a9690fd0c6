"""Whether a command's swept arguments take effect. Programs ignore a key that they do not know, without a word."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from engine.errors import InputError
from engine.protocol import CommandStarted
from orchestrator.spec.hyperparameters import hyperparameter_of
from orchestrator.spec.schema import Spec
from orchestrator.spec.writing import short
from orchestrator.store.journal import metric_key
from orchestrator.store.records import Observed, Trial
from orchestrator.store.trial_files import TrialFiles

LENGTH_NAME = re.compile(
    r"(model_|eval_)?max_(seq_|sequence_|prompt_|completion_|source_|target_|input_)?(len|length)"
    r"|cutoff_len|(seq|sequence|context)_(len|length)|block_size"
)
# An unseeded script may draw these anew each time.
_SEEDS = ("seed", "data_seed")
_PEFT_NAMES = {
    "lora_rank": "r",
    "lora_r": "r",
    "lora_target": "target_modules",
    "lora_target_modules": "target_modules",
}


def name_of(key: str) -> str:
    return key.rpartition(".")[2].replace("-", "_")


def observe(params: Collection[str], started: CommandStarted, earlier: Observed | None) -> Observed:
    """Divide the Trainer's settings into those named like a swept argument, and a digest of the rest.

    `earlier` is for the Trainers that the program has run before this one.
    """
    rest = dict(started.settings)
    swept = {}
    for key in params:
        name = key.removeprefix("args.").replace("-", "_")
        if hyperparameter_of(key) == "learning_rate":
            name = "learning_rate"
        for theirs in (name, f"peft.{_PEFT_NAMES.get(name, name)}"):
            if theirs in started.settings:
                swept[key] = started.settings[theirs]
                rest.pop(theirs, None)
                break
    others = ""
    if started.settings:
        kept = sorted(item for item in rest.items() if item[0] not in _SEEDS)
        others = hashlib.sha256(repr([kept, earlier and earlier.others]).encode()).hexdigest()[:16]
    if earlier:
        swept = {key: f"{earlier.swept.get(key)}, {swept.get(key)}" for key in earlier.swept | swept}
    trainers = earlier.trainers + 1 if earlier else 1
    return Observed(
        swept=swept,
        others=others,
        trainers=trainers,
        held_out_tokens=started.held_out_tokens,
        held_out=started.held_out.digest,
    )


def differing_keys(one: Trial, other: Trial) -> list[str]:
    return [key for key in one.params | other.params if one.params.get(key) != other.params.get(key)]


def _unseen(one: Trial, other: Trial) -> list[str]:
    """Return the keys that differ between the two, though nothing in their Trainers shows it."""
    ours = one.observed
    theirs = other.observed
    if not ours or not theirs or ours.others != theirs.others:
        return []
    return [key for key in differing_keys(one, other) if ours.swept.get(key) == theirs.swept.get(key)]


def _no_effect(keys: Sequence[str], trial: Trial, other: Trial, evidence: str) -> InputError:
    values = "; ".join(f"{key} {short(other.params.get(key))} and {short(trial.params.get(key))}" for key in keys)
    return InputError(
        f"the sweep has stopped, since {' and '.join(keys)} has no effect: trials {other.number} and "
        f"{trial.number} ({values}) {evidence}.\n"
        "Check the name, and that the program uses it with your other settings. To go on all the same, pass "
        "--set command.check_effect=false"
    )


def _checks(spec: Spec, trial: Trial) -> bool:
    ranks_by_resource = any(one.metric.is_resource for one in spec.search.objectives)
    return spec.command.check_effect and trial.replay is None and not ranks_by_resource


def check_settings(spec: Spec, trial: Trial, trials: Sequence[Trial]) -> None:
    """Refuse a trial before it trains, if the Trainer's own setting of a swept key's name has not followed that key."""
    ours = trial.observed
    if not ours or not _checks(spec, trial):
        return
    for other in trials:
        theirs = other.observed
        # Until a trial has ended, a later Trainer may yet use the key.
        if not theirs or other.state not in ("complete", "paused", "pruned") or theirs.trainers != ours.trainers:
            continue
        for key in differing_keys(trial, other):
            is_compared = key in spec.space.keys and key in ours.swept and key in other.params
            if not is_compared or ours.swept[key] != theirs.swept.get(key):
                continue
            # A script may use a seed or a length by itself, and pass any other key on under another name.
            name = name_of(key)
            is_unused = ours.others == theirs.others and name not in _SEEDS and not LENGTH_NAME.fullmatch(name)
            if is_unused or hyperparameter_of(key) == "learning_rate":
                got = ours.swept[key].strip("[]")
                raise _no_effect([key], trial, other, f"gave their Trainers the same {name}, {got}")


def _points(trials_folder: Path, trial: Trial, objectives: Collection[str]) -> dict[tuple[str, int], float]:
    """Return the values of the losses and the objectives, by name and step."""
    events = (event for event, _ in TrialFiles(trials_folder / str(trial.number)).journal.events() if not event.status)
    return {
        (name, event.step): value
        for event in events
        for name, value in event.metrics.items()
        if "loss" in name or name in objectives
    }


def _are_identical(
    one: Mapping[tuple[str, int], float], other: Mapping[tuple[str, int], float], needed: Sequence[Collection[str]]
) -> bool:
    common = one.keys() & other.keys()
    names = {name for name, _ in common}
    if any(names.isdisjoint(spellings) for spellings in needed):
        return False
    # A loss that never moves says nothing.
    return len({one[point] for point in common}) > 1 and all(one[point] == other[point] for point in common)


def _differ(one: Mapping[tuple[str, int], float], other: Mapping[tuple[str, int], float]) -> bool:
    return any(one[point] != other[point] for point in one.keys() & other.keys())


def check_results(spec: Spec, trial: Trial, trials: Sequence[Trial], trials_folder: Path) -> Iterator[str]:
    """Refuse a key that changes no loss and no objective, and yield a notice for one whose effect cannot be seen."""
    if not _checks(spec, trial) or trial.state not in ("complete", "paused", "pruned"):
        return
    needed = [{metric_key(one.name), metric_key(f"rung_{one.name}")} for one in spec.search.objectives]
    objectives = {name for spellings in needed for name in spellings}
    for other in trials:
        unseen = [key for key in _unseen(trial, other) if key in spec.space.keys]
        if not unseen or other.failure:
            continue
        if len(unseen) < len(differing_keys(trial, other)):
            for key in unseen if trial.had_trainer else ():
                yield f"{key} changes nothing in what the Trainer got. Check that the program knows this name"
            continue
        if trial.state == other.state == "complete" and trial.total_steps != other.total_steps:
            continue  # it changes the length
        own = _points(trials_folder, trial, objectives)
        if not _are_identical(own, _points(trials_folder, other, objectives), needed):
            continue
        # Two values may score alike, as on the two sides of an optimum, while a third shows that the key is used.
        others = (third for third in trials if third is not trial and set(differing_keys(trial, third)) <= set(unseen))
        if not any(_differ(own, _points(trials_folder, third, objectives)) for third in others):
            evidence = "have identical losses and scores, and nothing else that finesweep can see differs"
            raise _no_effect(unseen, trial, other, evidence)
