"""Sweeps on pairs and thumbs, from the spec to the ranking."""

import io
import json
import math
import shutil

import pytest
from rich.console import Console

from engine.config import DataConfig
from engine.data.conversation import read_conversations
from engine.data.split import prepare
from engine.errors import InputError
from engine.scores import cost
from orchestrator.report.ranking import show_ranking
from orchestrator.report.reporter import TerminalReporter
from orchestrator.results.ranking import rank_key, ranked
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine.reproduction import Reproduction
from orchestrator.search.policy import Search
from orchestrator.spec.loading import read_spec
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial
from tests.orchestrator.trials import interrupt
from tests.support import write_data

GRID = {"search.sampler": "grid", "search.pruner": "none"}
BY_PREFERENCE = [Objective(name="preference_accuracy")]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


@pytest.fixture
def pairs(tmp_path):
    rows = [{"prompt": f"Is {n} a number?", "chosen": f"yes {n}", "rejected": f"NO WAY {n}"} for n in range(30)]
    return write_rows(tmp_path / "pairs.jsonl", [*rows, {"prompt": "And this?", "chosen": "yes", "rejected": ""}])


@pytest.fixture
def thumbs(tmp_path):
    rows = [
        {"prompt": f"Is {n} a number?", "completion": answer, "label": answer == "yes"}
        for n in range(20)
        for answer in ("yes", "NO WAY")
    ]
    return write_rows(tmp_path / "thumbs.jsonl", rows)


def test_every_loss_ranks_in_one_sweep_on_the_same_held_out_answers(sweeps, pairs):
    trials = sweeps.run(GRID | {"data.train": pairs, "space.train.loss": ["sft", "dpo", "orpo", "simpo", "kto"]})
    assert [trial.state for trial in trials] == ["complete"] * 5
    assert len({trial.metrics["base_eval_loss"] for trial in trials}) == 1
    assert "skips 1 training examples that are not pairs" in sweeps.output
    assert [trial.counts.examples - trials[1].counts.examples for trial in trials] == [1, 0, 0, 0, 1]
    for trial in trials:
        metrics, margins = trial.metrics, sweeps.curve(trial, "reward_margin")
        assert metrics["preference_accuracy"] == 1
        assert metrics["reward_margin"] == pytest.approx(metrics["reward_chosen"] - metrics["reward_rejected"])
        assert metrics["reward_margin"] == max(margins.values()) > margins[1] > 0
        assert trial.attempts[-1].plan.shared or trial.config.train.loss == "sft"
    dpo, kto = trials[1], trials[4]
    assert sweeps.curve(dpo, "train_loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert sweeps.curve(kto, "train_loss")[1] == pytest.approx(0.5, abs=1e-5)
    assert sweeps.curve(dpo, "train_reward_chosen")[4] > sweeps.curve(dpo, "train_reward_rejected")[4]


def test_the_best_step_follows_the_objective(sweeps, tmp_path):
    # The answers are so alike that lowering one lowers both.
    rows = [{"prompt": f"Say {n}", "chosen": "a" * 6, "rejected": "a" * 30} for n in range(20)]
    alike = {"data.train": write_rows(tmp_path / "alike.jsonl", rows), "train.loss": "dpo", "train.steps": 12}
    alike |= {"train.beta": 0.002, "optimizer.lr": 0.03}
    (trial,) = sweeps.run(alike)
    (by_loss,) = sweeps.run(alike | {"search.objective": "eval_loss"}, "by-loss")
    assert (trial.metrics["best_step"], by_loss.metrics["best_step"]) == (12, 3)
    assert trial.metrics["eval_loss"] > by_loss.metrics["eval_loss"] > trial.metrics["reference_eval_loss"]


def test_thumbs_train_with_kto_and_supervised_trials_leave_the_bad_ones_out(sweeps, thumbs):
    supervised, kto = sweeps.run(GRID | {"data.train": thumbs, "space.train.loss": ["sft", "kto"]})
    assert 2 * supervised.counts.examples == kto.counts.examples
    assert supervised.metrics["preference_accuracy"] == kto.metrics["preference_accuracy"] == 1


def test_rewards_are_measured_from_the_adapter_that_is_continued(sweeps, pairs):
    (first,) = sweeps.run({"data.train": pairs}, "first")
    start = {"data.train": pairs, "adapter.init_from": str(sweeps.adapter(first, "first")), "adapter.dropout": 0.0}
    (second,) = sweeps.run(start | {"train.loss": "dpo", "optimizer.lr": 1e-9})
    assert second.metrics["reference_eval_loss"] == pytest.approx(first.metrics["eval_loss"], rel=1e-5)
    assert second.metrics["base_eval_loss"] == pytest.approx(first.metrics["base_eval_loss"], rel=1e-5)
    assert abs(second.metrics["reward_margin"]) < 1e-3 < first.metrics["reward_margin"]
    assert list(sweeps.curve(second, "train_loss").values())[:4] == pytest.approx([math.log(2)] * 4, abs=1e-4)


def test_resuming_keeps_the_reference_and_replaying_the_data(sweeps, thumbs, tiny, tmp_path, monkeypatch, warm_pool):
    settings = GRID | {"data.train": thumbs, "space.train.loss": ["kto", "sft"], "train.steps": 6}
    unbroken = sweeps.run(settings, "unbroken")
    # Another folder is another base, whose reference is not known yet.
    settings |= {"model.name": str(shutil.copytree(tiny, tmp_path / "copy")), "execution.save_every": 1e-9}
    interrupt(sweeps, settings, monkeypatch, 0, 3)
    resumed = sweeps.run(settings)
    assert "from its checkpoint" in sweeps.output
    assert sweeps.curve(resumed[0], "train_loss") == sweeps.curve(unbroken[0], "train_loss")
    stored, quiet = StoredSweep("sweep", sweeps.store), TerminalReporter(Console(quiet=True))
    for trial in resumed:
        reproduction = Reproduction(trial, {}, stored, quiet)
        assert reproduction.trial(reproduction.check(warm_pool.first())).config_digest == trial.config_digest


def test_a_thumb_judges_only_the_last_answer(tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": turns, "label": label} for label in (True, False)])
    found = prepare(DataConfig(train=path, eval="none"), tmp_path, keep_bad=True)
    assert [chat.answers for chat in read_conversations(found.train, keep_bad=True)] == [[3], [3]]


def test_data_that_does_not_suit_the_loss_is_refused(sweeps, pairs, thumbs, tmp_path):
    plain = str(write_data(tmp_path / "plain.jsonl"))
    for settings, reason in (
        ({"data.train": thumbs, "train.loss": "dpo"}, "set train.loss: kto"),
        ({"data.train": plain, "space.train.loss": ["sft", "orpo"]}, "orpo needs rows with `chosen`"),
        ({"data.train": plain, "train.loss": "kto"}, "needs bad answers"),
        ({"data.train": pairs, "data.eval": plain, "train.loss": "dpo"}, "no held-out example has a rejected"),
        ({"data.train": plain, "search.objective": "preference_accuracy"}, "no held-out example has a rejected"),
    ):
        with pytest.raises(InputError, match=reason):
            sweeps.run(settings)


def spec_of(text, tmp_path):
    return read_spec("model: {name: m}\ndata: {train: d}\ntrain: {loss: dpo}\n" + text, tmp_path / "spec.yaml")


def trial_of(spec, number, curve, state="complete", **metrics):
    """`curve` has an accuracy and a margin for each quarter."""
    scores = [{"preference_accuracy": accuracy, "reward_margin": margin} for accuracy, margin in curve]
    return Trial(
        number=number,
        state=state,
        params={},
        config=spec.trial({}),
        config_digest="",
        data_digest="",
        total_steps=4,
        evaluations={step: cost(found, "preference_accuracy") for step, found in enumerate(scores, 1)},
        metrics=scores[-1] | metrics,
    )


@pytest.mark.parametrize(("accuracy", "promoted"), [(0.9, [2]), (0.74, [])])
def test_promotion_follows_the_accuracy_where_it_leads_by_more_than_luck(tmp_path, accuracy, promoted):
    spec = spec_of("space: {train.beta: [0.1, 0.2, 0.3]}", tmp_path)
    trials = [trial_of(spec, n, [found], "paused") for n, found in enumerate([(0.7, 1), (0.55, 9), (accuracy, 0)])]
    for trial, beta in zip(trials, (0.1, 0.2, 0.3), strict=True):
        trial.params, trial.rungs = {"train.beta": beta}, {2: trial.evaluations[1]}
    trials[0].state = "complete"
    earned = Search(spec, lambda params: None).promotion.earned(trials, more_to_come=False)
    assert [trial.number for trial in earned] == promoted


def test_the_margin_breaks_ties_for_the_ranking_and_the_sampler(tmp_path):
    spec = spec_of("", tmp_path)
    results = ((0.9, 2.0, 1.0), (0.9, 2.5, 3.0), (0.901, -1e4, 9.0), (0.899, 1e4, 0.1))
    trials = [trial_of(spec, n, [found[:2]], eval_loss=found[2]) for n, found in enumerate(results)]
    assert [trial.number for trial in ranked(trials, BY_PREFERENCE)] == [2, 1, 0, 3]
    assert [t.number for t in sorted(trials, key=lambda trial: rank_key([trial], BY_PREFERENCE).order)] == [2, 1, 0, 3]


def test_a_win_that_costs_the_chosen_answers_is_marked_beside_its_rank(tmp_path):
    spec, printed = spec_of("", tmp_path), io.StringIO()
    results = ((0.9, 4.0, 2.0), (0.8, 2.2, 2.0), (0.7, 0.05, 0.01), (0.4, 4.0, 2.0))
    trials = [
        trial_of(spec, n, [(accuracy, 1)], eval_loss=own, reference_eval_loss=before)
        for n, (accuracy, own, before) in enumerate(results)
    ]
    assert [bool(trial.public()["warning"]) for trial in trials] == [True, False, False, False]
    show_ranking(Console(file=printed, width=300), trials, BY_PREFERENCE)
    assert printed.getvalue().splitlines()[1].startswith("0!")
    assert "Trial 0: it wins its pairs, but the loss on the chosen answers rose from the reference's 2 to 4" in (
        printed.getvalue()
    )


def test_a_sample_with_no_bad_answer_is_refused_for_kto(sweeps):
    rows = [{"prompt": f"Is {n} a number?", "completion": "yes", "label": n > 1} for n in range(400)]
    settings = {"data.train": write_rows(sweeps.folder / "rare.jsonl", rows), "data.max_train_examples": 4}
    with pytest.raises(InputError, match=r"the sample of 4 .* has none"):
        sweeps.run(settings | {"train.loss": "kto"})
