"""The sampler's and the rungs' decisions, on made-up and on recorded curves."""

import math
import random
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.recorded import Table, replay
from benchmarks.simulation import best, simulate, trainings
from orchestrator.results.ranking import point, seed_groups
from orchestrator.search.rungs import SuccessiveHalving
from orchestrator.search.warm_start import PriorSweeps
from orchestrator.spec.loading import load_spec

RATES = {"space.optimizer.lr": {"low": 1e-6, "high": 0.1, "log": True}}
GRID = {"space.optimizer.lr": [round(1e-4 * 1.5**n, 6) for n in range(16)], "search.sampler": "grid"}


def spec_of(given):
    return load_spec({"model.name": "a/b", "data.train": "d.csv", "train.steps": 80, "adapter.alpha": 32} | given)


def bowl(centre, fails=lambda config, step: False, luck=lambda config: 0):
    def curves(config, step):
        end = 1 + 0.02 * math.log(config.optimizer.lr / centre) ** 2 + 0.1 / config.adapter.rank + luck(config)
        return 9.0 if not step else math.nan if fails(config, step) else end + 1 / step

    return curves


def steps(trials):
    return Counter(trial.metrics["steps"] for trial in trials)


def test_sixteen_trials_cost_four_and_a_quarter_trainings_and_the_best_completes_with_a_high_rate_near_it():
    spec = spec_of(GRID)
    trials = simulate(spec, bowl(2e-3))
    assert steps(trials) == {10: 12, 30: 2, 80: 2}
    assert [trial.number for trial in trials if trial.state == "complete"] == [7, 13]
    assert trainings(trials) == SuccessiveHalving(spec).work(16) == 4.25


def test_a_promoted_trial_that_fails_gives_its_place_to_the_next():
    trials = simulate(spec_of(GRID), bowl(1, lambda config, step: config.optimizer.lr > 7e-3 and step > 30))
    assert [trial.state for trial in trials[9:]] == ["complete"] * 2 + ["failed"] * 5


def test_rates_that_are_nearly_the_same_leave_a_place_for_a_late_winner():
    def curves(config, step):
        return bowl(1e-3 if step == 10 else 3e-3)(config, step)

    trials = simulate(spec_of(GRID | {"space.optimizer.lr": [0.9e-3, 1e-3, 1.1e-3, 1.2e-3, 3e-3]}), curves)
    assert best(trials) == trials[4].metrics["eval_loss"]


def test_a_free_place_does_not_go_to_a_trial_that_learns_nothing():
    spec = spec_of(GRID | {"space.optimizer.lr": [1e-3, 1e-11]})
    assert [trial.state for trial in simulate(spec, bowl(1e-3))] == ["complete", "pruned"]


def test_no_trial_is_judged_while_any_could_be_warming_up():
    assert min(steps(simulate(spec_of(GRID | {"space.optimizer.warmup": [0.0, 0.2]}), bowl(2e-3)))) == 20
    assert steps(simulate(spec_of(GRID | {"optimizer.warmup": 0.45}), bowl(2e-3))) == {40: 14, 80: 2}


def test_later_trials_go_on_only_if_they_rank_among_all_so_far():
    first = simulate(spec_of(GRID), bowl(5e-3))
    more = {"space.optimizer.lr": [*GRID["space.optimizer.lr"], 1e-5, 5e-3]}
    trials = simulate(spec_of(GRID | more), bowl(5e-3), earlier=[trial.model_copy(deep=True) for trial in first])
    assert trials[:16] == first
    assert [(trial.state, trial.metrics["steps"]) for trial in trials[16:]] == [("pruned", 10), ("complete", 80)]


@pytest.mark.parametrize("sampler", ["grid", "random", "tpe"])
def test_the_seeds_of_a_setting_go_on_together_by_their_mean(sampler):
    rates = [16e-3, 8e-3, 4e-3, 2e-3, 1e-3]
    spec = spec_of({"space.seed": [0, 1, 2], "space.optimizer.lr": rates, "search.sampler": sampler})

    def luck(config):
        return (config.optimizer.lr == 1e-3) * (-0.5 if config.seed == 1 else 0.25)

    found = seed_groups(simulate(spec, bowl(16e-3, luck=luck)))
    reached = {setting[0].params["optimizer.lr"]: [trial.metrics["steps"] for trial in setting] for setting in found}
    assert [reached[rate] for rate in rates] == [[80] * 3, [80] * 3, [30] * 3, [10] * 3, [10] * 3]


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([1, 2, 3, 7, 80]), st.integers(1, 2))
def test_any_sweep_ends_with_an_adapter_no_point_twice_and_few_checkpoints(seed, count, length, seeds):
    def curves(config, step):
        chance = random.Random(f"{seed} {config.optimizer.lr} {config.adapter.rank}")
        return math.nan if step and chance.random() < 0.2 * step / length else 2 - bool(step) * chance.random()

    space = {"space.adapter.rank": [4, 8, 16], "space.seed": list(range(seeds)), "search.sampler": "random"}
    spec = spec_of(
        GRID
        | space
        | {"space.optimizer.lr": GRID["space.optimizer.lr"][:8], "search.trials": count}
        | {"train.steps": length}
    )
    trials = simulate(spec, curves)
    assert len({point(trial.params) for trial in trials}) == len(trials) == min(count, 24 * seeds)
    assert best(trials) < math.inf or all(trial.failure for trial in trials)
    for trial in trials:
        trial.state = "paused" if trial.state == "pruned" else trial.state
    assert len(SuccessiveHalving(spec).contenders(trials)) <= 4 * seeds


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_small_space_is_tried_once_through(sampler):
    space = {"space.optimizer.lr": [1e-4, 1e-3, 1e-2], "space.adapter.rank": {"low": 2, "high": 5}}
    trials = simulate(spec_of(space | {"search.sampler": sampler, "search.trials": 30}), bowl(1e-3))
    assert len({point(trial.params) for trial in trials}) == len(trials) == 12


@pytest.mark.parametrize("pruner", ["auto", "none"])
@pytest.mark.parametrize(
    ("centre", "rates"), [(1e-2, [5e-4, 1.3e-3, 3.2e-3, 8e-3, 2e-2]), (7e-5, [5e-4, 1.3e-3, 2e-4, 8e-5, 3.2e-5])]
)
def test_it_starts_from_what_is_known_and_brackets_the_rate(pruner, centre, rates):
    space = RATES | {"space.adapter.rank": [4, 32, 8], "space.adapter.targets": ["attention", "all"]}
    trials = simulate(spec_of(space | {"search.trials": 10, "train.steps": 800, "search.pruner": pruner}), bowl(centre))
    assert [trial.params["optimizer.lr"] for trial in trials[:5]] == pytest.approx(rates, rel=0.1)
    assert {(trial.params["adapter.rank"], trial.params["adapter.targets"]) for trial in trials[:5]} == {(32, "all")}
    assert all(1 / 4 < trial.params["optimizer.lr"] / centre < 4 for trial in trials[5:7])


def test_a_start_that_diverges_is_followed_by_a_lower_rate():
    trials = simulate(spec_of(RATES | {"search.trials": 6}), bowl(1e-3, lambda config, _: config.optimizer.lr > 6e-4))
    assert [trial.state == "failed" for trial in trials[:2]] == [True, False]


def test_a_poor_known_setting_does_not_draw_the_search_to_itself_by_being_the_first_to_complete():
    given = RATES | {"search.trials": 16, "search.start_with": [{"optimizer.lr": 2e-6}]}
    known, *others = simulate(spec_of(given), bowl(5e-3))
    assert known.state == "complete"
    assert sum(1e-3 < trial.params["optimizer.lr"] < 2.5e-2 for trial in others) >= 12


def test_an_earlier_sweep_gives_the_start_though_its_losses_were_lower_and_its_space_was_another():
    old = spec_of(RATES | {"space.adapter.rank": [4, 12], "search.trials": 16})
    earlier, prior = simulate(old, bowl(2e-2, luck=lambda _: -0.9)), PriorSweeps()
    prior.learn(earlier, old.search.objectives)
    new = spec_of(RATES | {"space.adapter.rank": [4, 16, 64], "search.trials": 3})
    taught, alone = simulate(new, bowl(2e-2), prior=prior), simulate(new, bowl(2e-2))
    winner = next(trial for trial in earlier if trial.metrics.get("eval_loss") == best(earlier))
    assert taught[0].params == winner.params | {"adapter.rank": 16}
    assert 1 < best(taught) < best(alone)
    assert len(simulate(spec_of(RATES | {"search.trials": 12}), bowl(2e-2), prior=prior)) == 12


@pytest.mark.parametrize(("name", "tolerated"), [("short", 0.005), ("overfit", 0.01), ("long", 0.014)])
def test_on_recorded_curves_pausing_is_cheap_and_loses_little(name, tolerated):
    """Without a place for a high rate, the last two lose over 1.6%."""
    cost, gaps, _ = replay(Table(name), 10, {})
    assert cost <= 4.5
    assert fmean(gaps) < tolerated


def test_under_a_generated_objective_the_loss_judges_first_and_the_score_from_halfway():
    def score(config, step):  # best at a lower learning rate than the loss is
        return 0 if step <= 10 else 1 - 0.01 * math.log(config.optimizer.lr / 1.1e-3) ** 2

    spec = spec_of(GRID | {"search.objective": "json_f1"})
    trials = simulate(spec, bowl(2e-3), scores=score)
    assert trainings(trials) == SuccessiveHalving(spec).work(16) <= 5.5
    assert not any(trial.scores for trial in trials if trial.metrics["steps"] == 10)
    assert [trial.number for trial in trials if trial.state == "complete"] == [6, 7]


def test_where_the_score_is_flat_the_loss_decides():
    trials = simulate(spec_of(GRID | {"search.objective": "json_f1"}), bowl(2e-3), scores=lambda config, step: 0)
    assert [trial.number for trial in trials if trial.state == "complete"] == [7, 8]


def test_the_loss_has_no_say_where_speed_ranks_the_trials():
    spec = spec_of(GRID | {"search.objective": "tokens_per_second"})
    trials = simulate(spec, bowl(2e-2), scores=lambda config, step: 1 / config.optimizer.lr)
    assert [trial.number for trial in trials if trial.state == "complete"] == [0, 1]
