"""Whether a log's losses fall, hold or climb, beyond their own noise."""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean, median

_FIRST_ENTRIES = 16
_LAST_ENTRIES = 64
_FEWEST_STEADY = 10
# A language model whose loss rests above this has learned next to nothing.
_HIGHEST_PLATEAU = 4.0


def noise(losses: list[float]) -> float:
    """Return the standard deviation of the losses' logarithms around their trend."""
    logs = [math.log(loss) for loss in losses]
    # Second differences ignore the trend. Their median is 1.65 standard deviations.
    bends = [abs(a - 2 * b + c) for a, b, c in zip(logs, logs[1:], logs[2:], strict=False)]
    return median(bends) / 1.65 if bends else 0.0


class Trend:
    """The first and the latest of a run's positive losses."""

    def __init__(self) -> None:
        self.first: list[float] = []
        self.latest: deque[float] = deque(maxlen=_LAST_ENTRIES)
        self._count = 0

    def add(self, loss: float) -> None:
        self._count += 1
        if len(self.first) < _FIRST_ENTRIES:
            self.first.append(loss)
        self.latest.append(loss)

    def _change(self) -> tuple[float, float]:
        """Return the logarithm of the last stretch's level over the first's, and its standard error."""
        width = min(max(self._count // 3, 1), _FIRST_ENTRIES)
        latest = list(self.latest)
        change = fmean(map(math.log, latest[-width:])) - fmean(map(math.log, self.first[:width]))
        return change, noise(latest) * math.sqrt(2 / width)

    def has_risen(self) -> bool:
        """Return whether the loss ends well above its start, or above its best stretch."""
        if self._count < 3:
            return False
        change, error = self._change()
        if change > max(0.2, 3 * error):
            return True
        losses = list(self.latest)
        levels = [median(losses[start : start + 3]) for start in range(len(losses) - 2)]
        best = min(levels)
        return levels[-1] > max(1.5 * best, best + 0.3) and math.log(levels[-1] / best) > 5 * noise(losses)

    def is_sound(self) -> bool:
        """Return whether the loss has fallen, or has held at a low level for long."""
        if self._count < 2 or self.has_risen():
            return False
        change, error = self._change()
        if self._count == 2:  # Two losses say nothing of their noise, so only a large fall counts.
            return change < math.log(0.8)
        if change < -max(0.02, error):
            return True
        return self._count >= _FEWEST_STEADY and median(self.latest) < _HIGHEST_PLATEAU

    def climb(self) -> int:
        """Return over how many entries the loss has climbed from its lowest to its end, or 0 if it has not.

        A sparse curve's bend looks like noise. What tells them apart is the order: noise seldom only falls and then
        only rises.
        """
        losses = list(self.latest)
        if len(losses) < 4:
            return 0
        lowest = min(losses)
        bottom = max(index for index, loss in enumerate(losses) if loss <= 1.05 * lowest)
        fall = losses[: bottom + 1]
        rise = losses[bottom:]
        if len(rise) < 3 or losses[-1] < max(1.5 * lowest, lowest + 0.3) or losses[-1] < 0.9 * max(rise):
            return 0
        if any(after < 0.95 * before for before, after in pairwise(rise)):
            return 0
        is_orderly = fall[0] > 1.2 * lowest and all(after < 1.1 * before for before, after in pairwise(fall))
        beats_noise = len(fall) >= 6 and math.log(losses[-1] / median(fall[-3:])) > max(0.4, 6 * noise(fall))
        if not (is_orderly or beats_noise):
            return 0
        # Two rises in a row happen by chance, so they have to go further.
        if len(rise) == 3 and losses[-1] < 1.8 * lowest:
            return 0
        return len(rise) - 1
