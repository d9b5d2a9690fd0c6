"""Judging a program's training steps by their losses and gradient norms."""

import math
from collections.abc import Mapping

from engine.failures.curves import CurveWatch
from engine.failures.modes import TrialError

# An fp16 scaler that starts at 2**32 skips about 20 steps.
_MOST_SKIPPED_STEPS = 40
# Sparse rewards leave many steps without a gradient.
_POLICY_PATIENCE = 50


class StepGuard:
    """Takes the steps of one training in order, and raises a `TrialError` once it has failed."""

    def __init__(self, scales_loss: bool) -> None:
        """`scales_loss` allows for fp16's skipped steps, whose gradient norm is NaN, or 0 under DeepSpeed."""
        self._scales_loss = scales_loss
        self._curve: CurveWatch | None = None
        self._is_policy = False
        self._steps = 0
        self._skipped_in_a_row = 0
        self._last_norm = 0.0

    @property
    def has_steps(self) -> bool:
        return self._steps > 0

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        loss = metrics["train_loss"]
        norm = metrics.get("grad_norm")
        if not math.isfinite(loss):
            raise TrialError("nonfinite", f"The loss is {loss} at step {step}.")
        if not self._curve:
            self._is_policy = "reward" in metrics  # the size of such a loss means nothing
            swing = 1.0 if "rewards/margins" in metrics else None
            self._curve = CurveWatch(_POLICY_PATIENCE) if self._is_policy else CurveWatch(preference_swing=swing)
        self._steps += 1

        if norm is None or 0 < norm < math.inf:
            self._skipped_in_a_row = 0
        else:
            self._skipped_in_a_row += 1
            self._last_norm = norm
            may_be_overflow = self._scales_loss and self._skipped_in_a_row <= _MOST_SKIPPED_STEPS
            if norm != 0 and not may_be_overflow:
                raise TrialError("nonfinite", f"The gradient norm is {norm} at step {step}.")
            if norm == 0 and loss != 0 and may_be_overflow:
                norm = None
        finding = self._curve.add(step, None if self._is_policy else loss, norm)
        if finding:
            raise TrialError(finding.mode, finding.evidence)

    def refuse_if_untrained(self) -> None:
        """Raise a `TrialError` if every step was skipped. A short run may end before the fp16 scaler has settled."""
        if self._is_policy or not self.has_steps or self._skipped_in_a_row < self._steps:
            return
        evidence = f"The gradient norm is {self._last_norm:g} in all {self._steps} steps, so nothing was learned."
        raise TrialError("no_gradient" if self._last_norm == 0 else "nonfinite", evidence)
