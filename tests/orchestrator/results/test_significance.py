"""The statistics of the verdict, on simulated trials."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import ttest_rel

from engine.scores import ratio
from orchestrator.metrics import bootstrap
from orchestrator.metrics.bootstrap import FEWEST_RESAMPLES
from orchestrator.results.significance import Contender, Run, leads, overtakes, standing_of
from orchestrator.spec.objectives import Objective

LOSS = Objective(name="eval_loss")


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", FEWEST_RESAMPLES)


def run(losses, groups=None):
    groups = groups or list(map(str, range(len(losses))))
    return Run(float(np.mean(losses)), ratio(losses, np.ones(len(losses))), groups)


def sweep(random, settings, sample, seed, *, lead=0.0, rows=30, copies=1, in_space=False, right=False):
    """Settings that are equal on unseen data, but for the first one's `lead`. Picks the best, as a sweep does.

    `sample` is each setting's lasting luck with one prompt, which `copies` rows share. `seed` is a run's luck.
    """
    groups = [str(row // copies) for row in range(rows * copies)]
    truth = random.exponential(size=rows) + sample * random.exponential(size=(settings, rows))
    truth[0] -= lead

    def train(number):
        losses = np.repeat(truth[number], copies) + seed * (random.normal() + random.normal(size=len(groups)))
        return run(losses > 1.5 if right else losses, groups)

    searched = [{at: train(number) for at in range(3 if in_space else 1)} for number in range(settings)]
    order = sorted(range(settings), key=lambda number: sum(one.score for one in searched[number].values()))
    confirmed = [] if in_space else order[:2]
    winner, *rivals = (Contender(n, searched[n], {at: train(n) for at in (1, 2, 3) if n in confirmed}) for n in order)
    if confirmed and overtakes(rivals[0], winner, LOSS.metric):
        winner, rivals[0] = rivals[0], winner
    return standing_of(leads(winner, rivals, LOSS, settings))


@pytest.mark.parametrize(
    ("settings", "sample", "seed", "options"),
    [
        (2, 0.3, 0.001, {}),
        (2, 0.3, 0.05, {}),  # either noise alone would pass more often
        (2, 0.0, 0.05, {"in_space": True}),
        (2, 0.3, 0.001, {"rows": 8, "copies": 5}),
        (2, 0.5, 0.01, {"right": True}),
        (16, 0.3, 0.001, {}),
        (16, 0.0, 0.05, {}),
        (6, 0.1, 0.05, {"in_space": True}),
    ],
)
def test_the_best_of_equal_settings_is_called_clear_at_most_once_in_twenty(settings, sample, seed, options):
    random, sweeps = np.random.default_rng(0), 600 if settings == 2 else 150
    found = Counter(sweep(random, settings, sample, seed, **options) for _ in range(sweeps))
    print(settings, sample, seed, options, found)
    assert found["clear"] <= 0.05 * sweeps


@pytest.mark.parametrize(("settings", "in_space"), [(2, False), (16, False), (6, True)])
def test_a_real_lead_is_called_clear(settings, in_space):
    random = np.random.default_rng(0)
    found = Counter(sweep(random, settings, 0.1, 0.01, lead=0.2, in_space=in_space) for _ in range(40))
    print(settings, found)
    assert found["clear"] >= 36


def contender(number, searched, *replayed, rows=20):
    runs = [run(loss + np.linspace(0, 1, rows) ** (1 + number / 100)) for loss in (searched, *replayed)]
    return Contender(number, {0: runs[0]}, dict(enumerate(runs[1:], 1)))


def test_the_seeds_margin_is_that_of_a_paired_t_test_on_the_new_seeds_alone():
    winner, rival = [1.0, 1.4, 0.9, 1.2], [1.1, 1.45, 1.1, 1.2]
    (lead,) = leads(contender(0, 0.1, *winner), [contender(0, 9, *rival)], LOSS, 2)
    expected = ttest_rel(rival, winner).confidence_interval(0.96)
    assert (lead.size - lead.seed_margin, lead.size + lead.seed_margin) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("winner", "rival", "standing", "words"),
    [
        ([1.0, 1.0, 2.0, 3.0], [1.1, 1.1, 2.11, 3.09], "clear", "a gap of at most"),  # seen only by pairing
        (
            [1.0, 1.0, 1.0, 1.0],
            [1.1, 1.1, 1.3, 1.02],
            "tied",
            "luck with the seeds",
        ),  # ahead under every seed, yet unproven
        ([1.0, 1.1, 2.11, 3.09], [1.1, 1.0, 2.0, 3.0], "tied", "Trial 1 is better"),
        ([1.0], [1.1], "unconfirmed", "trained only once"),
        ([1.0, 1.0], [1.1, 1.1], "unconfirmed", "trained only once"),
        ([1.0], [1.0025], "tied", "luck with the held-out examples"),
    ],
)
def test_standings(winner, rival, standing, words):
    (lead,) = leads(contender(0, *winner), [contender(1, *rival)], LOSS, 2)
    assert lead.standing == standing and words in lead.describe("eval_loss")


def test_a_lead_is_never_clear_on_a_sample_that_cannot_be_tested():
    few = [contender(number, *[loss] * 4, rows=3) for number, loss in enumerate((1, 2))]
    unkept = [Contender(n, {0: Run(loss)}, dict.fromkeys((1, 2, 3), Run(loss))) for n, loss in enumerate((1, 2))]
    for winner, rival in (few, unkept):
        assert standing_of(leads(winner, [rival], LOSS, 2)) == "unconfirmed"
    assert standing_of(leads(unkept[1], unkept[:1], Objective(name="tokens_per_second"), 2)) == "clear"
    assert standing_of([]) == "unconfirmed"


def test_a_rival_with_one_seed_is_held_to_the_noise_of_the_others():
    winner, second = contender(0, 1, 1.0, 1.02, 0.98), contender(1, 1.2, 1.5, 1.4, 1.6)
    found = leads(winner, [second, contender(2, 1.25), contender(3, 3)], LOSS, 4)
    assert [lead.standing for lead in found] == ["clear", "unconfirmed", "clear"]
