"""What several tests of real trials share."""

import contextlib
import json
import re

import pytest
import torch

from orchestrator.report.progress import SweepProgress

TRAIN = [("Count to 3.", "1 2 3"), ("Count to 5, please.", "1 2 3 4 5"), ("Two?", "1 2"), ("And one?", "1")]
# Its loss rises from the first step, also at rates so low that no processor's rounding changes the curve.
WORSENING = [("Say it.", "q" * 30)]

GRID = {"search.sampler": "grid", "search.pruner": "none"}


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))
    return str(path)


def interrupt(sweeps, settings, monkeypatch, *at):
    def stop(_, trial, step, loss):
        if (trial.number, step) == at:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SweepProgress, "stepped", stop)
        sweeps.run(settings)


def run_card(folder):
    """Runs the model card's own code, and returns its names."""
    names = {}
    with contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)\n```", (folder / "README.md").read_text(), re.S)[1], names)
    return names


def stock_loss(model, tokenizer, held_out):
    nats = tokens = 0
    for line in held_out.read_text().splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"][:-1]])  # without the last newline
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
        count = ids.shape[1] - len(prompt)
        with torch.no_grad():
            nats += model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).loss.item() * count
        tokens += count
    return nats / tokens
