"""Whether a sweep may start another trial."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median

from engine.errors import InputError
from engine.units import parse_seconds
from orchestrator.search.policy import Search
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial


class Budget:
    def __init__(
        self, spec: Spec, trials: Sequence[Trial], search: Search, seconds: float, note: Callable[[str], None]
    ) -> None:
        """`trials` grows as the sweep runs. Earlier runs took `seconds`."""
        self._spec = spec
        self._trials = trials
        self._search = search
        self._note = note
        self._began = time.monotonic() - seconds
        self.is_open = True
        self.why_closed = ""

    @property
    def _limit(self) -> int:
        return self._spec.trial_count + sum(trial.is_beyond_budget for trial in self._trials)

    @property
    def _is_whole_grid(self) -> bool:
        """Whether the sweep ends once the grid's points are done, however many trials an older grid left."""
        return self._spec.search.sampler == "grid" and not self._spec.search.trials

    @property
    def planned(self) -> int | None:
        """The number of trials that the sweep will have, if its time lasts. None if the search decides that."""
        if self._spec.stops_by_itself:
            return None
        room = self._spec.trial_count if self._is_whole_grid else max(0, self._limit - len(self._trials))
        return len(self._trials) + self._search.untried(self._trials, room)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def deadline(self) -> float:
        """When `search.time` is used up, by `time.monotonic`."""
        return self._began + parse_seconds(self._spec.search.time) if self._spec.search.time else math.inf

    def close(self, why: str | None) -> None:
        self.is_open = False
        if why:
            self.why_closed = why
            self._note(why)

    def has_room(self, trials: int) -> bool:
        """Return whether `search.trials` allows this many more."""
        return self._is_whole_grid or self._spec.stops_by_itself or len(self._trials) + trials <= self._limit

    def has_time(self, trainings: float) -> bool:
        """Return whether this many whole trainings would end within `search.time`, at the pace so far."""
        if not self._spec.search.time:
            return True
        whole = [trial.seconds for trial in self._trials if trial.state == "complete"]
        return self.seconds + trainings * median(whole or [0]) <= parse_seconds(self._spec.search.time)

    def is_left(self) -> bool:
        if not self.is_open or not self.has_room(1):
            return False
        if not self.has_time(1) and not self._search.owes_seeds(self._trials):
            limit = f"search.time ({self._spec.search.time})"
            state = "leaves too little for another whole run" if self.has_time(0) else "is used up"
            self.close(f"{limit} {state}, so no new trial will start")
        return self.is_open


def refuse_too_few_trials(spec: Spec) -> None:
    seeds = spec.seed_count
    if spec.trial_count < seeds and not spec.stops_by_itself:
        raise InputError(
            f"search.trials leaves no room for the {seeds} seeds of one configuration. Raise it to {seeds} or more, or "
            "list fewer seeds"
        )
