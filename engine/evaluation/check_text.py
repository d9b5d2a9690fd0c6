"""A fixed text and its loss, saved with each adapter, so that it can be checked without any of the user's data."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.cutting import ANSWER, CONTEXT, Example
from engine.errors import InputError
from engine.evaluation.scoring import score
from engine.failures.modes import TrialError
from engine.model.base import Base
from engine.protocol import CHECK_FILE, Plan

# Stores of formats 1 and 2 have this file instead, with two of the user's examples.
_WITNESS_FILE = "witness.json"
_TEXTS = (
    "Please read the note below, and say in one short sentence what it asks for, who wrote it, and why.",
    "The answer is no. Seven of the 12 boxes were sent on Monday, so five more will follow next week.",
)
_CONTEXT_TOKENS = 2
_MOST_TOKENS = 64


@dataclass(frozen=True)
class CheckText:
    examples: list[Example]
    loss: float
    plain: bool
    """The adapter was trained on plain text, with no chat template."""


def _is_plain(example: Example) -> bool:
    return len(example.predicting) == len(example) - 1


def make_check_text(model: Any, base: Base, plan: Plan, sample: Example) -> str:
    """Return the content of the file. `sample` only tells plain text from a chat."""
    examples = []
    for text in _TEXTS:
        ids = base.model_info.chat.prompt_ids([{"role": "user", "content": text}], plain=True)
        ids = ids[: int(min(_MOST_TOKENS, base.positions(model)))]
        examples.append(Example(np.array(ids), np.where(np.arange(len(ids)) < _CONTEXT_TOKENS, CONTEXT, ANSWER)))
    nats, tokens = score(model, base, plan, examples, lambda: None)
    if not np.isfinite(nats):  # with no held-out data, nothing else has tried the last update
        raise TrialError("nonfinite", f"in the forward pass, the finished adapter's loss was {nats}")
    written = [[example.ids.tolist(), example.kinds.tolist()] for example in examples]
    return json.dumps({"loss": nats / tokens, "examples": written, "plain": _is_plain(sample)})


def load_check_text(adapter: Path) -> CheckText:
    for path in (adapter / CHECK_FILE, adapter / _WITNESS_FILE):
        if path.exists():
            saved = json.loads(path.read_bytes())
            examples = [Example(np.array(ids), np.array(kinds)) for ids, kinds in saved["examples"]]
            return CheckText(examples, saved["loss"], plain=saved.get("plain", _is_plain(examples[0])))
    raise InputError(
        "this copy of the adapter lacks the examples that it is checked on. They are the user's data, so they stay in "
        "the store that trained it. Use that store, or replay the trial"
    )
