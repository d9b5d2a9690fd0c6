"""A held-out score means the same in a sweep and in `evaluate`, also where the sweep continues an adapter."""

import shutil

import pytest

import finesweep
from engine.data.conversation import read_conversations
from engine.errors import InputError
from orchestrator.evaluation.training_data import TRAINED_ON
from orchestrator.store.store import HELD_OUT
from tests.support import write_jsonl

SHORT = {"data.train": "rows.jsonl", "data.eval": 0.1, "train.steps": 2, "train.eval_every": None}


@pytest.fixture(autouse=True)
def beside_the_sweeps(sweeps, monkeypatch):
    monkeypatch.chdir(sweeps.folder)


def write(sweeps, numbers, name="rows.jsonl"):
    write_jsonl(sweeps.folder / name, ({"question": f"q{n}", "answer": f"is {n}"} for n in numbers))


def held_out(sweeps, name):
    conversations = read_conversations(sweeps.store.sweep(name) / HELD_OUT)
    return {int(one.messages[-1]["content"].removeprefix("is ")) for one in conversations}


def overlap(sweeps, name, numbers):
    write(sweeps, numbers, "test.jsonl")
    return finesweep.evaluate(name, "test.jsonl")["overlap"]


def test_what_any_ancestor_was_trained_on_is_not_held_out_and_counts_as_overlap(sweeps):
    write(sweeps, range(50))
    (first,) = sweeps.run(SHORT, name="first")
    trained = set(range(50)) - held_out(sweeps, "first")
    write(sweeps, range(50, 100))
    (second,) = sweeps.run(SHORT | {"adapter.init_from": str(sweeps.adapter(first, "first"))}, name="second")
    assert overlap(sweeps, "second", range(50)) == len(trained)
    trained |= set(range(50, 100)) - held_out(sweeps, "second")

    shutil.copytree(sweeps.adapter(second, "second"), "copy")
    write(sweeps, range(110))
    third = SHORT | {"adapter.init_from": "./copy", "data.seed": 3}
    sweeps.run(third, name="third")
    assert len(held_out(sweeps, "third")) == 11 and not held_out(sweeps, "third") & trained
    assert finesweep.evaluate("third")["overlap"] == 0
    finesweep.replay("third")

    sweeps.run(third | {"data.eval": "test.jsonl", "data.max_train_examples": 1}, "given")
    assert sweeps.store.info("given").held_out_overlap >= 45
    assert "adapter.init_from was trained on 4" in sweeps.output


def test_an_export_is_known_by_its_store_even_once_its_sweep_has_gone(sweeps):
    write(sweeps, range(60))
    sweeps.run(SHORT, name="first")
    trained = set(range(60)) - held_out(sweeps, "first")
    finesweep.export("first", "out")
    assert not (sweeps.folder / "out" / TRAINED_ON).exists()
    continued = SHORT | {"adapter.init_from": "./out"}
    write(sweeps, range(100, 120))
    sweeps.run(continued, name="other-rows")

    finesweep.clean("first", everything=True)
    assert overlap(sweeps, "other-rows", range(60)) == len(trained)
    sweeps.run(continued, name="other-rows")  # it still resumes
    write(sweeps, range(90))
    sweeps.run(continued | {"data.seed": 1}, name="grown")
    assert len(held_out(sweeps, "grown")) == 9 and not held_out(sweeps, "grown") & trained
    assert "not known" not in sweeps.output


def test_an_adapter_with_no_keys_is_looked_up_in_the_store_and_a_foreign_one_is_called_unknown(sweeps):
    write(sweeps, range(50))
    (first,) = sweeps.run(SHORT, name="first")
    trained = set(range(50)) - held_out(sweeps, "first")
    for keys in list(sweeps.store.root.rglob(TRAINED_ON)):  # as an earlier release left it
        keys.unlink()
    shutil.copytree(sweeps.adapter(first, "first"), "copy")
    continued = SHORT | {"adapter.init_from": "./copy", "data.seed": 1}
    write(sweeps, range(70))
    sweeps.run(continued, name="known")
    assert not held_out(sweeps, "known") & trained

    weights = sweeps.adapter(first, "first").rename(sweeps.folder / "away")
    sweeps.run(continued, name="foreign")
    assert "It is not known what adapter.init_from was trained on" in sweeps.output
    result = finesweep.evaluate("foreign")
    assert result["overlap"] is None and any("not known" in notice for notice in result["notices"])
    sweeps.run(continued, name="known")

    weights.rename(sweeps.adapter(first, "first"))
    with pytest.raises(InputError, match=r"init_from was trained on \d of its 7 held-out examples"):
        sweeps.run(continued, name="foreign")


@pytest.mark.parametrize("templates", [{}, {"prompt": "Sort: {question}", "response": "{answer}"}])
def test_a_held_out_file_scores_the_same_in_the_sweep_and_in_evaluate(sweeps, templates):
    train = ({"question": f"q{n}", "answer": ["Yes", "No"][n % 2]} for n in range(20))
    system = {"system": "Be {brief}."}
    write_jsonl(sweeps.folder / "rows.jsonl", (row | system for row in train))
    write_jsonl(sweeps.folder / "dev.jsonl", ({"question": f"d{n}", "answer": ["yes", "no"][n % 2]} for n in range(4)))
    source = {"path": "rows.jsonl"} | templates | ({"system": "Be {{brief}}."} if templates else {})
    (trial,) = sweeps.run(SHORT | {"data.train": source, "data.eval": "dev.jsonl", "generation.max_new_tokens": 2})
    first = next(read_conversations(sweeps.store.sweep("sweep") / HELD_OUT))
    assert [turn["content"] for turn in first.messages] == ["Be {brief}.", "Sort: d0" if templates else "d0", "Yes"]
    scored = finesweep.evaluate("sweep", "dev.jsonl")["metrics"]["eval_loss"]
    assert scored["adapter"] == pytest.approx(trial.metrics["eval_loss"], abs=1e-5)
