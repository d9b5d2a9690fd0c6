"""The search's decisions, on made-up and on recorded curves."""

import json
import math
import random
import sys
from collections import Counter
from copy import deepcopy
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import recorded
from benchmarks.simulation import Program, best, simulate, trainings
from benchmarks.tables import open_table
from orchestrator.results.ranking import point, seed_groups
from orchestrator.search.policy import Search
from orchestrator.search.warm_start import PriorSweeps
from orchestrator.spec.loading import load_spec
from tests.support import SHARED

RANGE = {"space.optimizer.lr": {"low": 1e-6, "high": 0.1, "log": True}}
RANKS = {"space.adapter.rank": [4, 16, 64]}
DROPOUTS = {"space.adapter.dropout": [0.0, 0.1, 0.2]}


def spec_of(given):
    """The usual learning rate of this spec is 5e-4."""
    return load_spec({"model.name": "a/b", "data.train": "d.csv", "train.steps": 800, "adapter.alpha": 32} | given)


def command_of(given):
    space = {"space.args.lr": {"low": 1e-6, "high": 1e-2, "log": True}}
    return load_spec({"command.run": "train {args}", "search.objective": "reward"} | space | given)


def bowl(centre, fails=lambda config, step: False, extra=lambda config, step: 0):
    def curves(config, step):
        end = 1 + 0.02 * math.log(config.optimizer.lr / centre) ** 2 + 0.1 / config.adapter.rank
        return math.nan if fails(config, step) else end + extra(config, step) + 1 / step

    return curves


def whole(trials, key="optimizer.lr"):
    return [trial.params[key] for trial in trials if trial.state == "complete"]


def winner(trials):
    return next(trial for trial in trials if trial.state == "complete" and trial.metrics["eval_loss"] == best(trials))


def steps(trials):
    return Counter(trial.metrics["steps"] for trial in trials)


def conclusion(spec, trials):
    return Search(spec, lambda params: 5e-4).conclusion(trials)


@pytest.mark.parametrize("pruner", ["auto", "none", "median"])
@pytest.mark.parametrize(
    ("centre", "tried"),
    [(5e-4, [5e-4, 1e-3, 2.5e-4]), (2e-3, [5e-4, 1e-3, 2e-3, 4e-3]), (1.2e-4, [5e-4, 1e-3, 2.5e-4, 1.3e-4, 6.5e-5])],
)
def test_it_brackets_the_learning_rate_from_the_usual_one_and_stops(pruner, centre, tried):
    trials = simulate(spec_of(RANGE | {"search.pruner": pruner}), bowl(centre))
    assert [trial.params["optimizer.lr"] for trial in trials] == pytest.approx(tried, rel=0.1)
    assert pruner == "median" or steps(trials) == {800: len(tried)}


@pytest.mark.parametrize("early", [2e-5, 2e-2])
@pytest.mark.parametrize("more", [{}, {"search.trials": 16}, {"search.sampler": "random", "search.trials": 30}])
def test_the_learning_rate_that_leads_early_has_no_say(early, more):
    trials = simulate(
        spec_of(RANGE | more),
        lambda config, step: bowl(1e-3)(config, step) if step > 400 else 1 + bowl(early)(config, step),
    )
    assert 1 / 1.5 < winner(trials).params["optimizer.lr"] / 1e-3 < 1.5


def test_the_specs_own_values_are_the_start():
    first = simulate(spec_of(RANGE | RANKS | {"optimizer.lr": 1.25e-4, "adapter.rank": 16}), bowl(1e-4))[0]
    assert first.params == {"adapter.rank": 16, "optimizer.lr": 1.25e-4}


def test_a_sharp_optimum_between_two_runs_gets_one_more():
    trials = simulate(spec_of(RANGE), lambda config, step: 1 + 0.2 * math.log(config.optimizer.lr / 6.8e-4) ** 2)
    assert whole(trials) == [5e-4, 1e-3, 2.5e-4, 7.1e-4]


def test_a_flat_score_is_followed_until_it_rises():
    def reward(config, step):
        return step / 50 * max(0, 1 - abs(math.log10(config.args["lr"] / 1e-3)))

    trials = simulate(command_of({"args.lr": 4e-6}), reward, program=Program([25, 50]))
    assert max(trial.metrics["reward"] for trial in trials) > 0.8


def test_a_run_that_collapses_is_followed_by_a_lower_learning_rate():
    def reward(config, step):
        return 0.0 if config.args["lr"] > 8e-5 and step == 50 else 0.5 + config.args["lr"] * 1e3

    trials = simulate(command_of({}), reward, program=Program([25, 50], pauses=False))
    assert whole(trials, "args.lr")[:2] == [1e-4, 5e-5]


def test_a_start_that_diverges_is_followed_by_a_much_lower_learning_rate():
    trials = simulate(spec_of(RANGE), bowl(1e-3, lambda config, _: config.optimizer.lr > 3e-4))
    assert [(trial.state, trial.params["optimizer.lr"]) for trial in trials[:2]] == [
        ("failed", 5e-4),
        ("complete", 1.3e-4),
    ]
    assert winner(trials).params["optimizer.lr"] == pytest.approx(2.5e-4, rel=0.1)


def test_when_the_start_fails_at_any_learning_rate_other_settings_are_drawn():
    trials = simulate(spec_of(RANGE | RANKS), bowl(1e-3, lambda config, _: config.adapter.rank == 64))
    assert winner(trials).params["adapter.rank"] == 16
    assert 1 / 1.5 < winner(trials).params["optimizer.lr"] / 1e-3 < 1.5


def test_a_search_in_which_nothing_completes_ends_and_says_so():
    spec = spec_of(RANGE)
    trials = simulate(spec, lambda config, step: math.nan)
    assert conclusion(spec, trials) == "The search stopped, since none of its 20 configurations completed."


def test_other_settings_are_screened_at_the_best_learning_rate_and_it_says_what_it_left():
    spec = spec_of(RANGE | RANKS)
    trials = simulate(spec, bowl(1e-3))
    assert [(*trial.params.values(), trial.metrics["steps"]) for trial in trials[3:]] == [(4, 1e-3, 50), (16, 1e-3, 50)]
    assert conclusion(spec, trials) == (
        "The search is done: optimizer.lr 0.001 was not beaten by 0.0005 or 0.002, and no other setting "
        "promises more than the noise. Tried only in short runs: adapter.rank 4, 16. Not tried: other values of "
        "optimizer.lr; most combinations of settings. Set search.trials to search on."
    )


def test_the_conclusion_repeats_no_secret():
    spec = command_of({"space.args.source": ["https://a.example/x?sig=one", "https://a.example/x?sig=two"]})
    trials = simulate(spec, lambda config, step: -abs(math.log(config.args["lr"] / 1e-4)), program=Program([2, 16]))
    assert "Tried only in short runs: 1 value of args.source." in conclusion(spec, trials)


def test_two_settings_that_each_help_are_combined_without_a_second_bracket():
    def extra(config, step):
        return -config.adapter.dropout - 0.1 * (config.train.batch_size == 32)

    trials = simulate(spec_of(RANGE | DROPOUTS | {"space.train.batch_size": [8, 32]}), bowl(1e-3, extra=extra))
    assert winner(trials).params == {"adapter.dropout": 0.2, "optimizer.lr": 1e-3, "train.batch_size": 32}
    assert len(whole(trials)) == 5


def test_an_early_lead_that_proved_misleading_is_not_followed_again_but_another_settings_is():
    def extra(config, step):
        return config.adapter.dropout * (-2 if step <= 200 else 3) - 0.05 * (config.train.batch_size == 32)

    def curves(config, step):
        return bowl(1e-3, extra=extra)(config, step) + (step <= 200)

    trials = simulate(spec_of(RANGE | DROPOUTS | {"space.train.batch_size": [8, 32]}), curves)
    assert 0.1 not in whole(trials, "adapter.dropout")
    assert winner(trials).params == {"adapter.dropout": 0.0, "optimizer.lr": 1e-3, "train.batch_size": 32}


def test_a_promoted_trial_that_fails_gives_its_place_to_the_next():
    curves = bowl(
        1e-3,
        fails=lambda config, step: config.adapter.dropout == 0.2 and step > 300,
        extra=lambda config, step: -config.adapter.dropout,
    )
    assert winner(simulate(spec_of(RANGE | DROPOUTS), curves)).params["adapter.dropout"] == 0.1


def test_an_optimizer_with_learning_rates_of_its_own_gets_a_whole_run_and_its_own_bracket():
    cases = [
        {"low": 1e-5, "high": 1e-2, "log": True, "when": {"optimizer.name": "adamw"}},
        {"low": 1e-2, "high": 1.0, "log": True, "when": {"optimizer.name": "sgd"}},
    ]

    def curves(config, step):
        if config.optimizer.name == "adamw":
            return bowl(5e-4)(config, step)
        return bowl(0.4)(config, step) + (1 if step < 800 else -0.2)

    trials = simulate(spec_of({"space.optimizer.name": ["adamw", "sgd"], "space.optimizer.lr": cases}), curves)
    assert winner(trials).params == {"optimizer.name": "sgd", "optimizer.lr": 0.4}


def test_a_setting_that_a_winning_choice_turns_on_is_screened_too():
    space = {
        "space.optimizer.schedule": ["cosine", "step"],
        "space.optimizer.gamma": {"choices": [0.1, 0.5], "when": {"optimizer.schedule": "step"}},
    }

    def extra(config, step):
        return -(config.optimizer.schedule == "step") * (0.1 + config.optimizer.gamma / 5)

    assert winner(simulate(spec_of(RANGE | space), bowl(5e-4, extra=extra))).params["optimizer.gamma"] == 0.5


@pytest.mark.parametrize("listed", [[1e-3], [1e-5, 1e-3], [2e-5, 1e-4, 2e-4], [1e-4, 1.5e-4, 2e-4, 1e-1]])
def test_a_short_list_of_learning_rates_is_walked_to_its_best(listed):
    trials = simulate(spec_of({"space.optimizer.lr": listed}), bowl(3e-5))
    assert winner(trials).params["optimizer.lr"] == listed[0]


@pytest.mark.parametrize("learning_rates", [{"low": 0.0, "high": 1e-2}, {"low": 0.0, "high": 1e-2, "step": 1e-3}])
def test_a_range_from_zero_ends_though_each_lower_learning_rate_is_better(learning_rates):
    spec = command_of({"space.args.lr": learning_rates})
    trials = simulate(spec, lambda config, step: -config.args["lr"], program=Program([10]))
    assert 3 <= len(trials) < 20


@pytest.mark.parametrize("pauses", [True, False])
def test_with_no_learning_rate_the_winner_still_has_a_rival(pauses):
    spec = load_spec({"command.run": "train {args}", "search.objective": "reward", "space.args.depth": [1, 2, 3, 4]})
    trials = simulate(spec, lambda config, step: 1 / config.args["depth"], program=Program([1, 4, 16], pauses))
    assert whole(trials, "args.depth") == [1, 2]


@pytest.mark.parametrize("space", [RANGE, RANGE | RANKS | DROPOUTS])
def test_a_stated_count_is_spent_near_the_winner_and_mostly_on_short_runs(space):
    alone = simulate(spec_of(space), bowl(1e-3))
    trials = simulate(spec_of(space | {"search.trials": 16}), bowl(1e-3))
    assert [trial.params for trial in trials[: len(alone)]] == [trial.params for trial in alone]
    assert steps(trials) == {800: 4, 50: 12}
    assert all(5e-4 <= trial.params["optimizer.lr"] <= 2e-3 for trial in trials)


@pytest.mark.parametrize("more", [{}, {"search.trials": 4}])
def test_trials_that_an_earlier_release_paused_at_its_own_rung_are_taken_up(more):
    listed = {"space.optimizer.lr": [5e-4, 1.3e-3, 3.2e-3, 8e-3], "search.sampler": "grid", "search.pruner": "none"}
    paused = {"state": "paused", "rungs": {100: 2.0}, "evaluations": {}, "metrics": {"steps": 100}}
    earlier = [trial.model_copy(update=deepcopy(paused)) for trial in simulate(spec_of(listed), bowl(1e-3))]
    trials = simulate(spec_of(RANGE | more), bowl(1.1e-3), earlier=earlier)
    assert [trials[0].state, trials[3].state] == ["complete", "pruned"]
    assert 1e-3 <= winner(trials).params["optimizer.lr"] <= 1.3e-3


def test_an_extended_sweep_keeps_its_trials_and_follows_a_widened_range():
    narrow = spec_of({"space.optimizer.lr": {"low": 1e-4, "high": 1e-3, "log": True}})
    first = simulate(narrow, bowl(4e-3))
    assert "0.001 did best, at the top of its range" in conclusion(narrow, first)
    assert simulate(narrow, bowl(4e-3), earlier=first) == first
    assert whole(simulate(spec_of(RANGE), bowl(4e-3), earlier=first)) == [*whole(first), 2e-3, 4e-3, 8e-3]


@pytest.mark.parametrize(
    ("devices", "more"), [(2, {}), (8, {}), (2, {"search.trials": 12}), (4, {"search.trials": 16})]
)
def test_several_devices_start_at_once_and_find_what_one_does(devices, more):
    spec = spec_of(RANGE | DROPOUTS | more)
    search = Search(spec, lambda params: 5e-4)
    running = []
    for number, made in enumerate(simulate(spec, bowl(4e-3), devices=devices)[:devices]):
        assert search.propose(running, {}).params == made.params
        running.append(made.model_copy(update={"number": number, "state": "running", "rungs": {}, "evaluations": {}}))
    assert len(running) == devices
    trials = simulate(spec, bowl(4e-3, extra=lambda config, step: -config.adapter.dropout), devices=devices)
    assert winner(trials).params == {"adapter.dropout": 0.2, "optimizer.lr": 4e-3}


@pytest.mark.parametrize("sampler", ["grid", "random", "tpe"])
def test_the_seeds_of_a_configuration_go_on_together_by_their_mean(sampler):
    def extra(config, step):
        lucky = (config.adapter.dropout == 0.1) * (-0.5 if config.seed == 0 else 0.4)
        return lucky - 0.1 * (config.adapter.dropout == 0.2)

    spec = spec_of(DROPOUTS | {"space.seed": [0, 1, 2], "search.sampler": sampler})
    groups = seed_groups(simulate(spec, bowl(2e-4, extra=extra)))
    reached = {group[0].params["adapter.dropout"]: [trial.metrics["steps"] for trial in group] for group in groups}
    assert reached[0.2] == [800] * 3
    assert all(len(found) == 3 and len(set(found)) == 1 for found in reached.values())
    assert sampler == "random" or reached[0.1] == [50] * 3


def test_a_grid_runs_each_learning_rate_whole_until_it_is_past_the_best_and_screens_the_rest():
    space = RANKS | {"space.optimizer.lr": [2.5e-4, 1e-3, 4e-3, 1.6e-2], "search.sampler": "grid"}
    trials = simulate(spec_of(space), bowl(1e-3, extra=lambda config, step: 1 / config.adapter.rank))
    assert len(trials) == 12
    assert whole(trials) == [2.5e-4, 1e-3, 4e-3, 1e-3]
    assert winner(trials).params == {"adapter.rank": 64, "optimizer.lr": 1e-3}


def test_no_trial_is_judged_while_any_could_be_warming_up():
    assert min(steps(simulate(spec_of(RANGE | {"space.optimizer.warmup": [0.0, 0.2]}), bowl(2e-3)))) == 200
    assert min(steps(simulate(spec_of(RANGE | RANKS | {"optimizer.warmup": 0.45}), bowl(2e-3)))) == 400


@pytest.mark.parametrize("pauses", [True, False])
@pytest.mark.parametrize("pruner", ["auto", "median", "halving"])
@pytest.mark.parametrize(
    "warmup", [{"args.warmup_steps": 20}, {"args.warmup_steps": 0.5}, {"space.args.num_warmup_steps": [0, 20]}]
)
def test_no_program_is_stopped_inside_its_warm_up(warmup, pruner, pauses):
    spec = command_of(warmup | {"space.args.depth": [1, 2, 3], "search.trials": 8, "search.pruner": pruner})

    def reward(config, step):
        return step / 100 - config.args["depth"] - abs(math.log(config.args["lr"] / 1e-4))

    trials = simulate(spec, reward, program=Program(list(range(1, 41)), pauses))
    warming = [trial for trial in trials if trial.value_of("warmup_steps")]
    assert min(steps(warming)) > 20
    assert pruner == "halving" or any(trial.state == "pruned" for trial in trials)


def test_a_warm_up_that_only_the_trainer_shows_lets_a_trial_past_a_rung_and_moves_the_later_ones():
    spec = command_of({"space.args.depth": [1, 2]})
    trials = simulate(spec, lambda config, step: -config.args["depth"], program=Program([3, 10, 40], pauses=False))
    short = trials[-1]
    short.state = "running"
    search = Search(spec, lambda params: None)
    assert not search.promotion.decide(short, trials).go_on
    short.hyperparameters = {"warmup_steps": 20}
    assert search.promotion.decide(short, trials).go_on
    assert search.rungs.ahead(short, trials) == [0.55]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.integers(0, 999),
    st.sampled_from([None, 2, 7, 18]),
    st.sampled_from([1, 2, 3, 7, 80]),
    st.integers(1, 2),
    st.sampled_from(["tpe", "tpe", "random", "grid"]),
    st.integers(1, 3),
)
def test_any_sweep_ends_with_an_adapter_and_no_point_twice(seed, count, length, seeds, sampler, devices):
    def curves(config, step):
        chance = random.Random(f"{seed} {config.optimizer.lr} {config.adapter.rank}")
        return math.nan if chance.random() < 0.2 * step / length else 2 - chance.random()

    space = RANKS | {"space.seed": list(range(seeds)), "space.optimizer.lr": [1e-4 * 2**n for n in range(4)]}
    spec = spec_of(space | {"search.sampler": sampler, "search.trials": count, "train.steps": length})
    trials = simulate(spec, curves, devices=devices)
    assert len({point(trial.params) for trial in trials}) == len(trials)
    assert not count or len(trials) == min(count, 12 * seeds)
    assert all(trial.finished for trial in trials)
    assert best(trials) < math.inf or all(trial.failure for trial in trials)


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_small_space_is_tried_once_through(sampler):
    space = {"space.optimizer.lr": [1e-4, 1e-3, 1e-2], "space.adapter.rank": {"low": 2, "high": 5}}
    trials = simulate(spec_of(space | {"search.sampler": sampler, "search.trials": 30}), bowl(1e-3))
    assert len({point(trial.params) for trial in trials}) == len(trials) == 12


def test_a_poor_known_configuration_does_not_draw_the_search_to_itself():
    known, *others = simulate(spec_of(RANGE | {"search.start_with": [{"optimizer.lr": 2e-6}]}), bowl(1e-3))
    assert known.state == "complete"
    assert whole(others) == [5e-4, 1e-3, 2e-3]


def test_a_good_known_configuration_is_bracketed():
    trials = simulate(spec_of(RANGE | {"search.start_with": [{"optimizer.lr": 6e-4}]}), bowl(6e-4))
    assert whole(trials) == [6e-4, 1.2e-3, 3e-4]


def test_an_earlier_sweep_gives_the_start_though_its_losses_were_lower_and_its_space_was_another():
    old = spec_of(RANGE | {"space.adapter.rank": [4, 12]})
    earlier, prior = simulate(old, bowl(2e-2, extra=lambda config, step: -0.5)), PriorSweeps()
    prior.learn(earlier, old.search.objectives)
    new = spec_of(RANGE | RANKS)
    taught, alone = simulate(new, bowl(2e-2), prior=prior), simulate(new, bowl(2e-2))
    assert taught[0].params == winner(earlier).params | {"adapter.rank": 16}
    assert trainings(taught) < trainings(alone) / 2


def test_under_a_generated_objective_the_score_chooses_the_learning_rate_and_the_loss_screens_first():
    def score(config, step):  # best at a lower learning rate than the loss is
        return 1 - 0.02 * math.log(config.optimizer.lr / 5e-4) ** 2

    trials = simulate(spec_of(RANGE | RANKS | {"search.objective": "json_f1"}), bowl(4e-3), scores=score)
    assert whole(trials) == [5e-4, 1e-3, 2.5e-4]
    assert [trial.scores for trial in trials[3:]] == [{}, {}]


def test_where_the_score_is_flat_the_loss_decides():
    trials = simulate(spec_of(RANGE | {"search.objective": "json_f1"}), bowl(2e-3), scores=lambda config, step: 0)
    assert winner(trials).params["optimizer.lr"] == 2e-3
    assert len(trials) == 4


def test_the_loss_has_no_say_where_speed_ranks_the_trials():
    spec = spec_of({"space.adapter.rank": [4, 8, 16, 64], "search.objective": "tokens_per_second"})
    trials = simulate(spec, bowl(2e-4), scores=lambda config, step: 1 / config.adapter.rank)
    assert whole(trials, "adapter.rank") == [64, 4]


def test_with_several_objectives_every_run_is_whole_and_each_objective_has_its_bracket():
    def score(config, step):
        return 1 - 0.02 * math.log(config.optimizer.lr / 2e-3) ** 2

    spec = spec_of(RANGE | RANKS | {"search.objective": ["json_f1", "eval_loss"]})
    trials = simulate(spec, bowl(2.5e-4), scores=score)
    assert steps(trials).keys() == {800}
    assert min(whole(trials)) < 2.5e-4 < 2e-3 < max(whole(trials))
    assert set(whole(trials, "adapter.rank")) == {4, 16, 64}


def replayed(names, changes, pauses=True):
    """Return the mean cost, and what each table lost."""
    tables = [open_table(str(name), pauses) for name in names]
    found = [recorded.replay(table, 1, changes) for table in tables]
    lost = [table.lost(winners[0]) for table, (_, winners) in zip(tables, found, strict=True)]
    return fmean(costs[0] for costs, _ in found), lost


@pytest.mark.parametrize(
    ("family", "most"),
    [("short overfit long text", 4), ("classes json", 5), ("grpo", 4), ("translation", 4), ("pretraining", 4)],
)
def test_on_recorded_curves_it_is_cheap_and_loses_little(family, most):
    names = family.split() if " " in family else sorted((SHARED / "curves").glob(f"{family}-*.csv"))[:3]
    if not names:
        pytest.skip("the public curves are not here")
    cost, lost = replayed(names, {})
    assert cost <= most
    assert fmean(lost) <= 1
    assert max(lost) < 5
    cost, lost_with_more = replayed(names, {"search.trials": 16})
    assert cost <= 5.5
    assert fmean(lost_with_more) <= fmean(lost)


def test_the_replay_prints_each_seeds_cost_and_winner(tmp_path, monkeypatch, capsys):
    rows = [
        f"{lr},{step},{score * step / 2}" for lr, score in ((1e-5, 0.89), (2e-5, 0.9), (4e-5, 0.88)) for step in (1, 2)
    ]
    table = tmp_path / "runs.csv"
    table.write_text("\n".join(["args.learning_rate,step,eval_accuracy", *rows]))
    monkeypatch.setattr(sys, "argv", ["recorded", str(table), "--seeds", "2", "--json"])
    recorded.main()
    assert json.loads(capsys.readouterr().out) == [{"table": str(table), "trainings": [3, 3], "winners": [0.9, 0.9]}]
