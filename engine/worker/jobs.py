"""The jobs that are not training: looking at a model and data, exporting, and answering a prompt."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from engine import protocol
from engine.config import ModelConfig
from engine.data.common_text import fit_text
from engine.data.conversation import read_conversations
from engine.data.cutting import ANSWER, Example
from engine.data.tokens import Examples
from engine.errors import InputError
from engine.model.base import Base
from engine.model.libraries import peft
from engine.model.loading import Outline, load_weights
from engine.model.tiny import save_random_model
from engine.training import evaluation, reference_examples
from engine.worker.workbench import Workbench

_PLAIN = protocol.Plan(micro_batch_size=1)


def _runs(example: Example, outline: Outline) -> list[tuple[str, bool]]:
    pairs = zip(example.ids.tolist(), (example.kinds >= ANSWER).tolist(), strict=True)
    decode = outline.chat.tokenizer.decode
    return [(decode([token for token, _ in run]), trained) for trained, run in groupby(pairs, lambda pair: pair[1])]


def _is_plain(example: Example) -> bool:
    return len(example.predicting) == len(example) - 1


def inspect(job: protocol.Inspect, bench: Workbench) -> protocol.Inspected:
    outline = bench.outline(job.model)
    train = bench.tokens(job.train, outline)
    held_out = bench.tokens(job.held_out, outline) if job.held_out else None
    widest = Examples(train, max(job.cutoffs))
    return protocol.Inspected(
        facts=outline.facts,
        train=train.describe(),
        held_out=held_out.describe() if held_out else None,
        counts={cutoff: Examples(train, cutoff).counts for cutoff in job.cutoffs},
        held_out_counts=Examples(held_out, job.eval_cutoff).counts if held_out else None,
        example=_runs(widest[0], outline) if len(widest) else [],
        vocabulary_digest=outline.vocabulary_digest,
    )


def cut_text(job: protocol.CutText, bench: Workbench) -> protocol.Made:
    chats = [bench.outline(model).chat for model in job.models]
    path = bench.output()
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for conversation in read_conversations(Path(job.held_out.path)):
            file.writelines(f"{piece.to_json()}\n" for piece in fit_text(conversation, chats, job.cutoff))
            bench.channel.beat()
    return protocol.Made(path=str(path))


def make_tiny_model(_: protocol.MakeTinyModel, bench: Workbench) -> protocol.Made:
    return protocol.Made(path=str(save_random_model(bench.output())))


def _fresh_base(model: ModelConfig, bench: Workbench, outline: Outline | None = None) -> Base:
    """Loaded anew and not kept, since stock `peft` changes it for good."""
    bench.drop_base()
    outline = outline or bench.outline(model)
    return Base(load_weights(model, outline.facts, bench.torch_device), outline, bench.device)


def _loss(model: Any, base: Base, examples: Examples | Sequence[Example], bench: Workbench) -> float:
    bench.channel.enter("eval")
    plan = _PLAIN.model_copy(update={"checkpointing": "offload"})  # tiles, in case the examples are long
    nats, tokens = evaluation.score(model, base, plan, examples, bench.channel.beat)
    return nats / tokens


def export(job: protocol.Export, bench: Workbench) -> protocol.Exported:
    """Writes the folder, then scores what stock `peft` loads from it."""
    model, folder = job.config.model, bench.output()
    outline = bench.outline(model)
    saved, expected = reference_examples.load(Path(job.adapter))
    examples: Examples | list[Example] = saved
    if job.held_out:
        cutoff = job.config.data.eval_cutoff_len or job.config.data.cutoff_len
        examples = Examples(bench.tokens(job.held_out, outline), cutoff)
    shutil.copytree(job.adapter, folder, ignore=shutil.ignore_patterns(reference_examples.FILE))
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    settings |= {"base_model_name_or_path": model.name, "revision": model.revision}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    if job.merged and settings["peft_type"] != "LORA":
        raise InputError("a prefix cannot be merged into the model's weights; export it without --merged")

    base = _fresh_base(model, bench)
    loss = _loss(peft.PeftModel.from_pretrained(base.model, folder).eval(), base, examples, bench)
    del base
    merged_loss = None
    if job.merged:
        folder, merged = _merge(model, folder, bench)
        merged_loss = _loss(merged.model, merged, examples, bench)
    outline.chat.tokenizer.save_pretrained(folder)
    return protocol.Exported(
        path=str(folder),
        loss=loss,
        expected_loss=None if job.held_out else expected,
        merged_loss=merged_loss,
        quantization=outline.facts.quantization(job.config),
        example="".join(text for text, _ in _runs(saved[0], outline)),
        plain=_is_plain(saved[0]),
    )


def _merge(model: ModelConfig, adapter: Path, bench: Workbench) -> tuple[Path, Base]:
    """Merges into unquantized weights, since rounding to 4 or 8 bits again would lose most of the adapter."""
    bench.channel.enter("save")
    unquantized = model.model_copy(update={"quantization": "none"})
    base = _fresh_base(unquantized, bench)
    outline = base.outline
    weights = base.model.dequantize() if outline.facts.quantized else base.model
    folder = bench.output()
    peft.PeftModel.from_pretrained(weights, adapter).merge_and_unload(safe_merge=True).save_pretrained(folder)
    del base, weights
    outline = replace(outline, facts=outline.facts.model_copy(update={"quantized": None}))
    return folder, _fresh_base(unquantized.model_copy(update={"name": str(folder), "revision": None}), bench, outline)


def generate(job: protocol.Generate, bench: Workbench) -> protocol.Generated:
    base = _fresh_base(job.config.model, bench)
    saved, _ = reference_examples.load(Path(job.adapter))
    prompt = base.outline.chat.prompt_ids(job.messages, _is_plain(saved[0]))
    if not prompt:
        raise InputError("the prompt is empty")
    if (positions := base.outline.facts.positions) and len(prompt) >= positions:
        raise InputError(f"the prompt has {len(prompt):,} tokens, and the model only {positions:,} positions")
    bench.channel.enter("eval")
    (before,) = evaluation.generate(base.model, base, [prompt], job.config.generation.max_new_tokens)
    tuned = peft.PeftModel.from_pretrained(base.model, job.adapter).eval()
    (after,) = evaluation.generate(tuned, base, [prompt], job.config.generation.max_new_tokens)
    return protocol.Generated(base=before, adapter=after)
