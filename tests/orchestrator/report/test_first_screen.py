"""What the top of a report says of preferences, and of a classifier whose loss flatters it."""

import html
import re

from orchestrator.metrics.scoring import Score
from orchestrator.report.page import Contents, render
from orchestrator.spec.objectives import Objective
from orchestrator.store.eval_results import Classification, EvalResult
from orchestrator.store.records import Trial
from tests.orchestrator.made_up import CONFIG

LOSSES = {"eval_loss": 0.3, "base_eval_loss": 2.4}


def top(objective, metrics, judgements=()):
    same = {"config": CONFIG, "config_digest": "", "data_digest": "", "state": "complete", "params": {}}
    trials = [Trial(number=number, metrics=own, **same) for number, own in enumerate(metrics)]
    page = render(Contents("x", [Objective(name=objective)], trials, lambda *_: [], [], [], None, judgements))
    return " ".join(html.unescape(re.sub("<.*?>", " ", re.search("<header>.*</header>", page, re.S)[0])).split())


def test_a_preference_sweep_leads_with_the_winners_share_of_pairs():
    metrics = [LOSSES | {"preference_accuracy": share, "reward_margin": 1} for share in (0.625, 0.8125)]
    text = top("preference_accuracy", metrics)
    assert text.index("Trial 1 leads") < text.index("Prefers the better answer 81.2% chance is 50%")
    assert text.index("Prefers the better answer") < text.index("Loss on held-out examples")
    assert "Prefers" not in top("eval_loss", [LOSSES])


def test_a_low_loss_does_not_hide_a_constant_answer():
    classes = Classification(
        labels=["no", "yes"], confusion=[[0, 1, 0], [0, 3, 0]], no_label=0, base_no_label=4, majority_label="yes"
    )
    of = {"trial": 0, "data_digest": "", "examples": 4, "classification": classes}
    constant, better = ({"accuracy": Score(adapter=own, base=0, constant=0.75)} for own in (0.75, 1))
    judgements = [
        EvalResult(kind="held_out", source="the held-out data", metrics=constant, **of),
        EvalResult(kind="test", source="data.test", metrics=better, **of),
    ]
    text = top("eval_loss", [LOSSES], judgements)
    assert "accuracy 0.7500 0.0000 before tuning; 0.7500 for a constant answer" in text
    assert "On the held-out data: Trial 0 does not beat always answering 'yes' on accuracy." in text
    assert "On the test data 1.0000 accuracy; 0.0000 before tuning; 0.7500 for a constant answer" in text
