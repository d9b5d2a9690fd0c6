"""Logs of preference training, whose loss starts at ln 2 and may rightly reach 0."""

import pytest

from tests.engine.made_up_logs import FORMATS, NAN, read, trainer

WON = [0.6931, 0.41, 0.12, 0.03, 0.0, 0.0, 0.0, 0.0]
# Late in a run most batches are won, and a few in a row are not.
NOISY = [0.6931, 0.52, 0.3, 0.2, 0.12, 0.08, 0.05, 0.04, 0.04, 0.03, 0.62, 0.65, 0.7]


def dpo(losses, margins, **extra):
    pairs = zip(losses, margins, strict=True)
    return "".join(trainer([loss], **{"rewards/margins": margin}, **extra) for loss, margin in pairs)


LOGS = {
    "every pair won": ("none", dpo(WON, [0, 0.8, 2.5, 5, 11, 12, 13, 13])),
    "won from the first entry": ("none", dpo([0.21, 0.0, 0.0, 0.0], [4, 12, 13, 14])),
    "won, and no gradient left": ("none", trainer([*WON, 0, 0, 0], [3, 2, 1, 0.3, *[0.0] * 7])),
    "won, in a table": ("none", FORMATS["notebook"](WON)),
    "some pairs lost": ("none", trainer(NOISY)),
    "the same from another start": ("loss_collapse", trainer([2.1, *WON[1:]])),
    "hidden NaN": ("loss_collapse", dpo(WON, [0, 0.8, 2.5, 5, NAN, NAN, NAN, NAN])),
    "hidden NaN gradient": ("loss_collapse", trainer(WON, [3, 2, 1, 0.3, NAN, NAN, NAN, NAN])),
    "no margin to show for it": ("loss_collapse", dpo([0.0] * 4, [0.0] * 4)),
    "a jump": ("loss_collapse", trainer([0.6931, 0.68, 0.0, 0.0, 0.0])),
    "stuck": ("no_gradient", dpo([0.6931] * 6, [0.0] * 6, grad_norm=0.0)),
    "blown up": ("divergence", dpo([0.6931, 0.6, 0.5, 4, 9, 14, 16, 19], [0, 0.2, 0.5, -3, -8, -13, -15, -18])),
}


@pytest.mark.parametrize(("expected", "log"), LOGS.values(), ids=LOGS)
def test_a_preference_loss_is_judged_by_its_own_rules(expected, log):
    assert read(log).mode == expected
