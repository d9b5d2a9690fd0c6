import math

import pytest

from engine.command.steps import StepGuard
from engine.failures.modes import TrialError


def mode_of(norms, scales_loss, **others):
    guard = StepGuard(scales_loss)
    try:
        for step, norm in enumerate(norms, 1):
            guard.add(step, {"train_loss": 2.0, "grad_norm": norm, **others})
        guard.refuse_if_untrained()
    except TrialError as error:
        return error.finding.mode
    return None


@pytest.mark.parametrize(("overflow", "mode"), [(math.inf, "nonfinite"), (math.nan, "nonfinite"), (0, "no_gradient")])
def test_overflows_are_a_failure_only_without_a_scaler_or_without_an_end(overflow, mode):
    recovers = [overflow] * 18 + [1.0] * 5 + [overflow] * 12 + [1.0]
    assert mode_of(recovers, scales_loss=True) is None
    assert mode_of(recovers, scales_loss=False) == mode
    assert mode_of([overflow] * 60 + [1.0], scales_loss=True) == mode
    assert mode_of([overflow] * 8, scales_loss=True) == mode


def test_a_policy_may_have_no_gradient_in_a_short_run():
    assert mode_of([0] * 8, scales_loss=False, reward=0.0) is None
