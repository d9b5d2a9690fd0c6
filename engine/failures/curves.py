"""Failures that raise nothing, and show only in the loss and the gradient norm."""

import math
from collections import deque

from engine.failures.modes import Finding

_HISTORY = 16
_MAX_PATIENCE = 50
_ZERO_LOSSES = 3
# Below this, a loss or gradient may be on its way to 0 because the data has been memorised.
_SMALL = 0.02


class CurveWatch:
    """Takes a run's steps in order. `add` returns a finding for as long as the failure lasts.

    A rise has to last `patience` steps, plus `growth` for each earlier step: a long run has time to recover from a
    spike, and a short one has none. `unit` is what the evidence calls a step.

    A preference loss may rightly reach exactly 0, or lose its gradient, once every margin is wide. One lost pair then
    takes it far above where it began. So for such a loss, give `preference_swing`: how much a healthy batch may add to
    it, as a multiple of what one may add to a cross-entropy.
    """

    def __init__(
        self, patience: int = 5, growth: float = 0.25, unit: str = "step", preference_swing: float | None = None
    ) -> None:
        self._unit = unit
        self._rules: list[_Collapse | _NoGradient | _Divergence] = [
            _NoGradient(patience, bool(preference_swing)),
            _Divergence(patience, growth, preference_swing),
        ]
        if not preference_swing:
            self._rules.insert(0, _Collapse())

    def add(self, step: int, loss: float | None, grad_norm: float | None) -> Finding | None:
        if loss is not None and not math.isfinite(loss):
            return None  # The caller knows whether a scaler skipped this step.
        findings = [rule.add(f"{self._unit} {step}", loss, grad_norm) for rule in self._rules]
        return next(filter(None, findings), None)


class _Collapse:
    """The loss jumps to exactly 0, rather than decaying to it."""

    def __init__(self) -> None:
        self._before: deque[float] = deque(maxlen=_HISTORY)
        self._norms: deque[float] = deque(maxlen=_ZERO_LOSSES)
        self._zeros = 0
        self._since = ""

    def add(self, where: str, loss: float | None, grad_norm: float | None) -> Finding | None:
        if loss is None:
            return None
        if loss != 0:
            self._before.append(loss)
            self._norms.clear()
            self._zeros = 0
            return None
        if not self._zeros:
            self._since = where
        self._zeros += 1
        if grad_norm is not None:
            self._norms.append(grad_norm)
        if self._zeros < _ZERO_LOSSES:
            return None
        broken = bool(self._norms) and not any(map(math.isfinite, self._norms))
        if not self._before:
            # A policy loss is 0 by construction, with a live gradient. A gradient of 0 has its own rule.
            stuck = len(set(self._norms)) == 1 and self._norms[0] > 0
            if broken or stuck or not self._norms:
                return Finding("loss_collapse", f"The loss is exactly 0 from its first value, at {self._since}.")
            return None
        decayed = min(self._before) < _SMALL or any(0 < norm < _SMALL for norm in self._norms)
        if decayed and not broken:
            return None
        return Finding(
            "loss_collapse",
            f"The loss fell from {self._before[-1]:.4g} to exactly 0 at {self._since} and stayed there.",
        )


class _NoGradient:
    """The gradient is exactly 0 while there is still something to learn."""

    def __init__(self, patience: int, saturates: bool) -> None:
        self._patience = patience
        self._saturates = saturates
        self._had_gradient = False
        self._zeros = 0
        self._since = ""

    def add(self, where: str, loss: float | None, grad_norm: float | None) -> Finding | None:
        if grad_norm is None:
            return None
        memorised = self._had_gradient and (self._saturates or (loss is not None and loss < _SMALL))
        if grad_norm != 0 or memorised:
            self._had_gradient |= grad_norm > 0
            self._zeros = 0
            return None
        if not self._zeros:
            self._since = where
        self._zeros += 1
        if self._zeros < self._patience * (2 if self._had_gradient else 1):
            return None
        return Finding("no_gradient", f"The gradient norm is exactly 0 from {self._since} on, so nothing is learned.")


class _Divergence:
    """The loss stays far above even the worst batch of the run's best stretch."""

    def __init__(self, patience: int, growth: float, preference_swing: float | None) -> None:
        self._patience = patience
        self._growth = growth
        self._swing = preference_swing
        self._recent: deque[float] = deque(maxlen=_HISTORY)
        self._count = 0
        self._bar = math.inf
        self._level = 0.0
        self._high = 0
        self._needed = 0
        self._since = ""
        self._finding: Finding | None = None

    def add(self, where: str, loss: float | None, grad_norm: float | None) -> Finding | None:
        if loss is None or (loss <= 0 and not self._swing):
            return self._finding
        self._count += 1
        self._recent.append(loss)
        if loss > self._bar:
            if not self._high:
                self._since = where
                self._needed = min(self._patience + int(self._growth * (self._count - 1)), _MAX_PATIENCE)
            self._high = min(self._high + 1, self._needed)
            if self._high == self._needed and not self._finding and not is_falling(list(self._recent)):
                self._finding = divergence(self._level, loss, self._since)
            return self._finding
        # One easy batch does not end a rise; several do.
        self._high = max(0, self._high - 3)
        if not self._high:
            self._finding = None
        # No preference loss has diverged while it is near that of a model with no preference.
        worst = max(*self._recent, math.log(2) if self._swing else 0)
        # The first few batches may all be easy ones, so they get a wider margin.
        bar = max(2 * worst, worst + (self._swing or 1) * (1 + 4 / len(self._recent)))
        if bar < self._bar:
            self._bar, self._level = bar, sum(self._recent) / len(self._recent)
        return self._finding


def is_falling(losses: list[float]) -> bool:
    """Return whether the latest losses look like the way down from a spike."""
    latest = losses[-3:]
    return latest == sorted(latest, reverse=True) and latest[-1] < 0.8 * latest[0]


def divergence(level: float, loss: float, since: str) -> Finding:
    return Finding(
        "divergence", f"The loss rose from about {level:.3g} to {loss:.3g}, and stayed high from {since} on."
    )
