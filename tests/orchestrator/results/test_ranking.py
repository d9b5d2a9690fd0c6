"""Which trial wins."""

import optuna
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.results.ranking import pareto_front, ranked
from orchestrator.spec.loading import load_spec
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial

CONFIG = load_spec({"model.name": "a/b", "data.train": "d.csv"}).trial({})
OBJECTIVES = [Objective(name="bleu"), Objective(name="peak_memory_gib")]


def trial(number, state="complete", **metrics):
    return Trial(
        number=number, state=state, metrics=metrics, params={}, config=CONFIG, config_digest="", data_digest=""
    )


def test_only_complete_trials_rank_and_loss_breaks_a_tie():
    trials = [
        trial(0, bleu=10, eval_loss=0.5),
        trial(1, bleu=30, eval_loss=2),
        trial(2, "pruned", bleu=90, eval_loss=0.1),
        trial(3, bleu=30, eval_loss=1),
        trial(4, eval_loss=0.2),
    ]
    assert [found.number for found in ranked(trials, OBJECTIVES[:1])] == [3, 1, 0, 4]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=8))
def test_the_pareto_front_is_optunas(scores):
    study = optuna.create_study(directions=["maximize", "minimize"])
    study.add_trials([optuna.trial.create_trial(values=list(values)) for values in scores])
    trials = [trial(number, bleu=bleu, peak_memory_gib=memory) for number, (bleu, memory) in enumerate(scores)]
    assert {found.number for found in pareto_front(trials, OBJECTIVES)} == {best.number for best in study.best_trials}
