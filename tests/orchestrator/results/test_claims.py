"""Each kind of claim, on simulated sweeps whose truth is known. `pytest -s` prints how often each is made."""

import math
from itertools import product

import numpy as np
import pytest

from engine.config import TrialConfig
from engine.failures.modes import Failure
from engine.scores import ratio
from orchestrator.metrics import bootstrap
from orchestrator.results.effects import curve_ending, improves_toward_winner, learning_rate_to_try, makes_no_difference
from orchestrator.results.failures import group_failures
from orchestrator.results.importance import importances
from orchestrator.results.next_steps import cheapest_as_good
from orchestrator.results.ranking import pareto_front, ranked
from orchestrator.results.replays import SeedReplays
from orchestrator.results.significance import Contender, Run, Standings, curve_margin, leads, standing_of
from orchestrator.results.winner import choose_winner, run_of
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial

LOSS, ACCURACY, MEMORY, SPEED = (
    Objective(name=name) for name in ("eval_loss", "accuracy", "peak_memory_gib", "tokens_per_second")
)
REPORTED = Objective(name="eval_loss", reported=True)
ENGINE = TrialConfig.model_validate({"model": {"name": "model"}, "data": {"train": "data.csv"}})
PROGRAM = ENGINE.with_values({"command.run": "train {args}"})
SEEDED = [ENGINE.with_values({"seed": seed}) for seed in range(4)]
LR, RANK = "optimizer.lr", "adapter.rank"


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", bootstrap.FEWEST_RESAMPLES)


@pytest.fixture
def share(request):
    """Gives the share of simulated sweeps for which a function is true."""

    def measure(is_claimed, sweeps=200):
        random = np.random.default_rng(0)
        count = sum(bool(is_claimed(random)) for _ in range(sweeps))
        print(f"\n{request.node.name}: {count} of {sweeps}", end="")
        return count / sweeps

    return measure


def trial(number, params=(), mode=None, config=ENGINE, state="complete", **metrics):
    failure = mode and Failure(mode=mode, phase="train", step=5, evidence="", remedy="")
    own = {"state": "failed" if mode else state, "failure": failure, "metrics": {} if mode else metrics}
    return Trial(number=number, params=dict(params), config=config, config_digest=str(number), data_digest="", **own)


def standings_of(trials, objective, rows=None):
    """`rows` are each trial's scores on single examples."""

    def contender(one):
        if rows is None:
            return Contender(one.number, {0: run_of(one, objective)})
        own = rows[one.number]
        return Contender(one.number, {0: Run(own.mean(), ratio(own, np.ones(len(own))), range(len(own)))})

    best = ranked(trials, [objective])
    first, *rivals = map(contender, best)
    return Standings(best[0], objective.name, leads(first, rivals, objective, len(best)))


# Who wins, and how clearly


def replayed(scores, state="complete"):
    """Return trials and their replays. Each row has the search's score, then those of new seeds. None is a failure."""
    trials, replays = [], []
    for number, (searched, *fresh) in enumerate(scores):
        trials.append(trial(number, {"n": number}, state=state if number else "complete", eval_loss=searched))
        for seed, score in enumerate(fresh, 1):
            replay = trial(number, {"n": number}, "nonfinite" if score is None else None, SEEDED[seed], eval_loss=score)
            replay.replay, replay.replay_of = {"seed": seed}, str(number)
            replays.append(replay)
    return trials, SeedReplays(replays)


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ([1.0, 2.0, 2.0, 2.01], [1.9, 1.9, 1.9, 1.9], 1),
        ([1.0, 1.3, 1.0, 1.1], [1.01, 1.0, 1.1, 1.0], 1),
        ([1.0, 1.3, 1.0, 1.1], [1.5, 1.0, 1.1, 1.0], 0),
        ([1.0, 2.0], [1.1, 1.0], 0),
        ([1.0, 2.0, 2.0, 2.01], [1.1, 1.0, 1.01, None], 0),
    ],
    ids=["a fluke", "the mean of all", "luck with new seeds", "one new seed", "a rival that failed"],
)
def test_the_winner_is_chosen_on_all_seeds(first, second, winner):
    trials, replays = replayed([first, second])
    assert choose_winner(trials, [LOSS], replays) is trials[winner]


@pytest.mark.parametrize(
    ("scores", "winner"),
    [
        ([[1.4, 1.9, 1.91, 1.9], [1.8, 1.8, 1.81, 1.8], [1.6]], 2),
        ([[1.4, 1.9, 1.91, 1.9], [1.8, 1.0, 1.01, 1.0], [1.6]], 1),
        ([[1.4, 1.9, 1.91, 1.9], [1.5, 1.8, 1.81, 1.8], [1.6]], 1),
    ],
    ids=["ahead on all its evidence", "behind the other's mean", "behind under the shared seed"],
)
def test_a_trial_that_was_never_replayed_is_weighed_when_the_leader_falls(scores, winner):
    trials, replays = replayed(scores)
    assert choose_winner(trials, [REPORTED], replays) is trials[winner]
    assert all(lead.size > 0 for lead in programs_leads(scores, winner))


def test_a_pruned_trial_wins_with_its_best_replay():
    trials, replays = replayed([[1.0, 1.0, 1.01], [3.0, 0.6, 0.5]], state="pruned")
    winner = choose_winner(trials, [LOSS], replays)
    assert (winner.number, winner.state, winner.metrics["eval_loss"]) == (1, "complete", 0.5)


def programs_verdict(random, truths, observe):
    """Sweep a program, confirm its two leaders under three seeds, and return the winner and its leads."""
    searched = [observe(random, truth, 0) for truth in truths]
    order = np.argsort(searched, kind="stable")
    shared = random.normal(size=3)
    scores = [
        [searched[at], *(observe(random, truths[at], luck) for luck in shared if at in order[:2])] for at in order
    ]
    trials, replays = replayed(scores)
    number = choose_winner(trials, [REPORTED], replays).number
    return order[number], programs_leads(scores, number)


def programs_leads(scores, winner, objective=REPORTED):
    contenders = [
        Contender(at, {0: Run(own[0])}, {seed: Run(score) for seed, score in enumerate(own[1:], 1)})
        for at, own in enumerate(scores)
    ]
    return leads(contenders.pop(winner), contenders, objective, len(scores))


PROGRAMS = {
    "own noise": lambda random, truth, luck: truth + 0.01 * random.normal(),
    "shared noise": lambda random, truth, luck: truth + 0.01 * luck + 0.001 * random.normal(),
    "a coarse score": lambda random, truth, luck: truth + random.binomial(4, 0.5) / 20,
}


@pytest.mark.parametrize(("program", "count"), [*product(PROGRAMS, [2]), ("own noise", 8)])
def test_a_programs_equal_trials_have_no_clear_winner(share, program, count):
    def is_clear(random):
        return standing_of(programs_verdict(random, [1.0] * count, PROGRAMS[program])[1]) == "clear"

    assert share(is_clear, 600) < 0.05


def test_a_programs_real_lead_is_clear(share):
    def is_clear(random):
        winner, found = programs_verdict(random, [1.0, 1.45, 1.5], PROGRAMS["own noise"])
        return winner == 0 and standing_of(found) == "clear"

    assert share(is_clear) > 0.95


def test_no_rival_is_called_better_than_the_winner(share):
    def is_contradicted(random):
        truths = [1.0, 1.01, 1.01, 1.02]
        _, found = programs_verdict(random, truths, lambda random, truth, _: truth + 0.01 * random.standard_t(2))
        return any("is better" in lead.describe("eval_loss") for lead in found)

    assert share(is_contradicted, 600) == 0


@pytest.mark.parametrize("jitter", [0, 1e-8])
def test_identical_results_are_no_evidence_about_seeds(jitter):
    random = np.random.default_rng(0)
    _, found = programs_verdict(random, [1.0, 1.0001, 2.0], lambda random, truth, _: truth + jitter * random.normal())
    assert [(lead.standing, lead.seed_margin) for lead in found] == [("unconfirmed", None)] * 2
    assert found[0].ignored_seeds == 3 and "luck" not in found[0].describe("eval_loss")


def test_jitter_under_a_programs_own_fixed_seed_confirms_no_tiny_lead(share):
    def is_clear(random):
        _, found = programs_verdict(random, [1.0, 1.0001], lambda random, truth, _: truth + 1e-5 * random.normal())
        return standing_of(found) == "clear"

    assert share(is_clear) == 0


@pytest.mark.parametrize(("more", "standing"), [(0.005, "tied"), (2, "clear")])
def test_a_lead_in_memory_has_to_exceed_the_noise_of_measuring(more, standing):
    assert standing_of(programs_leads([[0.45] * 4, [0.45 + more] * 4], 0, MEMORY)) == standing


def test_a_seed_that_moves_only_the_loss_has_reached_the_program():
    first, second = (
        Contender(number, {0: Run(score)}, {seed: Run(score, losses=[seed]) for seed in (1, 2, 3)})
        for number, score in enumerate((1.0, 0.5))
    )
    assert leads(first, [second], Objective(name="accuracy", reported=True), 2)[0].standing == "clear"


# "Is shown to be about as good, and cheaper"


def two_trials(random, objective, gap, examples, base=None, **cheaper):
    """Return the standings of two trials, of which the second is `gap` worse on unseen examples, and cheaper."""
    if objective is ACCURACY:
        difficulty = random.random(examples)
        rows = [1.0 * (difficulty < 0.8), 1.0 * (difficulty < 0.8 - gap)]
    else:
        first = 1 + random.exponential(size=examples)
        rows = [first, first + gap + (0.02 + 3 * gap) * random.normal(size=examples)]
    shared = {f"base_{objective.name}": base} if base else {}
    costs = [{"train_seconds": 600}, {"train_seconds": 200} | cheaper]
    trials = [trial(n, {RANK: 8 - n}, **{objective.name: rows[n].mean()}, **shared, **costs[n]) for n in (0, 1)]
    return standings_of(trials, objective, rows), trials


@pytest.mark.parametrize(
    ("objective", "gap", "examples"),
    [(LOSS, 0.025, 8), (LOSS, 0.025, 200), (ACCURACY, 0.05, 6), (ACCURACY, 0.02, 40), (ACCURACY, 0.01, 400)],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_worse_trial_is_not_called_as_good(share, objective, gap, examples):
    def is_offered(random):
        standings, trials = two_trials(random, objective, gap, examples)
        return cheapest_as_good(standings, trials, [objective])[1]

    def is_idle(random):
        standings, trials = two_trials(random, objective, gap, examples)
        return makes_no_difference(standings, trials, [objective], RANK)

    assert share(is_offered) < 0.05 and share(is_idle) < 0.05


def test_an_equal_trial_is_called_as_good_unless_it_learned_nothing(share):
    def is_idle(random, base):
        standings, trials = two_trials(random, LOSS, 0, 200)
        standings.winner.metrics["base_eval_loss"] = base or max(one.metrics["eval_loss"] for one in trials)
        return makes_no_difference(standings, trials, [LOSS], RANK)

    assert share(lambda random: is_idle(random, base=4), 50) > 0.9
    assert share(lambda random: is_idle(random, base=None), 50) == 0


def equal_trials(costs, configs=(ENGINE, ENGINE)):
    trials = [trial(n, config=configs[n % 2], eval_loss=2.0, **own) for n, own in enumerate(costs)]
    return standings_of(trials, LOSS, [np.linspace(1, 3, 10)] * len(trials)), trials


@pytest.mark.parametrize("seconds", [2, 100, 5000])
def test_noise_in_time_and_memory_is_no_saving(share, seconds):
    standings, trials = equal_trials([{}] * 4)

    def saves(random):
        for one in trials:
            warm_up = 20 if one.number == 0 else 0
            one.metrics["train_seconds"] = warm_up + seconds * random.lognormal(sigma=0.1)
            one.metrics["peak_memory_gib"] = 8 * random.lognormal(sigma=0.03)
        return cheapest_as_good(standings, trials, [LOSS])[1]

    assert share(saves) < 0.05


def test_real_savings_are_named_and_a_programs_lora_rank_is_its_own():
    def saving(costs, configs=(ENGINE, ENGINE)):
        return cheapest_as_good(*equal_trials(costs, configs), [LOSS])[1]

    assert saving([{"train_seconds": 600}, {"train_seconds": 200}]) == "trains in less time"
    assert saving([{"peak_memory_gib": 9}, {"peak_memory_gib": 6}]) == "takes less memory"
    assert saving([{}, {}], [PROGRAM.with_values({"args.lora_r": r}) for r in (64, 32)]) == "has a lower LoRA rank"
    assert saving([{}, {}], [PROGRAM.with_values({"args.lora_r": 64}), PROGRAM]) is None


# "Made no difference"


def grid(outcome, objectives):
    """Return whether the LoRA rank is called idle in a grid whose trials have equal losses."""
    points = [{RANK: rank, LR: lr} for lr, rank in product((1e-4, 1e-3), (4, 64))]
    trials = [trial(n, point, eval_loss=2.0, **outcome(point)) for n, point in enumerate(points)]
    return makes_no_difference(standings_of(trials, LOSS, [np.linspace(1, 3, 10)] * 4), trials, objectives, RANK)


def test_a_setting_that_decides_failures_or_another_objective_makes_a_difference():
    assert grid(lambda point: {}, [LOSS])
    assert grid(lambda point: {"mode": "nonfinite" if point[LR] > 1e-4 else None}, [LOSS])
    assert not grid(lambda point: {"mode": "nonfinite" if point[LR] * point[RANK] > 0.01 else None}, [LOSS])
    assert not grid(lambda point: {"peak_memory_gib": point[RANK]}, [LOSS, MEMORY])
    assert not grid(lambda point: {"tokens_per_second": point[RANK]}, [LOSS, SPEED])
    assert grid(lambda point: {"peak_memory_gib": 1 + point[RANK] / 1e4}, [LOSS, MEMORY])


def test_a_setting_that_the_search_has_narrowed_down_makes_a_difference(share):
    def is_idle(random):
        exponents = [*random.uniform(-6, -2, 3), *random.normal(-4, 0.05, 9)]
        rows = [np.linspace(1, 3, 10) + (exponent + 4) ** 2 for exponent in exponents]
        trials = [trial(n, {LR: 10**exponent}, eval_loss=rows[n].mean()) for n, exponent in enumerate(exponents)]
        return makes_no_difference(standings_of(trials, LOSS, rows), trials, [LOSS], LR)

    assert share(is_idle, 40) < 0.05


# Patterns in failures


def random_points(random, count):
    return [
        {
            LR: 10 ** random.uniform(-5, -2),
            RANK: int(random.choice([4, 16, 64])),
            "adapter.dropout": random.uniform(0.01, 0.2),
            "optimizer.name": str(random.choice(["adamw", "adam", "sgd", "adamw_8bit"])),
        }
        for _ in range(count)
    ]


def pattern(points, mode, fails):
    trials = [trial(n, point, mode if fails(n, point) else None) for n, point in enumerate(points)]
    return "".join(group.pattern or "" for group in group_failures(trials))


@pytest.mark.parametrize("mode", ["nonfinite", "unknown"])
def test_failures_by_chance_have_no_pattern(share, mode):
    assert share(lambda random: pattern(random_points(random, 24), mode, lambda *_: random.random() < 0.2), 400) < 0.05


@pytest.mark.parametrize(
    ("mode", "outage"), [("unknown", range(9, 12)), ("timeout", range(6, 12)), ("crash", range(4))]
)
def test_an_outage_has_no_pattern(share, mode, outage):
    def is_claimed(random):
        points = sorted(random_points(random, 12), key=lambda point: point[LR])
        return pattern(points, mode, lambda number, _: number in outage and random.random() < 0.9)

    assert share(is_claimed) < 0.05


def test_a_pattern_names_no_bystander(share):
    def found(random, mode="nonfinite"):
        return pattern(random_points(random, 40), mode, lambda _, point: point[LR] > 1e-3 and random.random() < 0.7)

    assert share(lambda random: any(key in found(random) for key in ("adapter.", "optimizer.name"))) < 0.05
    assert share(lambda random: f"{LR} ≥" in found(random), 30) > 0.9
    assert share(lambda random: f"{LR} ≥" in found(random, "crash"), 30) > 0.9


def test_a_pattern_names_both_causes_or_the_trials_that_it_does_not_explain():
    points = [{LR: lr, RANK: rank} for rank, lr in product((1, 2, 16, 32, 64), (1e-4, 2e-4, 4e-4, 8e-4, 16e-4))]
    assert pattern(points, "nonfinite", lambda _, point: point[LR] * point[RANK] > 0.02) == (
        "all 6 nonfinite trials have optimizer.lr × adapter.rank ≥ 0.0256; none of the 19 below failed this way"
    )
    assert f"{LR} ≥ 0.0004 and {RANK} ≥ 16;" in pattern(
        points, "nonfinite", lambda _, point: point[RANK] > 2 and point[LR] > 3e-4
    )
    assert pattern(points, "nonfinite", lambda number, point: point[RANK] > 2 and number % 5 not in (1, 3)) == (
        "all 9 nonfinite trials have adapter.rank ≥ 16, but 6 of the 15 that have it did not fail; "
        "none of the 10 below failed this way"
    )


def test_a_trial_that_was_pruned_before_the_failures_step_is_no_control():
    failed = [trial(n, {LR: 1 + n}, "divergence") for n in range(4)]
    for steps, has_pattern in ((2, False), (9, True)):
        pruned = [trial(4 + n, {LR: 0.1}, state="pruned", steps=steps) for n in range(8)]
        assert bool(group_failures(failed + pruned)[0].pattern) == has_pattern


# Pareto marks and importances


@pytest.mark.parametrize(
    ("objective", "usual", "noise"), [(MEMORY, 0.45, 0.03), (MEMORY, 20, 0.005), (SPEED, 900, 0.03)]
)
def test_noise_puts_no_trial_on_the_front(share, objective, usual, noise):
    def front(random, effect=1.0):
        measured = [usual * effect ** (n > 7) * random.lognormal(sigma=noise) for n in range(10)]
        trials = [trial(n, eval_loss=1 + n / 10, **{objective.name: measured[n]}) for n in range(10)]
        return [one.number for one in pareto_front(trials, [LOSS, objective], beyond_noise=True)]

    assert share(lambda random: front(random) != [0]) < 0.05
    assert share(lambda random: 8 in front(random, effect=0.5 if objective is MEMORY else 2), 50) > 0.9


def test_no_importance_comes_of_noise(share):
    def shares(random, objective, effect=0):
        trials = [
            trial(
                n,
                point,
                state="pruned" if objective is MEMORY and point[LR] < 3e-5 else "complete",
                eval_loss=2 + 0.1 * random.normal() + effect * (math.log10(point[LR]) + 4) ** 2,
                peak_memory_gib=0.45 + 0.005 * point[RANK] / 64,
            )
            for n, point in enumerate(random_points(random, 20))
        ]
        return importances(trials, objective)

    assert share(lambda random: shares(random, LOSS), 400) < 0.05
    assert share(lambda random: shares(random, MEMORY), 50) == 0
    assert share(lambda random: LR in shares(random, LOSS, effect=1), 50) > 0.8


# Which way to go


@pytest.mark.parametrize("has_rows", [True, False], ids=["engine", "program"])
@pytest.mark.parametrize("count", [3, 12])
def test_a_range_is_widened_only_toward_better_scores(share, has_rows, count):
    def is_widened(random, effect):
        rows = [np.linspace(1, 3, 30) + 0.03 * random.normal(size=30) - effect * n / count for n in range(count)]
        trials = [trial(n, {RANK: 2**n}, eval_loss=rows[n].mean()) for n in range(count)]
        objective = LOSS if has_rows else REPORTED
        standings = standings_of(trials, objective, rows if has_rows else None)
        is_at_an_edge = standings.winner.number in (0, count - 1)
        return is_at_an_edge and improves_toward_winner(standings, trials, [objective], RANK)

    assert share(lambda random: is_widened(random, 0), 200 if count == 3 else 100) < 0.05
    assert share(lambda random: is_widened(random, 0.3), 20) > 0.9


@pytest.mark.parametrize(("objective", "examples"), [(LOSS, 40), (ACCURACY, 10), (ACCURACY, 40), (ACCURACY, 200)])
@pytest.mark.parametrize("evaluations", [4, 8])
def test_a_flat_curve_is_neither_improving_nor_overfitted(share, objective, examples, evaluations):
    def ending(random, gain):
        progress = gain * np.linspace(-1, 1, evaluations)
        if objective is LOSS:
            rows = [np.full(examples, 2 - done + 0.006 * random.normal()) for done in progress]
        else:
            rows = [1.0 * (random.random(examples) < 0.6 + done) for done in progress]
        curve = {step: own.mean() for step, own in enumerate(rows, 1)}
        best = min(curve, key=lambda step: objective.metric.cost(curve[step]))
        run = Run(curve[best], ratio(rows[best - 1], np.ones(examples)), range(examples))
        return curve_ending(curve, best, objective.metric, lambda: curve_margin(run, objective))

    assert share(lambda random: ending(random, 0), 300) < 0.05
    if objective is LOSS or examples == 200:
        assert share(lambda random: ending(random, 0.3) == "improving", 20) > 0.8
        assert share(lambda random: ending(random, -0.3) == "overfitted", 20) > 0.8


def next_rate(scores, config=ENGINE, losses=None):
    """`scores` are accuracies by learning rate, against the base model's 0.8. None is a divergence."""
    key = LR if config is ENGINE else "args.learning-rate"
    trials = []
    for number, (rate, score) in enumerate(scores.items()):
        loss = {"eval_loss": losses[number], "base_eval_loss": 2.0} if losses else {}
        mode = "divergence" if score is None else None
        trials.append(trial(number, {key: rate}, mode, config.with_values({key: rate}), accuracy=score, **loss))
    return learning_rate_to_try(trials, ACCURACY.metric, 0.8)


@pytest.mark.parametrize("config", [ENGINE, PROGRAM], ids=["engine", "program"])
@pytest.mark.parametrize(
    ("scores", "losses", "rate"),
    [
        ({0.01: 0.8, 0.1: 0.55, 1: 0.3}, None, 0.001),
        ({0.01: 0.8, 0.1: 0.55, 1: 0.3}, [1.9, 1.8, 1.7], 0.001),
        ({0.1: 0.3, 1: 0.3}, None, 0.01),
        ({0.01: 0.8, 1: None}, None, 0.001),
        ({1e-7: 0.8, 1e-6: 0.8, 1: 0.3}, None, 0.001),
        ({1e-7: 0.8, 1e-6: 0.8}, None, 1e-5),
        ({1e-5: 0.5, 1e-4: 0.75}, None, 1e-3),
        ({1e-5: 0.8, 1e-4: 0.78}, [1.99, 1.9], 1e-3),
        ({1e-5: 0.8, 1e-4: 0.78}, [2.0, 2.5], 1e-6),
        ({1e-5: 0.8, 1e-4: 0.78}, None, None),
    ],
)
def test_the_next_learning_rate_follows_the_trend(config, scores, losses, rate):
    assert next_rate(scores, config, losses) == pytest.approx(rate)


@pytest.mark.parametrize(("count", "fall"), [(3, 0), (6, 0), (3, 0.05), (3, 0.5), (6, 0.05)])
def test_the_next_learning_rate_seldom_goes_the_wrong_way(share, count, fall):
    def is_wrong(random):
        rates = np.logspace(-4, 0, count).tolist()
        scores = 0.8 - fall * np.linspace(0, 1, count) + 0.01 * random.normal(size=count)
        rate = next_rate(dict(zip(rates, scores.tolist(), strict=True)))
        return rate and (rate > 1 if fall else rate < 1e-4)

    assert share(is_wrong) < 0.05
