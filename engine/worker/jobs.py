"""The jobs that look at a model, data or the device."""

import time
from itertools import groupby
from pathlib import Path
from statistics import fmean

import torch

from engine import protocol
from engine.data.common_text import fit_text
from engine.data.conversation import read_conversations
from engine.data.cutting import ANSWER, Example
from engine.data.tokens import Examples
from engine.model.loading import DTYPES, Outline
from engine.model.tiny import save_random_model
from engine.worker.rendering_jobs import template_facts
from engine.worker.workbench import Workbench

_CLOCKED_SECONDS = 0.3


def text_runs(example: Example, outline: Outline) -> list[tuple[str, bool]]:
    pairs = zip(example.ids.tolist(), (example.kinds >= ANSWER).tolist(), strict=True)
    decode = outline.chat.tokenizer.decode
    return [(decode([token for token, _ in run]), trained) for trained, run in groupby(pairs, lambda pair: pair[1])]


def describe(job: protocol.Describe, bench: Workbench) -> protocol.Described:
    return protocol.Described(facts=bench.outline(job.model).facts)


def inspect(job: protocol.Inspect, bench: Workbench) -> protocol.Inspected:
    outline = bench.outline(job.model.model_copy(update={"tokens": job.tokens}))
    train = bench.tokens(job.train, outline)
    held_out = bench.tokens(job.held_out, outline) if job.held_out else None
    widest = Examples(train, max(job.cutoffs))
    return protocol.Inspected(
        facts=outline.facts,
        train=train.describe(),
        held_out=held_out.describe() if held_out else None,
        counts={cutoff: Examples(train, cutoff, job.takes).counts for cutoff in job.cutoffs},
        held_out_counts=Examples(held_out, job.eval_cutoff).counts if held_out else None,
        example=text_runs(widest[0], outline) if len(widest) else [],
        vocabulary_digest=outline.vocabulary_digest,
        template=template_facts(outline.chat, job.model),
    )


def cut_text(job: protocol.CutText, bench: Workbench) -> protocol.Made:
    chats = [bench.outline(model.model_copy(update={"tokens": job.tokens})).chat for model in job.models]
    path = bench.output()
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for conversation in read_conversations(Path(job.held_out.path), keep_bad=True):
            file.writelines(f"{piece.to_json()}\n" for piece in fit_text(conversation, chats, job.cutoff))
            bench.channel.beat()
    return protocol.Made(path=str(path))


def clock(job: protocol.Clock, bench: Workbench) -> protocol.Clocked:
    rows = 256 if bench.device.backend == "cpu" else 4096
    shapes = (rows, job.inputs), (job.outputs, job.inputs)
    tokens, weights = (torch.ones(shape, dtype=DTYPES[job.precision], device=bench.torch_device) for shape in shapes)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _CLOCKED_SECONDS:  # the first sets the library up
        began = time.perf_counter()
        (tokens @ weights.T)[0, 0].item()
        times.append(time.perf_counter() - began)
    return protocol.Clocked(flops=2 * rows * weights.numel() / fmean(times[1:]))


def make_tiny_model(_: protocol.MakeTinyModel, bench: Workbench) -> protocol.Made:
    return protocol.Made(path=str(save_random_model(bench.output())))
