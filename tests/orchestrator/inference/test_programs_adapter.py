"""An adapter from the user's own program is scored on no row that it may have seen, and in its own prompt format."""

import json
import sys

import pytest

import finesweep
from engine.errors import InputError
from orchestrator.evaluation.prompt_format import UNCHECKED
from orchestrator.store.eval_results import EVAL_RESULTS, read_eval_results
from tests.support import write_jsonl

COPIES_AN_ADAPTER = """
import os, shutil, sys
shutil.copytree(sys.argv[1], sys.argv[2], dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.keys"))
print('{"step": 1, "eval_loss": 1.0}', file=open(os.environ["FINESWEEP_METRICS"], "a"))
"""
SHORT = {"generation.max_new_tokens": 2}
OURS = "<begin><turn>user\n{}<end>\n<turn>assistant\n{}<end>\n"
ALPACA = "### Instruction:\n{}\n\n### Response:\n{}<end>"
ALPACA_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ '### Instruction:\\n' + m.content + '\\n\\n### Response:\\n' }}"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def rows(numbers):
    return ({"question": f"Is {n} odd?", "answer": ["no", "yes"][n % 2]} for n in numbers)


@pytest.fixture
def program(sweeps, tiny, monkeypatch):
    """The settings of a command whose trial ends with a real adapter."""
    monkeypatch.chdir(sweeps.folder)
    adapter = sweeps.adapter(sweeps.run({"train.steps": 1}, name="maker")[0], "maker")
    sweeps.basics = {}
    (sweeps.folder / "copies.py").write_text(COPIES_AN_ADAPTER)
    write_jsonl(sweeps.folder / "rows.jsonl", rows(range(40)))
    write_jsonl(sweeps.folder / "new.jsonl", rows(range(38, 78)))
    run = [sys.executable, "copies.py", str(adapter), "{output}"]
    return {"command.run": run, "model.name": str(tiny), "data.train": "rows.jsonl"} | SHORT


def trained_on(sweeps, text):
    (sweeps.store.trial("sweep", 0) / "training_example.json").write_text(json.dumps({"text": text, "prompt": None}))


def kinds_scored(sweeps):
    return [result.kind for result in read_eval_results(sweeps.store.trial("sweep", 0) / "artifacts" / EVAL_RESULTS)]


def test_a_share_is_not_called_held_out_and_every_row_counts_as_overlap(sweeps, program):
    sweeps.run(program | {"data.eval": 0.5, "data.max_train_examples": 4, "data.test": "rows.jsonl"}, samples=True)
    assert kinds_scored(sweeps) == ["test"] and "40 of 40" in sweeps.output
    with pytest.raises(InputError, match=r"not known which rows your program held out\. Give --data"):
        finesweep.evaluate("sweep")
    result = finesweep.evaluate("sweep", "rows.jsonl")
    assert result["overlap"] == 40 and UNCHECKED in result["notices"]


def test_another_prompt_format_is_refused_until_it_is_set(sweeps, program):
    settings = program | {"data.eval": "new.jsonl"}
    sweeps.run(settings)
    assert kinds_scored(sweeps) == ["held_out"]
    ours = OURS.format("Is 7 odd?", "yes")
    for text in (ours, f"<pad><pad><begin>{ours}", ours.partition("yes")[0], OURS.format("Not in the file", "so")):
        trained_on(sweeps, text)
        result = finesweep.evaluate("sweep")
        assert result["overlap"] == 2 and UNCHECKED not in result["notices"]

    with_system = "<begin><turn>system\nBe brief.<end>\n" + OURS.removeprefix("<begin>")
    for text, remedy in (
        (with_system.format("Is 7 odd?", "yes"), {"data.system": "Be brief."}),
        (with_system.format("Not in the file", "so"), {"data.system": "Be brief."}),
        (OURS.format("Say: Is 7 odd?", "yes"), {"data.prompt": "Say: {question}"}),
        (ALPACA.format("Not in the file", "so"), {"model.chat_template": ALPACA_TEMPLATE}),
        (ALPACA.format("Is 7 odd?", "yes"), {"model.chat_template": ALPACA_TEMPLATE}),
    ):
        trained_on(sweeps, text)
        with pytest.raises(InputError, match=r"another prompt format(?s:.*)asked with: '<begin><turn>user"):
            finesweep.evaluate("sweep")
        assert finesweep.evaluate("sweep", overrides=remedy)["overlap"] == 2

    with pytest.raises(InputError, match="trained on: '### Instruction"):
        finesweep.predict("sweep", "new.jsonl", "out.csv")
    assert finesweep.predict("sweep", "new.jsonl", "out.csv", overrides=remedy)["rows"] == 40
    sweeps.run(settings | {"data.test": "new.jsonl"})
    assert "another prompt format" in sweeps.output and "test" not in kinds_scored(sweeps)
    with pytest.raises(InputError, match="cannot change after training"):
        finesweep.evaluate("maker", overrides=remedy)


def test_it_is_compared_on_the_rows_that_it_cannot_have_read(sweeps, program):
    sweeps.run(program)
    write_jsonl(sweeps.folder / "vendor.jsonl", rows(range(38, 78)))
    found = finesweep.compare(["sweep", "vendor.jsonl"], data="new.jsonl")
    assert (found["metric"], found["rows"], found["left_out"]["trained_on"]) == ("accuracy", 38, 2)
    assert (found["sweeps"][0]["name"], found["sweeps"][0]["metrics"]["accuracy"]) == ("vendor.jsonl", 1)
    with pytest.raises(InputError, match="not known which rows your program held out"):
        finesweep.compare(["sweep", "vendor.jsonl"])
