"""A list of seeds in the space."""

from collections import defaultdict

import pytest

import finesweep
from engine.errors import InputError
from orchestrator.results.ranking import pareto_front, ranked
from orchestrator.store.records import Trial

SEEDED = {"space.seed": [0, 1], "space.optimizer.lr": [1e-2, 3e-3, 1e-3], "optimizer.lr": None, "train.steps": 2}


def seeds_by_rate(trials):
    found = defaultdict(set)
    for trial in trials:
        found[trial.params["optimizer.lr"]].add(trial.params["seed"])
    return list(found.values())


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_a_configuration_whose_seeds_do_not_fit_is_not_started(sweeps, sampler):
    settings = SEEDED | {"search.sampler": sampler, "search.pruner": "none"}
    assert seeds_by_rate(sweeps.run(settings | {"search.trials": 5})) == [{0, 1}] * 2
    assert "no room for the 2 seeds" in sweeps.output
    assert seeds_by_rate(sweeps.run(settings | {"search.trials": 6})) == [{0, 1}] * 3


def test_known_configurations_get_their_seeds_first(sweeps):
    known = [{"optimizer.lr": 1e-2}, {"optimizer.lr": 1e-3}]
    assert seeds_by_rate(sweeps.run(SEEDED | {"search.start_with": known, "search.trials": 3})) == [{0, 1}]


def test_a_configuration_gets_its_last_seed_after_the_time_is_up(sweeps):
    trials = sweeps.run(SEEDED | {"search.time": "1s", "train.steps": 300, "search.pruner": "none"})
    assert "is used up" in sweeps.output
    assert all(seeds == {0, 1} for seeds in seeds_by_rate(trials))


def test_a_budget_that_no_configuration_fits_is_refused(sweeps):
    with pytest.raises(InputError, match="Raise it to 2"):
        sweeps.run(SEEDED | {"search.trials": 1})


@pytest.mark.parametrize(
    ("losses", "order"),
    [
        ({(4, 0): 0.5, (4, 1): 2.0, (8, 0): 1.1, (8, 1): 1.0}, [8, 4]),
        ({(4, 0): 0.5, (4, 1): 2.0, (8, 0): 0.6}, [4, 8]),
        ({(4, 0): 1.0, (4, 1): 1.0, (4, 2): 0.1, (8, 0): 0.9, (8, 1): 0.9}, [8, 4]),
        ({(4, 0): 0.5, (4, 1): 0.5, (8, 2): 1.0, (8, 3): 1.0, (16, 2): 2.0, (16, 3): 2.0}, [8, 16, 4]),
        ({(4, 17): 1.0, (4, 90): 1.0, (8, 55): 0.9, (16, 3): 1.1}, [8, 4, 16]),
    ],
    ids=["by the mean", "a missing seed", "a seed that only one has got so far", "other seeds", "seeds from a range"],
)
def test_configurations_are_compared_under_the_same_seeds(basics, losses, order):
    spec = finesweep.load_spec(basics)
    common = {"state": "complete", "config": spec.trial({}), "config_digest": "", "data_digest": ""}
    trials = [
        Trial(number=number, params={"adapter.rank": rank, "seed": seed}, metrics={"eval_loss": loss}, **common)
        for number, ((rank, seed), loss) in enumerate(losses.items())
    ]
    ranks = [trial.params["adapter.rank"] for trial in ranked(trials, spec.search.objectives)]
    assert list(dict.fromkeys(ranks)) == order
    assert [trial.params["adapter.rank"] for trial in pareto_front(trials, spec.search.objectives)] == order[:1]
