"""What earlier sweeps teach a new one. Their data differed, so only the order within each of them counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.search.standing import COMPLETE, FAILED, merit
from orchestrator.spec.schema import Objective
from orchestrator.store.records import Trial, settings_of

Values = dict[str, Any]
_FAVOURITES_EACH = 2


@dataclass
class Lessons:
    favourites: list[Values] = field(default_factory=list)
    """The best settings, which are tried first."""
    laggards: list[Values] = field(default_factory=list)
    """The worse half, and the failures."""
    outcomes: list[tuple[Values, bool]] = field(default_factory=list)
    """Every setting, and whether it failed."""

    def learn(self, trials: Sequence[Trial], objectives: Sequence[Objective]) -> None:
        merits = [
            (found, s[0].config.flat() | s[0].params) for s in settings_of(trials) if (found := merit(s, objectives))
        ]
        merits.sort(key=lambda pair: pair[0].order)
        half = (len(merits) + 1) // 2
        self.favourites += [values for found, values in merits[:half] if found.reach == COMPLETE][:_FAVOURITES_EACH]
        self.laggards += [values for n, (found, values) in enumerate(merits) if n >= half or found.reach == FAILED]
        self.outcomes += [(values, found.reach == FAILED) for found, values in merits]
