"""The worker's export job."""

import json
from pathlib import Path

from engine import protocol
from engine.data.cutting import Example
from engine.data.tokens import Examples
from engine.errors import InputError
from engine.export.check import adapter_loss, mean_loss, write_adapter
from engine.export.merge import merge
from engine.training import reference_examples
from engine.worker.jobs import is_plain, text_runs
from engine.worker.workbench import Workbench


def export(job: protocol.Export, bench: Workbench) -> protocol.Exported:
    """Writes the folder, then scores what stock `peft` loads from it."""
    model = job.config.model
    outline = bench.outline(model)
    saved, expected = reference_examples.load(Path(job.adapter))
    examples: Examples | list[Example] = saved
    if job.held_out:
        cutoff = job.config.data.eval_cutoff_len or job.config.data.cutoff_len
        examples = Examples(bench.tokens(job.held_out, outline), cutoff)
    folder = write_adapter(Path(job.adapter), model, bench)
    if job.merged and json.loads((folder / "adapter_config.json").read_bytes())["peft_type"] != "LORA":
        raise InputError("a prefix cannot be merged into the model's weights; export it without --merged")

    loss = adapter_loss(folder, model, examples, bench)
    merged_loss = None
    if job.merged:
        folder, merged = merge(model, folder, bench)
        merged_loss = mean_loss(merged.model, merged, examples, bench)
    outline.chat.tokenizer.save_pretrained(folder)
    return protocol.Exported(
        path=str(folder),
        loss=loss,
        expected_loss=None if job.held_out else expected,
        merged_loss=merged_loss,
        quantization=outline.facts.quantization(job.config),
        example="".join(text for text, _ in text_runs(saved[0], outline)),
        plain=is_plain(saved[0]),
    )
