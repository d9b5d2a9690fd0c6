"""Whether a sweep may start another trial."""

import time
from collections.abc import Callable, Sequence

from engine.errors import InputError
from engine.units import parse_seconds
from orchestrator.search.sampling import Sampler
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial


class Budget:
    def __init__(
        self, spec: Spec, trials: Sequence[Trial], sampler: Sampler, seconds: float, note: Callable[[str], None]
    ) -> None:
        """`trials` grows as the sweep runs. Earlier runs took `seconds`."""
        self._spec = spec
        self._trials = trials
        self._sampler = sampler
        self._note = note
        self._began = time.monotonic() - seconds
        self._closed = False
        self.reserved_seconds = 0.0
        """What is kept back of `search.time`, for promoting paused trials."""

    @property
    def _limit(self) -> int:
        return self._spec.trial_count + sum(trial.is_beyond_budget for trial in self._trials)

    @property
    def _is_whole_grid(self) -> bool:
        """A grid that has changed is done when its points are, however many older trials there are."""
        return self._spec.search.sampler == "grid" and not self._spec.search.trials

    @property
    def planned(self) -> int:
        """The number of trials that the sweep will have, if its time lasts."""
        room = self._spec.trial_count if self._is_whole_grid else max(0, self._limit - len(self._trials))
        return len(self._trials) + self._sampler.untried(self._trials, room)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def close(self, why: str | None) -> None:
        self._closed = True
        if why:
            self._note(why)

    def has_room(self, trials: int) -> bool:
        """Return whether `search.trials` allows this many more."""
        return self._is_whole_grid or len(self._trials) + trials <= self._limit

    def is_left(self) -> bool:
        if self._closed or not self.has_room(1):
            return False
        time_limit = self._spec.search.time
        is_late = time_limit and self.seconds + self.reserved_seconds > parse_seconds(time_limit)
        if is_late and not self._sampler.owes_seeds(self._trials):
            rest = ", but for what the best paused trials need" if self.reserved_seconds else ""
            self.close(f"search.time ({time_limit}) is used up{rest}, so no new trial will start")
        return not self._closed


def refuse_too_few_trials(spec: Spec) -> None:
    seeds = max((len(case.choices or ()) for case in spec.space.cases("seed")), default=0)
    if spec.trial_count < seeds:
        raise InputError(
            f"search.trials leaves no room for the {seeds} seeds of one configuration. Raise it to {seeds} or more, or "
            "list fewer seeds"
        )
