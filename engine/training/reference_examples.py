"""A few scored examples that travel with an adapter, so that it can be checked where the data is not at hand."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.cutting import Example, cut, floor
from engine.data.tokens import Examples
from engine.failures.modes import TrialError
from engine.model.base import Base
from engine.protocol import Plan
from engine.training.evaluation import score

FILE = "witness.json"
_EXAMPLES = 2
_TOKENS = 128


def take(model: Any, base: Base, plan: Plan, source: Examples) -> str:
    """The content of the file."""
    first = [source[index] for index in range(min(_EXAMPLES, len(source)))]
    examples = [cut(example, max(_TOKENS, floor(example.kinds) + 32)) for example in first]
    nats, tokens = score(model, base, plan, examples, lambda: None)
    if not np.isfinite(nats):  # with no held-out data, nothing else has tried the last update
        raise TrialError("nonfinite", f"in the forward pass, the finished adapter's loss was {nats}")
    return json.dumps({"loss": nats / tokens, "examples": [[e.ids.tolist(), e.kinds.tolist()] for e in examples]})


def load(folder: Path) -> tuple[list[Example], float]:
    saved = json.loads((folder / FILE).read_bytes())
    return [Example(np.array(ids), np.array(kinds)) for ids, kinds in saved["examples"]], saved["loss"]
