"""The worker's export job."""

import json
from itertools import islice
from pathlib import Path

from engine import protocol
from engine.data.conversation import read_conversations
from engine.data.cutting import Example
from engine.data.tokens import Examples
from engine.errors import InputError
from engine.export import portable, probes
from engine.export.check import mean_loss, write_adapter, write_generation_config
from engine.export.describe import describe, prompt_or_none
from engine.export.merge import merge
from engine.model.checkpoint import stop_ids
from engine.model.saved_adapters import load_exactly
from engine.training import reference_examples
from engine.worker.workbench import Workbench

# Held-out conversations that are looked at to describe the format, and to find questions.
_READ = 2000


def export(job: protocol.Export, bench: Workbench) -> protocol.Exported:
    """Writes the folder, then scores what stock `peft` loads from it."""
    model, cutoff = job.config.model, job.config.data.eval_cutoff_len or job.config.data.cutoff_len
    outline = bench.outline(model)
    chat = outline.chat
    saved = reference_examples.load(Path(job.adapter))
    # Where nothing was held out, the training data stands in for questions, and has no recorded loss.
    recorded = None if job.config.data.eval == "none" else job.held_out
    examples: Examples | list[Example] = (
        Examples(bench.tokens(recorded, outline), cutoff) if recorded else saved.examples
    )
    held_out = list(islice(read_conversations(Path(job.held_out.path)), _READ)) if job.held_out else []
    folder = write_adapter(Path(job.adapter), model, bench)
    if job.merged and json.loads((folder / "adapter_config.json").read_bytes())["peft_type"] != "LORA":
        raise InputError("a prefix cannot be merged into the model's weights; export it without --merged or --gguf")
    portable.fold_rslora(folder)

    base = bench.fresh_base(model)
    tuned = load_exactly(base.model, folder).eval()
    loss = mean_loss(tuned, base, examples, bench)
    asked = list(islice(probes.held_out_probes(chat, held_out, cutoff), job.questions))
    asked = asked or probes.saved_probes(chat, saved.examples[: job.questions])
    asked = probes.answered(asked, tuned, base, job.config.generation.max_new_tokens, bench)
    del base, tuned
    merged_folder = merged_loss = probes_loss = None
    if job.merged:
        merged_folder, merged = merge(model, folder, bench)
        merged_loss = mean_loss(merged.model, merged, examples, bench)
        if scored := probes.scored_examples(asked):
            probes_loss = mean_loss(merged.model, merged, scored, bench)
        del merged
        bench.drop_base()  # a serving program may need the device next
    folders = [written for written in (folder, merged_folder) if written]
    for written in folders:
        write_generation_config(written, outline)
    stops = stop_ids(json.loads((folder / "generation_config.json").read_bytes()))
    serving = describe(chat, stops, held_out, saved.plain)
    for written in folders:
        chat.tokenizer.save_pretrained(written)
        portable.complete_tokenizer(written, chat.tokenizer, model, bool(serving.bos))
    return protocol.Exported(
        path=str(folder),
        loss=loss,
        expected_loss=None if recorded else saved.loss,
        merged_path=str(merged_folder) if merged_folder else None,
        merged_loss=merged_loss,
        facts=outline.facts,
        quantization=outline.facts.quantization(job.config),
        example=prompt_or_none(chat, job.made_up) or "",
        plain=saved.plain,
        serving=serving.model_copy(update={"probes": asked, "probes_loss": probes_loss}),
    )
