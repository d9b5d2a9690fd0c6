"""Whether a command's swept arguments take effect. Programs ignore a key that they do not know, without a word."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from engine.errors import InputError
from orchestrator.spec.writing import short
from orchestrator.store.records import Observed, Trial
from orchestrator.store.trial_files import TrialFiles

_PEFT_NAMES = {
    "lora_rank": "r",
    "lora_r": "r",
    "lora_target": "target_modules",
    "lora_target_modules": "target_modules",
}


def observe(params: Collection[str], settings: Mapping[str, str]) -> Observed:
    """Sort what the Trainer got into what goes by the name of a swept argument, and the rest."""
    rest = dict(settings)
    swept = {}
    for key in params:
        name = key.removeprefix("args.").replace("-", "_")
        for theirs in (name, f"peft.{_PEFT_NAMES.get(name, name)}"):
            if theirs in rest:
                swept[key] = rest.pop(theirs)
                break
    others = hashlib.sha256(repr(sorted(rest.items())).encode()).hexdigest()[:16] if settings else ""
    return Observed(swept=swept, others=others)


def _differing(one: Trial, other: Trial) -> list[str]:
    return [key for key in one.params | other.params if one.params.get(key) != other.params.get(key)]


def _unseen(one: Trial, other: Trial) -> list[str]:
    """Return the keys that differ between the two, though nothing in their Trainers shows it."""
    ours = one.observed
    theirs = other.observed
    if not ours or not theirs or ours.others != theirs.others:
        return []
    return [key for key in _differing(one, other) if ours.swept.get(key) == theirs.swept.get(key)]


def _losses(trials_folder: Path, trial: Trial) -> dict[tuple[str, int], float]:
    events = (event for event, _ in TrialFiles(trials_folder / str(trial.number)).journal.events() if not event.status)
    return {(name, event.step): value for event in events for name, value in event.metrics.items() if "loss" in name}


def _are_identical(one: Mapping[tuple[str, int], float], other: Mapping[tuple[str, int], float]) -> bool:
    common = one.keys() & other.keys()
    # A loss that never moves says nothing.
    return len({one[point] for point in common}) > 1 and all(one[point] == other[point] for point in common)


def check_effect(trial: Trial, trials: Sequence[Trial], swept: Collection[str], trials_folder: Path) -> Iterator[str]:
    """Refuse a key that demonstrably does nothing, and yield a notice for one whose effect cannot be seen."""
    for other in trials:
        unseen = [key for key in _unseen(trial, other) if key in swept]
        if not unseen or other.failure:
            continue
        if len(unseen) < len(_differing(trial, other)):
            for key in unseen if trial.observed and trial.observed.others else ():
                yield f"{key} changes nothing in what the Trainer got. Check that the program knows this name"
        elif _are_identical(_losses(trials_folder, trial), _losses(trials_folder, other)):
            values = "; ".join(
                f"{key} {short(other.params.get(key))} and {short(trial.params.get(key))}" for key in unseen
            )
            raise InputError(
                f"the sweep has stopped, since {' and '.join(unseen)} has no effect: trials {other.number} and "
                f"{trial.number} ({values}) have identical losses, and nothing else that finesweep can see differs.\n"
                "Check the name, and that the program uses it with your other settings. To go on all the same, pass "
                "--set command.check_effect=false"
            )
