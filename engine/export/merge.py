"""Merging an adapter into its base's weights."""

from dataclasses import replace
from pathlib import Path

from engine.config import ModelConfig
from engine.export.check import load_adapter
from engine.model.base import Base
from engine.worker.workbench import Workbench


def merge(model: ModelConfig, adapter: Path, bench: Workbench) -> tuple[Path, Base]:
    """Merges into unquantized weights, since rounding to 4 or 8 bits again would lose most of the adapter."""
    bench.channel.enter("save")
    unquantized = model.model_copy(update={"quantization": "none"})
    base = bench.fresh_base(unquantized)
    outline = base.outline
    weights = base.model.dequantize() if outline.facts.quantized else base.model
    folder = bench.output()
    load_adapter(weights, adapter).merge_and_unload(safe_merge=True).save_pretrained(folder)
    del base, weights
    outline = replace(outline, facts=outline.facts.model_copy(update={"quantized": None}))
    return folder, bench.fresh_base(unquantized.model_copy(update={"name": str(folder), "revision": None}), outline)
