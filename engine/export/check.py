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
from engine.model.checkpoint import stop_ids
from engine.model.loading import Outline
from engine.model.saved_adapters import load_refitted, refit
from engine.model.vocabulary import token_id
from engine.protocol import Plan
from engine.training import evaluation
from engine.worker.workbench import Workbench

_PLAIN = Plan(micro_batch_size=1, checkpointing="offload")  # tiles, in case the examples are long


def write_adapter(stored: Path, model: ModelConfig, bench: Workbench) -> Path:
    """A new folder with the stored adapter, naming its base."""
    folder = bench.output()
    folder.mkdir()
    for file in stored.glob("adapter_*"):
        shutil.copyfile(file, folder / file.name)
    refit(folder, bench.outline(model).facts.blocks)
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    settings |= {"base_model_name_or_path": model.name, "revision": model.revision}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    return folder


def write_generation_config(folder: Path, outline: Outline) -> None:
    """The base's own, with the end-of-turn token among the tokens that stop an answer."""
    tokenizer = outline.chat.tokenizer
    ends = [token_id(tokenizer, outline.chat.end_of_turn), *stop_ids(outline.generation), tokenizer.eos_token_id]
    settings = outline.generation | {"eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None}
    settings.pop("_from_model_config", None)  # which would let `config.json` override it
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def load_adapter(model: Any, folder: Path, whole: bool = True) -> Any:
    """With stock `peft`, which changes `model` for good."""
    return load_refitted(model, folder, whole).eval()


def mean_loss(model: Any, base: Base, examples: Examples | Sequence[Example], bench: Workbench) -> float:
    bench.channel.enter("eval")
    nats, tokens = evaluation.score(model, base, _PLAIN, examples, bench.channel.beat)
    return nats / tokens
