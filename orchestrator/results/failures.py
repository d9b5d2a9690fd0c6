"""What a sweep's failures have in common."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.failures.modes import Failure
from engine.failures.remedies import is_too_high, with_other_learning_rate
from orchestrator.results.importance import is_numeric
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import short
from orchestrator.store.records import Trial

_FEWEST_FAILURES = 3
_SIGNIFICANCE = 0.04
# The other modes can also come from outside, such as from a server that is down.
_CAUSED_BY_SETTINGS = (
    "oom_device",
    "nonfinite",
    "loss_collapse",
    "divergence",
    "no_gradient",
    "dtype_mismatch",
    "device_mismatch",
    "unsupported",
    "bad_config",
)
# If usual learning rates this far apart fail alike, the learning rate is not the cause.
_A_WIDE_RANGE = 3


@dataclass(frozen=True)
class Group:
    mode: str
    trials: list[Trial]
    pattern: str | None
    """What separates them from the trials that ran, if chance is an unlikely explanation."""

    @property
    def example(self) -> Failure:
        assert self.trials[0].failure
        return self.trials[0].failure


@dataclass(frozen=True)
class _Rule:
    """A part of the space that holds every failure of one mode."""

    keys: tuple[str, ...]
    text: str
    covers: Callable[[Trial], bool]
    others: str
    """A word for the trials outside it."""
    variants: int = 1
    """How many rules like it might have been fitted instead."""

    def chance(self, failures: int, healthy: Sequence[Trial]) -> float:
        """Return how often luck would put all the failures inside such a rule, by Fisher's exact test."""
        inside = sum(map(self.covers, healthy))
        return self.variants * math.comb(failures + inside, failures) / math.comb(failures + len(healthy), failures)


def _bounds(keys: tuple[str, ...], failed: Sequence[Trial]) -> list[_Rule]:
    """Return the upper and the lower bound that the failures set on one setting, or on a product of two."""

    def value(trial: Trial) -> float:
        return math.prod(trial.params[key] for key in keys)

    name = " × ".join(keys)
    lowest, highest = min(map(value, failed)), max(map(value, failed))
    return [
        _Rule(keys, f"{name} ≤ {short(highest)}", lambda trial: value(trial) <= highest, "above"),
        _Rule(keys, f"{name} ≥ {short(lowest)}", lambda trial: value(trial) >= lowest, "below"),
    ]


def _rules(key: str, failed: Sequence[Trial], healthy: Sequence[Trial]) -> list[_Rule]:
    values = [trial.params[key] for trial in (*failed, *healthy)]
    if is_numeric(values):
        return _bounds((key,), failed)
    choices = distinct(trial.params[key] for trial in failed)
    text = f"{key} = {' or '.join(map(short, choices))}"
    variants = math.comb(len(distinct(values)), len(choices))
    return [_Rule((key,), text, lambda trial: trial.params[key] in choices, "others", variants)]


def _having(key: str, trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if key in trial.params]


def _refined(rule: _Rule, keys: Sequence[str], failed: Sequence[Trial], healthy: Sequence[Trial]) -> _Rule:
    """Add a second setting, if it explains why some trials inside the rule did not fail."""
    (first,) = rule.keys
    inside = [trial for trial in healthy if rule.covers(trial)]

    def both(second: _Rule) -> _Rule:
        def covers(trial: Trial) -> bool:
            return rule.covers(trial) and second.covers(trial)

        return _Rule(rule.keys + second.keys, f"{rule.text} and {second.text}", covers, "others", second.variants)

    candidates = []
    for key in keys:
        if key == first or len(_having(key, healthy)) < len(healthy):
            continue
        values = [trial.params[one] for trial in (*failed, *healthy) for one in (first, key)]
        if is_numeric(values) and min(values) > 0:
            candidates += _bounds((first, key), failed)
        candidates += map(both, _rules(key, failed, healthy))
    candidates.sort(key=lambda one: sum(map(one.covers, healthy)))  # which settles equal chances
    best = min(candidates, key=lambda one: one.chance(len(failed), inside), default=None)
    if best and best.chance(len(failed), inside) * len(candidates) <= _SIGNIFICANCE:
        return best
    return rule


def _controls(mode: str, failed: Sequence[Trial], trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that could have failed in this way, and did not."""
    last_step = max(trial.failure.step for trial in failed if trial.failure)
    healthy = [
        trial
        for trial in trials
        if trial.state == "complete" or (trial.state == "pruned" and trial.metrics.get("steps", 0) > last_step)
    ]
    if mode in _CAUSED_BY_SETTINGS:
        return healthy
    # A search moves through the space as time passes, so an outage looks like a setting's fault.
    numbers = [trial.number for trial in failed]
    return [trial for trial in healthy if min(numbers) < trial.number < max(numbers)]


def _pattern(mode: str, failed: Sequence[Trial], trials: Sequence[Trial]) -> str | None:
    if len(failed) < _FEWEST_FAILURES:
        return None
    controls = _controls(mode, failed, trials)
    keys = [key for key in failed[0].params if len(_having(key, failed)) == len(failed)]
    candidates = []
    for key in keys:
        healthy = _having(key, controls)
        candidates += [(rule.chance(len(failed), healthy), rule) for rule in _rules(key, failed, healthy)]
    if not candidates:
        return None
    _, rule = min(candidates, key=lambda candidate: candidate[0])
    healthy = _having(rule.keys[0], controls)
    rule = _refined(rule, keys, failed, healthy)
    # Every rule that might have been chosen had its chance to fit by luck.
    if rule.chance(len(failed), healthy) * len(candidates) ** len(rule.keys) > _SIGNIFICANCE:
        return None
    inside = sum(map(rule.covers, healthy))
    text = f"all {len(failed)} {mode} trials have {rule.text}"
    if inside:
        text += f", but {inside} of the {inside + len(failed)} that have it did not fail"
    return f"{text}; none of the {len(healthy) - inside} {rule.others} failed this way"


def group_failures(trials: Sequence[Trial]) -> list[Group]:
    by_mode: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.failure:
            by_mode.setdefault(trial.failure.mode, []).append(trial)
    groups = [Group(mode, failed, _pattern(mode, failed, trials)) for mode, failed in by_mode.items()]
    return sorted(groups, key=lambda group: -len(group.trials))


def remedy_among(trial: Trial, trials: Sequence[Trial]) -> str:
    """Return a failed trial's remedy, with the learning rate that the other trials speak for, or with none."""
    assert trial.failure
    alike = [other for other in trials if other.failure and other.failure.mode == trial.failure.mode]
    if not trial.config.has_effect("optimizer.lr"):
        return trial.failure.remedy
    lowest = min(other.config.optimizer.lr for other in (trial, *alike))
    highest = max(other.config.optimizer.lr for other in (trial, *alike))
    ran = [other.config.optimizer.lr for other in trials if other.state == "complete"]
    lower_to = None
    if ran and max(ran) < lowest:
        lower_to = max(ran)
    elif is_too_high(lowest, trial.config.optimizer.name) or highest < _A_WIDE_RANGE * lowest:
        lower_to = lowest / 10
    return with_other_learning_rate(trial.failure, trial.config, lower_to)
