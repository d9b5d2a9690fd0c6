"""Trainer scripts as people write them."""

import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import peft
import pytest
import torch
import transformers

import finesweep
from engine.errors import InputError
from orchestrator.store.ledger import read_trials
from tests.support import ROOT


@pytest.fixture
def tutorial(sweeps, tiny):
    sweeps.basics = {
        "command.run": [sys.executable, str(ROOT / "tests" / "commands" / "tutorial.py"), "{args}"],
        "command.env": {"HF_HUB_OFFLINE": "1"},
        "search.sampler": "grid",
        "search.pruner": "none",
    }
    args = {"model": str(tiny), "max_steps": 6, "learning_rate": 0.01, "eval_strategy": "steps", "eval_steps": 2}
    args |= {"use_cpu": True, "report_to": "none", "output_dir": "{output}"}
    return {f"args.{name}": value for name, value in args.items()}


@pytest.fixture
def hub():
    """Stands in for the Hub, and notes what is asked of it."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def refuse(self):
            requests.append(f"{self.command} {self.path}")
            self.send_error(404)

        do_GET = do_HEAD = do_POST = do_PUT = refuse

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def printed_loss(sweeps, trial):
    return float(re.search(r"the held-out loss: (\S+)", (sweeps.adapter(trial).parent / "program.log").read_text())[1])


def exported_loss(tiny):
    finesweep.export("sweep", "out")
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(tiny), "out")
    tokens = torch.tensor([[10 + (n + at) % 7 for at in range(12)] for n in range(4)])
    return model.eval()(input_ids=tokens, labels=tokens).loss.item()


def test_it_ranks_the_saved_weights_and_changes_no_folder_or_repository(sweeps, command, tutorial, tiny, hub):
    address, requests = hub
    Path("lora_model").mkdir()
    Path("lora_model/adapter_model.safetensors").write_text("mine")
    habits = {"args.habits": "second-trainer+test-set+saves+uploads", "args.report_to": "mlflow"}
    (trial,) = sweeps.run(tutorial | habits | {"command.env": {"HF_ENDPOINT": address}})
    assert trial.metrics["eval_loss"] == pytest.approx(printed_loss(sweeps, trial), abs=1e-5)
    assert trial.metrics["eval_loss"] != pytest.approx(sweeps.curve(trial, "eval_loss")[6], abs=1e-3)
    assert {path.name for path in Path().iterdir()} == {"lora_model", "mlruns", "sweep.yaml"}
    assert [path.read_text() for path in Path("lora_model").iterdir()] == ["mine"]
    assert not [request for request in requests if "someone" in request or not request.startswith("GET")]
    assert "Uploads to the Hub are turned off" in sweeps.output
    assert list((sweeps.store.trial("sweep", 0) / "written").rglob("metrics/loss"))
    assert (trial.learning_rate, trial.value_of("lora_rank"), trial.value_of("warmup_steps")) == (0.01, 4, 0)
    assert exported_loss(tiny) == pytest.approx(trial.metrics["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"args.save_strategy": "best", "args.metric_for_best_model": "loss", "args.greater_is_better": True}, 2),
        ({"args.habits": "stops-early"}, 3),
    ],
)
def test_a_checkpoint_that_is_the_only_copy_is_scored_and_exported(sweeps, command, tutorial, tiny, settings, step):
    (trial,) = sweeps.run(tutorial | settings)
    assert trial.metrics["eval_loss"] == sweeps.curve(trial, "eval_loss")[step]
    assert exported_loss(tiny) == pytest.approx(trial.metrics["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"args.habits": "own-rate", "args.learning_rate": None, "space.args.learning_rate": [0.001, 0.1]},
            r"args\.learning_rate has no effect.*the same learning_rate, 0\.01",
        ),
        ({"space.args.max_length": [12, 6]}, "eval_loss does not compare across max_length"),
    ],
)
def test_a_trial_that_could_not_be_ranked_is_stopped_before_it_trains(sweeps, tutorial, settings, words):
    with pytest.raises(InputError, match=words):
        sweeps.run(tutorial | settings)
    first, second = read_trials(sweeps.store, "sweep")
    assert first.state == "complete" and not second.finished and not second.metrics.get("steps")


def test_named_sets_are_refused_at_the_start_with_the_names_to_choose_from(sweeps, tutorial):
    settings = tutorial | {"args.habits": "named-sets", "args.learning_rate": None}
    (trial,) = sweeps.run(settings | {"space.args.learning_rate": [0.01, 0.1]})
    assert trial.failure.step == 0
    assert trial.failure.remedy == "Set `search.objective` to `eval_news_loss` or `eval_chat_loss`."
