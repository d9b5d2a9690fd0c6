"""Writing an export's adapter or merged model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from engine.config import ModelConfig
from engine.export.portable import complete_model
from engine.model.base import Base
from engine.model.checkpoint import stop_ids
from engine.model.loading import ModelInfo
from engine.model.saved_adapters import load_adapter, refit
from engine.model.vocabulary import token_id
from engine.runtime.cache import WorkerCache


def write_adapter(stored: Path, model: ModelConfig, worker: WorkerCache) -> Path:
    """Return a new folder with the stored adapter, naming its base."""
    folder = worker.output()
    folder.mkdir()
    for file in stored.glob("adapter_*"):
        shutil.copyfile(file, folder / file.name)
    refit(folder, worker.model_info(model).facts.blocks)
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    settings |= {"base_model_name_or_path": model.name, "revision": model.revision}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    return folder


def write_generation_config(folder: Path, model_info: ModelInfo) -> None:
    """Write the base's generation settings, with the end-of-turn token among those that stop an answer."""
    tokenizer = model_info.chat.tokenizer
    ends = [token_id(tokenizer, model_info.chat.end_of_turn), *stop_ids(model_info.generation), tokenizer.eos_token_id]
    settings = model_info.generation | {"eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None}
    settings.pop("_from_model_config", None)  # which would let `config.json` override it
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def merge(model: ModelConfig, adapter: Path, worker: WorkerCache) -> tuple[Path, Base]:
    """Merge the adapter into the base, and return the saved folder and the model reloaded from it.

    A quantized base is dequantized first, since the adapter was trained against its rounding. The result is not
    quantized again, which could round the adapter's small update away.
    """
    worker.channel.enter("save")
    base = worker.fresh_base(model, to_dequantize=True)
    model_info = base.model_info
    if model_info.facts.quantized or model.quantization != "none":
        weights = base.model.dequantize()
    else:
        weights = base.model
    folder = worker.output()
    load_adapter(weights, adapter).merge_and_unload(safe_merge=True).save_pretrained(folder)
    del base, weights
    complete_model(folder, model)
    model_info = replace(model_info, facts=model_info.facts.model_copy(update={"quantized": None}))
    merged = model.model_copy(update={"name": str(folder), "revision": None, "quantization": "none"})
    return folder, worker.fresh_base(merged, model_info)
