"""An adapter folder, and the proof that it works when loaded as a user would load it."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.config import ModelConfig
from engine.data.cutting import Example
from engine.data.tokens import Examples
from engine.model.base import Base
from engine.model.libraries import peft
from engine.protocol import Plan
from engine.training import evaluation, reference_examples
from engine.worker.workbench import Workbench

_PLAIN = Plan(micro_batch_size=1, checkpointing="offload")  # tiles, in case the examples are long


def write_adapter(stored: Path, model: ModelConfig, bench: Workbench) -> Path:
    """A new folder with the stored adapter, naming its base."""
    folder = bench.output()
    shutil.copytree(stored, folder, ignore=shutil.ignore_patterns(reference_examples.FILE))
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    settings |= {"base_model_name_or_path": model.name, "revision": model.revision}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    return folder


def load_adapter(model: Any, folder: Path) -> Any:
    """With stock `peft`, which changes `model` for good."""
    return peft.PeftModel.from_pretrained(model, folder).eval()


def mean_loss(model: Any, base: Base, examples: Examples | Sequence[Example], bench: Workbench) -> float:
    bench.channel.enter("eval")
    nats, tokens = evaluation.score(model, base, _PLAIN, examples, bench.channel.beat)
    return nats / tokens


def adapter_loss(folder: Path, model: ModelConfig, examples: Examples | Sequence[Example], bench: Workbench) -> float:
    base = bench.fresh_base(model)
    return mean_loss(load_adapter(base.model, folder), base, examples, bench)
