"""Bootstrap intervals."""

import time
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.scores import Statistic

Interval = tuple[float, float]
"""95%, by the bootstrap."""

RESAMPLES = 1000
FEWEST_RESAMPLES = 100
# A user's metric may well call a paid service.
_SECONDS_FOR_A_METRIC = 60


def resample(statistics: Sequence[Statistic], groups: Sequence[Hashable], timed: bool = False) -> NDArray[np.float64]:
    """Return a row of values for each statistic, all on the same draws. Examples of one group are drawn together.

    If `timed`, stop when the time for a metric is spent, and at once if that would leave too few draws.
    """
    places: dict[Hashable, int] = {}
    group_of = np.array([places.setdefault(group, len(places)) for group in groups])
    random = np.random.default_rng(0)
    began = time.monotonic()
    values: list[list[float]] = []
    while len(places) > 1 and len(values) < RESAMPLES:
        weights = np.bincount(random.integers(len(places), size=len(places)), minlength=len(places))[group_of]
        values.append([statistic(weights) for statistic in statistics])
        share = min(1, max(len(values), 5) / FEWEST_RESAMPLES)
        if timed and time.monotonic() - began > share * _SECONDS_FOR_A_METRIC:
            break
    return np.array(values).reshape(-1, len(statistics)).T


def interval(values: NDArray[np.float64]) -> Interval | None:
    """Return the middle 95% of the draws on which the statistic is defined, if there are enough of those."""
    values = values[np.isfinite(values)]
    if len(values) < FEWEST_RESAMPLES:
        return None
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return low, high
