"""Sampling, failure patterns and objectives, which need no worker."""

import pytest

from benchmarks.steering import failed_share, simulate
from engine.failures.modes import Failure
from orchestrator.report.failures import group_failures
from orchestrator.search.futility import is_futile
from orchestrator.search.objectives import bleu, exact_match, rouge_l
from orchestrator.search.pruning import cannot_catch_up
from orchestrator.store.records import Trial
from tests.engine.plain import config_for


def trial(number=0, params=(), mode=None, settings=(), **fields):
    failure = mode and Failure(mode=mode, phase="train", step=5, evidence="", remedy="")
    given = {"state": "failed" if mode else "complete", "config_digest": "", "data_digest": ""} | fields
    return Trial(number=number, params=dict(params), config=config_for("any", settings), failure=failure, **given)


def test_the_sampler_steers_away_from_failures():
    informed, blind = ([t for seed in (0, 1, 2) for t in simulate(name, seed, 30)[15:]] for name in ("tpe", "random"))
    assert failed_share(informed) < 0.6 * failed_share(blind)


def test_a_pattern_is_stated_only_where_the_counts_support_it():
    trials = [
        trial(n, {"optimizer.eps": 10.0 ** (n - 12), "seed": n % 2}, "nonfinite" * (n < 5) or None) for n in range(12)
    ]
    assert group_failures(trials)[0].pattern == (
        "all 5 nonfinite trials have optimizer.eps ≤ 1e-08; none of the 7 above failed this way"
    )
    assert group_failures(trials[2:6])[0].pattern is None
    scattered = [trial(n, {"optimizer.eps": n}, "nonfinite" * (n % 3 == 1) or None) for n in range(12)]
    assert group_failures(scattered)[0].pattern is None


def test_a_sweep_is_futile_only_if_no_swept_setting_could_help():
    failures = [trial(n, mode="oom_device") for n in range(3)]
    assert is_futile(failures, ["optimizer.lr"])
    assert not is_futile(failures, ["optimizer.lr", "data.cutoff_len"])
    assert not is_futile([*failures, trial(3)], ["optimizer.lr"])


def curve(losses, every=10, state="running", warmup=0.0):
    evaluations = {every * number: loss for number, loss in enumerate(losses, 1)}
    return trial(settings={"optimizer.warmup": warmup}, state=state, evaluations=evaluations, total_steps=4 * every)


@pytest.mark.parametrize(
    ("candidate", "pruned"),
    [
        (curve([2.1]), True),
        (curve([2.1], every=1000), True),
        (curve([2.1], warmup=0.25), False),
        (curve([2.1, 2.09], warmup=0.25), True),
        (curve([1.9]), False),
        (curve([2.3, 1.85]), False),
        (curve([1.86, 1.85]), True),
        (curve([1.79, 1.69, 1.61]), False),
    ],
    ids=["behind", "longer", "warming-up", "warmed-up", "close", "slow-starter", "levelled-off", "ahead"],
)
def test_the_default_pruner_stops_only_what_cannot_catch_up(candidate, pruned):
    leader = curve([1.8, 1.7, 1.62, 1.6], state="complete")
    assert cannot_catch_up(candidate, [leader, candidate]) == pruned
    assert not cannot_catch_up(candidate, [candidate])


def test_exact_match_extracts_the_last_answer():
    answers, references = ["3 then #### 7", "#### 8", "no idea"], ["so #### 7", "#### 9", "#### 1"]
    assert exact_match(answers, references, r"#### (\d+)") == pytest.approx(1 / 3)
    assert exact_match([" a\n", "b"], ["a", "B"]) == 0.5


def test_rouge_and_bleu_read_chinese():
    assert rouge_l(["今天天气很好"], ["今天天气不好"]) == pytest.approx(5 / 6)
    assert rouge_l(["The café opens"], ["the café closes"]) == pytest.approx(2 / 3)
    assert 30 < bleu(["今天天气很好"], ["今天天气不好"]) < bleu(["今天天气很好"], ["今天天气很好"])
