"""The jobs that look at a model, its chat template, the data or the device."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from engine import protocol
from engine.config import ModelConfig
from engine.data.chat import Chat, Rendered
from engine.data.common_text import fit_text
from engine.data.conversation import Conversation, read_conversations
from engine.data.cutting import ANSWER, Example
from engine.data.templates.template import UnrenderableError
from engine.data.tokens import Examples
from engine.errors import InputError
from engine.model.chat_settings import chosen_template, prints_date, set_template, unread_options
from engine.model.libraries import transformers
from engine.model.loading import DTYPES, ModelInfo
from engine.model.matmul import multiply_with
from engine.model.tiny import save_random_model
from engine.model.vocabulary import add_tokens
from engine.runtime.cache import WorkerCache

_CLOCKED_SECONDS = 0.3


def text_runs(example: Example, model_info: ModelInfo) -> list[tuple[str, bool]]:
    pairs = zip(example.ids.tolist(), (example.kinds >= ANSWER).tolist(), strict=True)
    decode = model_info.chat.tokenizer.decode
    return [(decode([token for token, _ in run]), trained) for trained, run in groupby(pairs, lambda pair: pair[1])]


def describe(job: protocol.Describe, worker: WorkerCache) -> protocol.Described:
    return protocol.Described(facts=worker.model_info(job.model).facts)


def inspect(job: protocol.Inspect, worker: WorkerCache) -> protocol.Inspected:
    model_info = worker.model_info(job.model.model_copy(update={"tokens": job.tokens}))
    train = worker.tokens(job.train, model_info)
    held_out = worker.tokens(job.held_out, model_info) if job.held_out else None
    widest = Examples(train, max(job.cutoffs))
    return protocol.Inspected(
        facts=model_info.facts,
        train=train.describe(),
        held_out=held_out.describe() if held_out else None,
        counts={cutoff: Examples(train, cutoff, job.takes).counts for cutoff in job.cutoffs},
        held_out_counts=Examples(held_out, job.eval_cutoff).counts if held_out else None,
        longest_reference=held_out.longest_answer() if held_out else 0,
        example=text_runs(widest[0], model_info) if len(widest) else [],
        vocabulary_digest=model_info.vocabulary_digest,
        template=template_facts(model_info.chat, job.model),
    )


def cut_text(job: protocol.CutText, worker: WorkerCache) -> protocol.Made:
    chats = [worker.model_info(model.model_copy(update={"tokens": job.tokens})).chat for model in job.models]
    path = worker.output()
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for conversation in read_conversations(Path(job.held_out.path), keep_bad=True):
            file.writelines(f"{piece.to_json()}\n" for piece in fit_text(conversation, chats, job.cutoff))
            worker.channel.heartbeat()
    return protocol.Made(path=str(path))


def clock(job: protocol.Clock, worker: WorkerCache) -> protocol.Clocked:
    rows = 256 if worker.device.backend == "cpu" else 4096
    shapes = (rows, job.inputs), (job.outputs, job.inputs)
    tokens, weights = (
        torch.ones(shape, dtype=DTYPES[job.precision], device=worker.torch_devices[0]) for shape in shapes
    )
    multiply = multiply_with(worker.device.kernel)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _CLOCKED_SECONDS:  # the first sets the library up
        began = time.perf_counter()
        multiply(tokens, weights)[0, 0].item()
        times.append(time.perf_counter() - began)
    return protocol.Clocked(flops=2 * rows * weights.numel() / fmean(times[1:]))


def make_tiny_model(_: protocol.MakeTinyModel, worker: WorkerCache) -> protocol.Made:
    return protocol.Made(path=str(save_random_model(worker.output())))


def template_facts(chat: Chat, model: ModelConfig) -> protocol.TemplateFacts:
    notices = [
        f"model.template_options: {name} has no effect, since the chat template does not read it"
        for name in unread_options(chat.tokenizer, model)
    ]
    if chat.template.is_stand_in:
        notices.append(
            "The model has no chat template, so any prompt and its answer are joined by a line break. "
            "model.chat_template gives it one"
        )
    if not chat.template.closers:
        ending = chat.template.after_answer.strip()
        if ending:
            notices.append(
                f"The chat template ends an answer with {ending[:40]!r}, which is no special token of this tokenizer, "
                f"so {chat.end_of_turn} is trained after it"
            )
    return protocol.TemplateFacts(
        chosen=chosen_template(model),
        prints_date=prints_date(chat.tokenizer),
        notices=notices,
        reads_tool_calls=chat.replies.dialect is not None,
    )


def _tokenizer(model: ModelConfig) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except Exception as error:  # the Hub and odd tokenizers can raise anything
        reason = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"--model: cannot load a tokenizer from {model.name}: {reason}") from error


def _chat(model: ModelConfig, tokens: tuple[str, ...]) -> Chat:
    """Load the tokenizer with its chat template and these tokens, without the model's config or weights."""
    tokenizer = _tokenizer(model)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"--model: {model.name} has no tokenizer files")
    set_template(tokenizer, model)
    add_tokens(tokenizer, tokens)
    return Chat(tokenizer)


def _stretches(rendered: Rendered) -> list[str]:
    runs: list[list[int]] = []
    for start, end, _ in (span for span in rendered.spans if span[2] >= ANSWER):
        if runs and runs[-1][1] == start:
            runs[-1][1] = end
        else:
            runs.append([start, end])
    return [rendered.text[start:end] for start, end in runs]


def _lines(conversation: Conversation, chat: Chat, runs_on: bool, notices: Counter[str]) -> Iterator[dict[str, Any]]:
    """Yield a conversation as rendered text. A passage that `runs_on` from the one before it gets no BOS token."""
    try:
        texts, *others = (chat.render(side, last_turn_only=bool(conversation.rejected)) for side in conversation.sides)
    except UnrenderableError as error:
        notices[f"skipped, since {error}"] += 1
        return
    rejected = others[0] if others else []
    notices.update({remark for text in (*texts, *rejected) for remark in text.remarks})
    marks: dict[str, Any] = {"bad": True} if conversation.bad else {}
    marks |= {"rejected": _stretches(rejected[0])} if rejected else {}
    start = chat.tokenizer.decode(chat.document_start) if conversation.plain and not runs_on else ""
    yield from ({"text": start + text.text, "trained": _stretches(text)} | marks for text in texts)


def show(job: protocol.Show, worker: WorkerCache) -> protocol.Shown:
    chat = _chat(job.model, job.tokens)
    path = worker.output()
    counted = Counter[str]()
    worker.channel.enter("data")
    with path.open("w", encoding="utf-8", newline="\n") as file:
        runs_on = False
        for conversation in read_conversations(Path(job.data), keep_bad=True):
            for line in _lines(conversation, chat, runs_on, counted):
                file.write(f"{json.dumps(line, ensure_ascii=False)}\n")
            runs_on = conversation.plain == "passage"
    return protocol.Shown(path=str(path), remarks=counted, notices=template_facts(chat, job.model).notices)
