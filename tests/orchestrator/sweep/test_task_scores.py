"""Sweeps that rank by generated answers."""

import json
import shlex

import pytest

import finesweep
from engine.errors import InputError, OutsideError
from orchestrator.results.stored import StoredSweep
from orchestrator.store.ledger import read_trials
from tests.judges import FakeJudge
from tests.support import write_jsonl

SHORT = {"generation.max_new_tokens": 3}
RATES = {"optimizer.lr": None, "space.optimizer.lr": [0.03, 0.02, 0.01, 0.003, 1e-5], "search.sampler": "grid"}


def pairs(sweeps, answer, count=40):
    rows = ({"id": n, "prompt": f"Item {n}?", "completion": answer(n)} for n in range(count))
    return {"data.train": str(write_jsonl(sweeps.folder / "task.jsonl", rows))}


def answers_of(sweeps, trial):
    return StoredSweep("sweep", sweeps.store).answers(trial)


def test_every_trained_turn_is_scored_after_its_true_history(sweeps):
    def chat(n):
        call = {"type": "function", "function": {"name": "dim", "arguments": {"level": n}}}
        return [
            {"role": "user", "content": f"Hello {n}"},
            {"role": "assistant", "content": "Hi.", "weight": 0},
            {"role": "user", "content": f"Dim to {n}"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "done"},
            {"role": "assistant", "content": "You're welcome!"},
        ]

    data = write_jsonl(sweeps.folder / "chats.jsonl", ({"messages": chat(n)} for n in range(20)))
    (trial,) = sweeps.run(SHORT | {"data.train": str(data), "search.objective": "tool_call_match"})
    answers = answers_of(sweeps, trial)
    assert ["<tool_call>" in answer.reference for answer in answers] == [True, False] * 4
    assert [answer.prompt for answer in answers[1::2]] == ["done"] * 4
    assert (trial.metrics["tool_call_match"], trial.metrics["tool_call_match_on_calls"]) == (0, 0)
    groups = StoredSweep("sweep", sweeps.store).row_scores(trial).answer_groups
    assert groups[::2] == groups[1::2] and len(set(groups)) == 4


def test_the_checkpoint_is_the_best_by_the_objective_and_generating_changes_no_loss(sweeps):
    (sweeps.folder / "mine.py").write_text(
        "def unlike(answers, references):\n    return -sum(c.isdigit() for answer in answers for c in answer)\n"
    )
    settings = {"train.steps": 24, "generation.max_new_tokens": 6}
    (by_loss,) = sweeps.run(settings, name="loss")
    (trial,) = sweeps.run(settings | {"search.objective": "mine:unlike"})
    curve = {step: -cost for step, cost in trial.scores.items()}
    assert trial.evaluations == by_loss.evaluations and list(curve) == [6, 12, 18, 24]
    best = trial.metrics["best_step"]
    assert trial.metrics["mine:unlike"] == curve[best] == max(curve.values())
    assert best < by_loss.metrics["best_step"] and trial.metrics["eval_loss"] == trial.evaluations[best]
    again = finesweep.evaluate("sweep", store=sweeps.store.root)["metrics"]
    assert again["mine:unlike"]["adapter"] == curve[best]
    assert again["eval_loss"]["adapter"] == pytest.approx(trial.evaluations[best], abs=1e-4)


@pytest.mark.parametrize("objective", ["rouge_l", "peak_memory_gib", "retain_loss"])
def test_trials_pause_under_any_single_objective(sweeps, data, objective):
    alphas = {"space.adapter.alpha": [16, 1, 2, 4], "search.sampler": "grid", "search.pruner": "auto"}
    trials = sweeps.run(SHORT | alphas | {"train.steps": 16, "search.objective": objective, "data.retain": str(data)})
    assert sum(trial.state == "complete" for trial in trials) == 2 == sum(trial.state == "pruned" for trial in trials)
    scored_steps = [8] if objective == "rouge_l" else [2, 4]
    assert all(list(trial.rung_scores) == scored_steps for trial in trials if trial.state == "complete")


def test_the_limit_is_sized_from_the_references_and_a_sweep_keeps_it(sweeps):
    settings = pairs(sweeps, lambda n: "x" * 199) | {"train.steps": 1}
    (trial,) = sweeps.run(settings)
    assert trial.config.generation.max_new_tokens == 250
    sweeps.run(settings | {"generation.max_new_tokens": 5}, name="short")
    assert sweeps.run(settings, name="short")[0].config.generation.max_new_tokens == 5


def test_answers_that_reach_the_limit_are_counted_and_the_advice_ranks_again(sweeps, command):
    settings = pairs(sweeps, lambda n: f"Think a while.\n#### {n}") | {"search.objective": "numeric_match"}
    trials = sweeps.run(settings | SHORT | RATES | {"space.optimizer.lr": [1e-5, 1e-4], "search.pruner": "none"})
    assert trials[0].metrics["unended_answers"] == 8
    assert "8 answers reached generation.max_new_tokens" in sweeps.output and "can be cut off" in sweeps.output
    best = finesweep.best("sweep")
    assert not any("optimizer.lr" in advice for advice in best["advice"])
    advised = next(one for one in best["commands"] if "--top 2 --set generation.max_new_tokens=6" in one)
    for result in json.loads(command(*shlex.split(advised)[1:], "--json")):
        assert "had not ended after 6 tokens" in result["notices"][-1]


@pytest.mark.parametrize(
    ("objective", "answer", "words"),
    [
        (
            {"name": "exact_match", "pattern": r"#### (\d+)"},
            lambda n: f"#### -{n}",
            r"such as '#### -\d+'.*numeric_match",
        ),
        ("f1", lambda n: json.dumps({"a": n % 2, "b": "x"}), "not labels.*Use json_f1"),
        ("json_f1", lambda n: f"Item {n}", "no valid JSON in 8 of the 8"),
        ("numeric_match", lambda n: "many", "no final number"),
        ("tool_call_match", str, "none of the 8 references calls a tool"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused_before_any_trial(sweeps, objective, answer, words):
    with pytest.raises(InputError, match=words):
        sweeps.run(pairs(sweeps, answer) | {"search.objective": objective})
    assert not sweeps.store.names()


def test_top_ranks_adapters_on_a_new_metric_which_may_take_rows(sweeps, command):
    settings = pairs(sweeps, lambda n: json.dumps({"n": n})) | RATES | SHORT | {"search.pruner": "none"}
    sweeps.run(settings | {"space.optimizer.lr": [0.03, 1e-5]})
    seen = []

    def odd(answers, references, rows):
        seen.extend(json.loads(reference)["n"] == row["id"] for reference, row in zip(references, rows, strict=True))
        return sum('"' not in answer for answer in answers)

    found = finesweep.evaluate("sweep", top=3, metrics=[odd])
    assert [one["trial"] for one in found] == [1, 0] and seen and all(seen)
    assert found[0]["metrics"]["odd"]["base"] == found[1]["metrics"]["odd"]["base"]
    printed = command("evaluate", "sweep", "--top", 2, "--metric", "json_f1")
    assert all(words in printed for words in ("By json_f1 on the held-out data", "json_valid", "precision"))


def test_an_objective_gets_its_rows_and_the_verdict_resamples_them(sweeps):
    (sweeps.folder / "mine.py").write_text(
        "def score(answers, references, rows):\n"
        "    assert references == [str(row['id']) for row in rows]\n"
        "    return sum(len(answer) * row['id'] for answer, row in zip(answers, rows))\n"
    )
    settings = pairs(sweeps, str) | RATES | SHORT | {"search.objective": "mine:score", "search.pruner": "none"}
    sweeps.run(settings | {"space.optimizer.lr": [0.03, 1e-5]})
    assert finesweep.best("sweep", sweeps.store.root)["leads"][0]["sample_margin"] is not None


def test_a_judges_outage_costs_no_trial_and_its_key_is_kept_nowhere(sweeps, command, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-hidden")
    with FakeJudge() as judge:
        settings = SHORT | {"search.objective": "judge_score", "train.steps": 8, "judge.api_key_env": "JUDGE_KEY"}
        settings |= {"judge.url": judge.url, "judge.model": "m"}
        judge.fault = lambda *_: (503, "down") if len(judge.requests) > 1 else None
        with pytest.raises(OutsideError, match=r"the judge at .* 503"):
            sweeps.run(settings)
        assert [trial.state for trial in read_trials(sweeps.store, "sweep")] == ["interrupted"]
        judge.fault = lambda *_: None
        (trial,) = sweeps.run(settings)
        assert "continuing from its checkpoint" in sweeps.output
        (unbroken,) = sweeps.run(settings, name="unbroken")
        assert (trial.scores, trial.metrics["eval_loss"]) == (unbroken.scores, unbroken.metrics["eval_loss"])
        with pytest.raises(InputError, match=r"judge\.criteria"):
            sweeps.run(settings | {"judge.criteria": "Is it short?"})
    assert "It earns" in command("trials", "sweep")
    command("report", "sweep", "--out", "report.html")
    assert "It earns" in (sweeps.folder / "report.html").read_text()
    assert not any(b"sk-hidden" in path.read_bytes() for path in sweeps.folder.rglob("*") if path.is_file())


def test_run_ends_with_three_answers_whatever_the_objective(sweeps, command):
    sweeps.run(SHORT)
    printed = command("run", "sweep.yaml").partition("Sample answers of trial 0:")[2]
    assert printed.count("prompt   Count to") == printed.count("right    1 2") == 3


def test_confirming_is_skipped_where_the_sample_alone_makes_a_tie(sweeps):
    sweeps.run({"space.optimizer.max_grad_norm": [1e3, 1e4], "search.sampler": "grid", "search.confirm": 3})
    assert "search.confirm is skipped" in sweeps.output
    assert not any(run.replay for _, run in StoredSweep("sweep", sweeps.store).runs)


@pytest.mark.parametrize(
    ("answer", "objective"),
    [
        (lambda n: {"item": n}, "json_f1"),
        (lambda n: ["a", "b", "c"][n % 2 : n % 3 + 2], "json_f1"),
        (lambda n: f"So.\n#### {n}", "numeric_match"),
        (lambda n: ["red, big", "red", "old, big", "old, red"][n % 4], "multilabel_f1"),
        (lambda n: str(n % 3), "f1"),
    ],
)
def test_init_chooses_the_metric(sweeps, tmp_path, tiny, answer, objective):
    data = write_jsonl(tmp_path / "d.jsonl", ({"prompt": f"Item {n}?", "completion": answer(n)} for n in range(40)))
    finesweep.init(out=tmp_path / "spec.yaml", data=data, model=str(tiny))
    assert finesweep.load_spec(tmp_path / "spec.yaml").search.objective == objective
