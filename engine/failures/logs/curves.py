"""The curve rules that only a log needs: its losses may be NaN, its entries are far apart, and its end is known."""

import math
from dataclasses import dataclass
from statistics import median

from engine.failures.curves import CurveWatch, divergence, is_falling
from engine.failures.logs.loss_lines import LossLine
from engine.failures.logs.trend import Trend, noise
from engine.failures.modes import Finding

_LASTING = 3
_SMALL_LOSS = 0.02
# A scaler that starts at 2**32 needs about 20 skipped steps to settle, and settles far above this scale.
_MAX_OVERFLOWS = 40
_MIN_LOSS_SCALE = 4
# Over this many entries, a falling loss outweighs a gradient norm that is never finite.
_LONG_RUN = 10
# DPO's loss while the model still equals its reference.
_NO_PREFERENCE = math.log(2)


@dataclass
class _Streak:
    """Consecutive entries with something wrong, and the loss at their two ends."""

    count: int = 0
    since: str = ""
    first_loss: float | None = None
    last_loss: float | None = None

    def add(self, wrong: bool, where: str, loss: float | None = None) -> None:
        if wrong and not self.count:
            self.since = where
            self.first_loss = loss
        self.count = self.count + 1 if wrong else 0
        self.last_loss = loss

    @property
    def learning(self) -> bool:
        """Whether the loss clearly falls, which proves that the weights move whatever norm is logged."""
        return bool(self.first_loss and self.last_loss and 0 < self.last_loss < 0.8 * self.first_loss)


class LoggedRun:
    """One run's entries. Only a failure that lasts to the last of them counts."""

    def __init__(self) -> None:
        self._watch: CurveWatch | None = None
        self._by_step = False
        self._finding: Finding | None = None
        self._trend = Trend()
        self._best = math.inf
        self._policy = self._preference = False
        self._had_gradient = False
        self._entries = 0
        self._step = 0
        self.scales_loss = False
        """A loss scaler is at work. On an overflow, DeepSpeed's skips the step and logs a gradient norm of 0."""
        self._has_finished = False
        self._overflows = 0
        self._scale = math.inf
        self._since_overflow = 0
        self._nan_loss = _Streak()
        self._nan_eval = _Streak()
        self._nan_norm = _Streak()
        self._zero_norm = _Streak()
        self._zero_loss = _Streak()
        self._high = _Streak()
        self._unearned_zero = _Streak()

    def add(self, entry: LossLine, line_number: int) -> None:
        step = int(entry.step) if entry.step is not None and math.isfinite(entry.step) else None
        where = f"line {line_number}" if step is None else f"step {step}"
        loss = entry.loss
        norm = entry.grad_norm
        self._policy |= entry.policy
        if entry.eval_loss is not None:
            self._nan_eval.add(not math.isfinite(entry.eval_loss), where)
        if loss is not None and not math.isfinite(loss):
            self._nan_loss.add(True, where)
            return
        if entry.summary or (loss is None and norm is None):
            return
        if self._watch is None:
            self._by_step = step is not None
            self._preference = entry.margin is not None or abs((loss or 0) - _NO_PREFERENCE) < 0.005
            # A false alarm is withdrawn when the run recovers, so less patience is needed than in a live trial.
            unit = "step" if self._by_step else "line"
            swing = 1.0 if self._preference else None
            self._watch = CurveWatch(_LASTING, growth=0.05, unit=unit, preference_swing=swing)
        self._entries += 1
        self._step = max(self._entries, step or 0)
        if loss is not None:
            self._unearned_zero.add(self._preference and loss == 0 and not self._has_won(entry.margin), where)
            self._add_loss(loss, where)
        if norm is not None:
            if 0 < norm < math.inf:
                # Only a scaler that has settled turns a start without any gradient into training.
                self.scales_loss |= not (self._had_gradient or self._policy) and self._zero_norm.count >= _LASTING
                self._had_gradient = True
            self._nan_norm.add(not math.isfinite(norm), where, loss)
            self._zero_norm.add(norm == 0, where, loss)
        position = step if self._by_step and step is not None else line_number
        self._finding = self._watch.add(position, None if self._policy else loss, norm)

    def finish(self) -> None:
        self._has_finished = True

    def add_overflow(self, scale: float) -> None:
        """Add a step that an fp16 scaler skipped, and the scale that it fell to."""
        self._overflows += scale != self._scale  # Every rank reports the same step.
        self._scale = scale
        self.scales_loss = True
        self._since_overflow = 0

    def _has_won(self, margin: float | None) -> bool:
        """Return whether wide margins can explain a preference loss of 0, which is also how a logger prints NaN."""
        if margin is not None:
            return 0 < margin < math.inf
        return bool(self._trend.latest) and self._trend.latest[-1] < _NO_PREFERENCE / 2

    def _add_loss(self, loss: float, where: str) -> None:
        if loss != 0:  # A logger that hides NaN prints 0, which is no recovery.
            self._nan_loss.add(False, where)
        self._zero_loss.add(loss == 0, where)
        self._since_overflow += 1
        if self._since_overflow >= _LASTING:
            self._overflows = 0
            self._scale = math.inf
        if loss > 0 and not self._policy:
            level = max(self._best, _NO_PREFERENCE * self._preference)
            self._high.add(loss > max(1.8 * level, level + 0.5), where)
            if self._trend.latest:
                self._best = min(self._best, max(loss, self._trend.latest[-1]))
            self._trend.add(loss)

    @property
    def may_be_settling(self) -> bool:
        """No step has had a gradient yet, and a loss scaler might still be skipping them all."""
        return not (self._had_gradient or self._policy or self._has_finished) and self._step <= _MAX_OVERFLOWS

    def _are_zero_norms_explained(self) -> bool:
        """Return whether a norm of 0 is only not measured, or marks the steps that a scaler skips."""
        if self._zero_norm.learning:
            return True
        is_brief = self._had_gradient and self._zero_norm.count < 2 * _LASTING
        return self.scales_loss and (self.may_be_settling or is_brief)

    def is_sound(self, has_finished: bool) -> bool:
        """Return whether the entries show healthy training, given that they show no failure."""
        if self._policy:
            return has_finished or (self._entries >= _LASTING and not self._zero_norm.count)
        losses = self._trend.latest
        if has_finished:
            return self._preference or not self._trend.has_risen()
        if self._zero_norm.count and not self._had_gradient and not self._zero_norm.learning:
            return False
        if self._zero_loss.count:
            return self._entries >= _LASTING and bool(losses) and (self._preference or losses[-1] < _SMALL_LOSS)
        if self._preference and self._best < _NO_PREFERENCE / 2:  # Its late batches swing between won and lost.
            return not self._high.count
        return self._trend.is_sound()

    def failure(self) -> Finding | None:
        """Return a failure plain enough to be the cause of any error that follows it."""
        if self._finding and not (self._finding.mode == "no_gradient" and self._are_zero_norms_explained()):
            return self._finding
        if self._unearned_zero.count >= _LASTING:
            since = self._unearned_zero.since
            return Finding("loss_collapse", f"The preference loss is exactly 0 from {since} on, with no lead to show.")
        if self._nan_loss.count:
            return Finding("nonfinite", f"The loss is NaN or infinite from {self._nan_loss.since} on.")
        if self._scale <= _MIN_LOSS_SCALE or self._overflows >= _MAX_OVERFLOWS:
            return Finding("nonfinite", f"The gradients keep overflowing; the loss scale fell to {self._scale:g}.")
        return None

    def suspicion(self) -> Finding | None:
        """Return a failure that explains the run only if no error does."""
        if self._zero_loss.count and self._nan_norm.count and not self._policy:
            return Finding(
                "loss_collapse", f"The loss is exactly 0 from {self._zero_loss.since} on, with a NaN gradient."
            )
        if self._nan_eval.count:
            return Finding("nonfinite", f"The evaluation loss is NaN or infinite from {self._nan_eval.since} on.")
        # A scaler may skip the first few steps, so a norm that was never finite gets one entry more.
        if self._nan_norm.count >= _LASTING + (not self._had_gradient) and not self._nan_norm.learning:
            return Finding("nonfinite", f"The gradient norm is NaN or infinite from {self._nan_norm.since} on.")
        flat = len(self._trend.latest) >= 2 * _LASTING and len(set(self._trend.latest)) == 1
        is_skipping = self.scales_loss and self.may_be_settling
        if flat and self._best > 0.1 and not self._had_gradient and not is_skipping:
            return Finding("no_gradient", f"The loss never moves from {self._best:g}.")
        return self._smooth_rise() or self._bad_ending()

    def hint(self) -> Finding | None:
        """Return a failure that rests on a few entries, so that any error says more."""
        return self._bad_start() or self._climb()

    def _bad_start(self) -> Finding | None:
        norms = self._nan_norm
        if self._had_gradient or norms.count < 2:
            return None
        if norms.learning and (self._has_finished or norms.count >= _LONG_RUN):
            return None
        evidence = f"Every gradient norm from {norms.since} on is NaN or infinite."
        return Finding("nonfinite", f"{evidence} In fp16, a loss scaler skips its first few steps, and goes on.")

    def _climb(self) -> Finding | None:
        entries = self._trend.climb()
        losses = self._trend.latest
        if not entries or (self._preference and losses[-1] < 1.5 * _NO_PREFERENCE):
            return None
        evidence = f"The loss fell to {min(losses):.3g}, and then climbed to {losses[-1]:.3g}"
        return Finding("divergence", f"{evidence} over the last {entries} entries.")

    def _bad_ending(self) -> Finding | None:
        """Return what is wrong with the last entries, where the log stops before it could show a recovery."""
        if self._has_finished:
            return None
        if self._nan_norm.count and self._had_gradient:
            evidence = f"The log ends on a NaN or infinite gradient norm, from {self._nan_norm.since} on."
            return Finding("nonfinite", f"{evidence} In fp16, a loss scaler skips a few such steps, and goes on.")
        losses = list(self._trend.latest)
        is_memorised = bool(losses) and losses[-1] < _SMALL_LOSS
        has_won = self._preference and self._zero_loss.count > 0 and not self._unearned_zero.count
        if self._zero_norm.count and not (self._are_zero_norms_explained() or is_memorised or has_won):
            return Finding(
                "no_gradient", f"The log ends on a gradient norm of exactly 0, from {self._zero_norm.since} on."
            )
        earlier = losses[: -self._high.count]
        if not self._high.count or not earlier or is_falling(losses):
            return None
        before = earlier[-_LASTING:]
        is_steep = losses[-1] > max(2 * max(before), max(before) + 1)
        if is_steep and math.log(losses[-1] / median(before)) > 4 * noise(earlier):
            evidence = f"The log ends on a steep rise: the loss went from {before[-1]:.3g} to {losses[-1]:.3g}"
            return Finding("divergence", f"{evidence}, from {self._high.since} on.")
        return None

    def _smooth_rise(self) -> Finding | None:
        """Find a lasting rise that is too small for the live rule. It shows here, since entries average many steps."""
        losses = list(self._trend.latest)
        if self._high.count < _LASTING or is_falling(losses):
            return None
        if math.log(median(losses[-_LASTING:]) / self._best) < 5 * noise(losses):
            return None
        return divergence(self._best, losses[-1], self._high.since)
