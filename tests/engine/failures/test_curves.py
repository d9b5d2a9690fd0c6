import math
import random

import pytest

from engine.failures.curves import CurveWatch


def first_finding(losses, norms=None):
    watch = CurveWatch()
    for step, (loss, norm) in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True), 1):
        if finding := watch.add(step, loss, norm):
            return step, finding.mode
    return None


def noisy(levels, spread, seed):
    rng = random.Random(seed)
    return [level * rng.lognormvariate(0, spread) for level in levels]


@pytest.mark.parametrize("seed", range(10))
def test_a_loss_that_blows_up_at_once_is_caught_within_a_few_steps(seed):
    step, mode = first_finding([2.0, *noisy([15] * 11, 0.15, seed)])
    assert mode == "divergence"
    assert step <= 7


def test_a_slow_lasting_rise_is_divergence():
    levels = [1.0] * 100 + [1 + step / 20 for step in range(200)]
    assert first_finding(noisy(levels, 0.2, 0))[1] == "divergence"


@pytest.mark.parametrize("spread", [0.1, 0.5, 0.9])
def test_the_noise_of_single_examples_is_healthy(spread):
    levels = [1 + 1.5 * math.exp(-step / 40) for step in range(300)]
    assert [seed for seed in range(40) if first_finding(noisy(levels, spread, seed))] == []


@pytest.mark.parametrize(
    "losses",
    [
        [2.0, 14, 13, 12, 2.2, 1.9, 1.8, 1.7],
        [2.0, 30, 24, 19, 14, 11, 8, 5, 3, 2],
        [1.0] * 100 + [9.0] * 20 + [1.0] * 50,
        [0.2, 3, 3.5, 2.8, 3.1, 2.9, 3.3, 2.7, 3, 3],
        [2.0, 1.9, 0, 1.8, 0, 0, 1.7],
    ],
    ids=["early spike", "spike that decays", "long spike", "easy first batch", "stray zeros"],
)
def test_a_passing_upset_is_healthy(losses):
    assert first_finding(losses) is None


def test_memorising_the_data_is_healthy():
    losses = [2 * 0.6**step for step in range(30)] + [0.0] * 100
    assert first_finding(losses, losses) is None


@pytest.mark.parametrize("norm", [0.0, 1.0, math.nan, None])
def test_a_jump_to_zero_is_a_collapse(norm):
    assert first_finding([2.1, 1.9, 2.0, 0, 0, 0], [1, 1, 1, norm, norm, norm]) == (6, "loss_collapse")


def test_a_lasting_zero_gradient_is_no_gradient():
    assert first_finding([2.0] * 8, [0.0] * 8) == (5, "no_gradient")
    assert first_finding([2.0] * 20, [1.0] * 5 + [0.0] * 15) == (15, "no_gradient")
    assert first_finding([2.0] * 20, [0.0, 0.0, 0.0, 1.0] * 5) is None


def test_missing_and_nonfinite_values_are_left_to_the_caller():
    assert first_finding([None, math.nan, math.inf] * 9, [None, math.inf, math.nan] * 9) is None


def test_the_evidence_says_where_and_how_far():
    watch = CurveWatch()
    findings = [watch.add(step, loss, 1.0) for step, loss in enumerate([2, 15, 15, 15, 15, 15], 1)]
    assert findings[-1].evidence == "The loss rose from about 2 to 15, and stayed high from step 2 on."


def preference_finding(losses, norms=None, swing=1.0):
    watch = CurveWatch(preference_swing=swing)
    found = (watch.add(step, *pair) for step, pair in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True)))
    return next((finding.mode for finding in found if finding), None)


@pytest.mark.parametrize(
    ("losses", "norms"),
    [
        ([math.log(2), 0.4] + [0.0] * 30, [5.0, 3.0] + [0.0] * 30),  # every margin is wide at once
        ([0.5] * 40, [1.0] * 5 + [0.0] * 35),  # KTO, with every answer far below the baseline
        ([math.log(2)] + [1e-4] * 30 + [1.5] * 30, None),  # harder pairs after easy ones
    ],
)
def test_what_ends_a_supervised_run_is_ordinary_under_a_preference_loss(losses, norms):
    assert first_finding(losses, norms)
    assert preference_finding(losses, norms) is None


def test_a_preference_loss_still_fails_when_it_blows_up_or_never_has_a_gradient():
    assert preference_finding([math.log(2), *noisy([25] * 11, 0.15, 0)]) == "divergence"
    assert preference_finding([math.log(2)] * 12, [0.0] * 12) == "no_gradient"


def test_a_larger_beta_may_lose_more_on_a_pair():
    losses = [math.log(2)] * 16 + [4.0] * 30
    assert (preference_finding(losses), preference_finding(losses, swing=5.0)) == ("divergence", None)
