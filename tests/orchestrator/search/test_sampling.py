"""Sampling, failure patterns and objectives, which need no worker."""

from benchmarks.steering import failed_share, sweep
from engine.failures.modes import Failure
from orchestrator.results.failures import group_failures
from orchestrator.search.failures import is_futile
from orchestrator.store.records import Trial
from tests.engine.plain import config_for


def trial(number=0, params=(), mode=None, settings=(), **fields):
    failure = mode and Failure(mode=mode, phase="train", step=5, evidence="", remedy="")
    given = {"state": "failed" if mode else "complete", "config_digest": "", "data_digest": ""} | fields
    return Trial(number=number, params=dict(params), config=config_for("any", settings), failure=failure, **given)


def test_the_sampler_steers_away_from_failures():
    informed, blind = ([t for seed in (0, 1, 2) for t in sweep(name, seed, 30)[15:]] for name in ("tpe", "random"))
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
    fields = {"evaluations": evaluations, "total_steps": 4 * every, "metrics": {"base_eval_loss": 2.4}}
    return trial(settings={"optimizer.warmup": warmup}, state=state, **fields)
