"""Whether a sweep may start another trial."""

import time
from collections.abc import Callable, Sequence

from engine.units import parse_seconds
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial


class Budget:
    def __init__(self, spec: Spec, trials: Sequence[Trial], seconds: float, note: Callable[[str], None]) -> None:
        """`trials` grows as the sweep runs. Earlier runs took `seconds`."""
        self._spec, self._trials, self._note = spec, trials, note
        self._began, self._closed = time.monotonic() - seconds, False
        self.reserved_seconds = 0.0
        """What is kept back of `search.time`, for promoting paused trials."""

    @property
    def planned(self) -> int:
        return self._spec.trial_count + sum(trial.retry_of is not None for trial in self._trials)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def close(self, why: str | None) -> None:
        self._closed = True
        if why:
            self._note(why)

    def is_left(self) -> bool:
        search = self._spec.search
        # A grid that has changed is done when its points are, however many older trials there are.
        whole_grid = search.sampler == "grid" and not search.trials
        if self._closed or not (whole_grid or len(self._trials) < self.planned):
            return False
        if search.time and self.seconds + self.reserved_seconds > parse_seconds(search.time):
            rest = ", but for what the best paused trials need" * bool(self.reserved_seconds)
            self.close(f"search.time ({search.time}) is used up{rest}, so no new trial will start")
        return not self._closed
