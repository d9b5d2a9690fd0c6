"""The worker's export job."""

import json
from itertools import islice
from pathlib import Path

from engine import protocol
from engine.data.conversation import read_conversations
from engine.data.cutting import Example
from engine.data.tokens import Examples
from engine.errors import InputError
from engine.evaluation.check_text import load_check_text
from engine.evaluation.scoring import mean_loss
from engine.export import portable, probes
from engine.export.turn_format import describe, prompt_or_none
from engine.export.writing import merge, write_adapter, write_generation_config
from engine.model.checkpoint import stop_ids
from engine.model.saved_adapters import load_exactly
from engine.runtime.cache import WorkerCache

# Held-out conversations that are looked at to describe the format, and to find questions.
_READ = 2000


def export(job: protocol.Export, worker: WorkerCache) -> protocol.Exported:
    """Write the folder, then score what stock `peft` loads from it."""
    model = job.config.model
    cutoff = job.config.data.eval_cutoff
    model_info = worker.model_info(model)
    chat = model_info.chat
    saved = load_check_text(Path(job.adapter))
    # There is no recorded loss if nothing was held out, and the training data then supplies the questions. Nor is there
    # one if another program trained the adapter, since it scored the held-out data in its own way.
    recorded = None if job.config.data.eval == "none" or not job.config.known_loss else job.held_out
    examples: Examples | list[Example] = (
        Examples(worker.tokens(recorded, model_info), cutoff) if recorded else saved.examples
    )
    if job.held_out:
        held_out = list(islice(read_conversations(Path(job.held_out.path)), _READ))
    else:
        held_out = []
    folder = write_adapter(Path(job.adapter), model, worker)
    if job.merged and json.loads((folder / "adapter_config.json").read_bytes())["peft_type"] != "LORA":
        raise InputError("a prefix cannot be merged into the model's weights; export it without --merged or --gguf")
    portable.fold_rslora(folder)

    base = worker.fresh_base(model)
    tuned = load_exactly(base.model, folder).eval()
    loss = mean_loss(tuned, base, examples, worker)
    asked = list(islice(probes.held_out_probes(chat, held_out, cutoff), job.questions))
    asked = asked or probes.saved_probes(chat, saved.examples[: job.questions])
    asked = probes.answered(asked, tuned, base, job.config.generation.limit, worker)
    del base, tuned
    merged_folder = merged_loss = probes_loss = None
    if job.merged:
        merged_folder, merged = merge(model, folder, worker)
        merged_loss = mean_loss(merged.model, merged, examples, worker)
        scored = probes.scored_examples(asked)
        if scored:
            probes_loss = mean_loss(merged.model, merged, scored, worker)
        del merged
        worker.drop_base()  # a serving program may need the device next
    folders = [written for written in (folder, merged_folder) if written]
    for written in folders:
        write_generation_config(written, model_info)
    stops = stop_ids(json.loads((folder / "generation_config.json").read_bytes()))
    serving = describe(chat, stops, held_out, saved.plain)
    for written in folders:
        chat.tokenizer.save_pretrained(written)
        portable.complete_tokenizer(written, chat.tokenizer, model, bool(serving.bos))
    return protocol.Exported(
        path=str(folder),
        loss=loss,
        expected_loss=None if recorded else saved.loss,
        held_out_tokens=worker.tokens(recorded, model_info).digest if recorded else None,
        merged_path=str(merged_folder) if merged_folder else None,
        merged_loss=merged_loss,
        facts=model_info.facts,
        quantization=model_info.facts.quantization(job.config),
        example=prompt_or_none(chat, job.made_up) or "",
        plain=saved.plain,
        serving=serving.model_copy(update={"probes": asked, "probes_loss": probes_loss}),
    )
