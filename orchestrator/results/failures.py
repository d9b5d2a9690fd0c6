"""What a sweep's failures have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine.failures.modes import Failure
from engine.failures.remedies import is_too_high, with_other_learning_rate
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import short
from orchestrator.store.records import Trial

_FEWEST_FAILURES = 3
_SIGNIFICANCE = 0.05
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


def _splits(key: str, bad: list[Any], good: list[Any]) -> Iterator[tuple[int, str, str]]:
    """Yield the rules that every failure meets: how many healthy trials each leaves out, the rule, and a word for
    those.
    """
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in bad + good):
        yield sum(value > max(bad) for value in good), f"{key} ≤ {short(max(bad))}", "above"
        yield sum(value < min(bad) for value in good), f"{key} ≥ {short(min(bad))}", "below"
    else:
        values = distinct(bad)
        yield sum(value not in values for value in good), f"{key} = {' or '.join(map(short, values))}", "others"


def _pattern(mode: str, failed: list[Trial], healthy: list[Trial]) -> str | None:
    if len(failed) < _FEWEST_FAILURES:
        return None
    from scipy.stats import fisher_exact  # it takes a second to import

    keys = distinct(key for trial in failed + healthy for key in trial.params)
    found = []
    for key in keys:
        if all(key in trial.params for trial in failed):
            bad, good = ([t.params[key] for t in trials if key in t.params] for trials in (failed, healthy))
            for outside, rule, others in _splits(key, bad, good):
                # Inside the rule and outside it, the failed and the healthy.
                chance = fisher_exact([[len(bad), 0], [len(good) - outside, outside]], alternative="greater").pvalue
                text = f"all {len(bad)} {mode} trials have {rule}; none of the {outside} {others} failed this way"
                found.append((chance, text))
    if found and min(found)[0] * len(keys) <= _SIGNIFICANCE:
        return min(found)[1]
    return None


def group_failures(trials: Sequence[Trial]) -> list[Group]:
    healthy = [trial for trial in trials if trial.state in ("complete", "pruned")]
    by_mode: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.failure:
            by_mode.setdefault(trial.failure.mode, []).append(trial)
    groups = [Group(mode, failed, _pattern(mode, failed, healthy)) for mode, failed in by_mode.items()]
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
