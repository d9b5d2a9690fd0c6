"""Merging an adapter into its base's weights."""

from dataclasses import replace
from pathlib import Path

from engine.config import ModelConfig
from engine.export.check import load_adapter
from engine.export.portable import complete_model
from engine.model.base import Base
from engine.worker.workbench import Workbench


def merge(model: ModelConfig, adapter: Path, bench: Workbench) -> tuple[Path, Base]:
    """Merges into the dequantized weights: the adapter learned their rounding, and would be lost in another."""
    bench.channel.enter("save")
    base = bench.fresh_base(model)
    outline = base.outline
    weights = base.model.dequantize() if outline.facts.quantized or model.quantization != "none" else base.model
    folder = bench.output()
    load_adapter(weights, adapter).merge_and_unload(safe_merge=True).save_pretrained(folder)
    del base, weights
    complete_model(folder, model)
    outline = replace(outline, facts=outline.facts.model_copy(update={"quantized": None}))
    merged = model.model_copy(update={"name": str(folder), "revision": None, "quantization": "none"})
    return folder, bench.fresh_base(merged, outline)
