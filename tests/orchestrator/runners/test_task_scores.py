"""A Trainer's own held-out examples give a command's trials task scores and a verdict."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import finesweep
from engine.errors import InputError, OutsideError
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.command.examples import default_answers
from orchestrator.store.ledger import read_trials
from tests.support import ROOT

SCRIPT = str(ROOT / "tests" / "commands" / "answers.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node={devices}", "--master_addr=127.0.0.1"]
OWN_METRIC = """
import os
def even(answers, references, rows):
    if os.path.exists(__file__ + ".broken") and answers != references:
        raise ValueError
    return sum(a == r for a, r, row in zip(answers, references, rows) if row["number"] % 2 == 0) / len(rows)
"""


@pytest.fixture
def trl(sweeps, tiny):
    sweeps.basics = {"command.run": [sys.executable, SCRIPT, "{args}"], "search.sampler": "grid"}
    args = {"model": str(tiny), "max_steps": 24, "learning_rate": 0.02, "eval_strategy": "steps", "eval_steps": 12}
    args |= {"logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "output_dir": "{output}"}
    return {f"args.{name}": value for name, value in args.items()}


def answers_of(tiny, adapter):
    """Answer the script's held-out prompts with stock transformers and peft."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(tiny), adapter)
    found = {}
    for prompt in (f"{n} {'xy'[n % 2]}=" for n in range(48, 60)):
        tokens = torch.tensor([tokenizer.encode(prompt)])
        output = model.generate(input_ids=tokens, max_new_tokens=16, do_sample=False)
        found[prompt] = tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True).strip()
    return found


def test_a_task_score_ranks_and_watching_changes_no_loss(sweeps, command, trl, tiny):
    space = {"args.learning_rate": None, "space.args.learning_rate": [0.02, 1e-5], "search.pruner": "none"}
    good, bad = sweeps.run(trl | space | {"search.objective": "exact_match"})
    assert (good.metrics["exact_match"], bad.metrics["exact_match"]) == (1, 0)
    assert good.metrics["base_exact_match"] == 0 and good.metrics["base_eval_loss"] == bad.metrics["base_eval_loss"]
    stored = StoredSweep("sweep", sweeps.store)
    assert {one.prompt: one.answer for one in stored.answers(good)} == answers_of(tiny, sweeps.adapter(good))
    rows = stored.row_scores(good).held_out
    assert sum(rows.nats) / sum(rows.tokens) == pytest.approx(good.metrics["eval_loss"], rel=0.1)
    assert finesweep.best("sweep")["leads"][0]["sample_margin"] is not None
    assert stored.eval_results(good)[0].metrics["exact_match"].difference_interval == (1, 1)
    found = finesweep.best("sweep")
    assert {name: one["exact_match"] for name, one in found["baselines"].items()} == {"base": 0, "constant": 0.5}
    assert (found["gain"]["baseline"], found["gain"]["size"]) == ("constant", 0.5) and found["gain"]["interval"]
    with pytest.raises(InputError, match="--data-curve cannot tell your own program"):
        finesweep.replay("sweep", data_curve=True)
    command("report", "sweep", "--out", "report.html")
    assert "49 y=" in Path("report.html").read_text()

    alone = trl | {"args.output_dir": "alone"}
    flags = [word for key, value in alone.items() for word in (key.replace("args.", "--"), str(value))]
    printed = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True, check=True).stdout
    watched = sweeps.curve(good, "train_loss")
    assert json.loads(printed.rpartition("losses:")[2]) == [watched[step] for step in range(1, 25)]


def test_packed_examples_on_two_ranks_are_scored_one_by_one(sweeps, command, trl, tiny):
    ranks = {"command.run": [*TORCHRUN, SCRIPT, "{args}"], "execution.devices_per_trial": 2}
    ranks |= {"args.ddp_backend": "gloo", "command.env": {"GLOO_SOCKET_IFNAME": "lo"}}
    (trial,) = sweeps.run(trl | ranks | {"args.form": "packed", "args.max_steps": 4, "search.objective": "rouge_l"})
    answers = StoredSweep("sweep", sweeps.store).answers(trial)
    assert sorted(one.reference for one in answers) == ["a"] * 6 + ["b"] * 6
    assert {one.prompt: one.answer for one in answers} == answers_of(tiny, sweeps.adapter(trial))


def test_a_function_that_fails_costs_no_training(sweeps, command, trl):
    Path("own.py").write_text(OWN_METRIC)
    Path("own.py.broken").touch()
    settings = trl | {"search.objective": "own:even", "args.learning_rate": 1e-5, "args.max_steps": 2}
    with pytest.raises(OutsideError, match="training is kept"):
        sweeps.run(settings)
    Path("own.py.broken").unlink()
    (trial,) = sweeps.run(settings)
    assert trial.metrics["own:even"] == 0 and "step 2 of 2" not in sweeps.output


def test_examples_with_no_answer_part_are_refused_before_any_training(sweeps, trl):
    with pytest.raises(InputError, match=r"no answer part.*completion_only_loss"):
        sweeps.run(trl | {"args.form": "text", "search.objective": "json_f1"})
    (trial,) = read_trials(sweeps.store, "sweep")
    assert not trial.finished and not trial.metrics


def test_a_program_with_no_trainer_reports_such_a_score_by_itself(sweeps, script):
    (trial,) = sweeps.run(script("report(step=1, json_f1=0.5)") | {"search.objective": "json_f1"})
    assert trial.metrics["json_f1"] == 0.5


def test_a_short_training_answers_fewer_examples():
    assert [default_answers(examples_seen) for examples_seen in (8, 96, 10_000)] == [16, 24, 64]
