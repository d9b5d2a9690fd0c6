"""The jobs that look at how a chat template renders data."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from engine import protocol
from engine.config import ModelConfig
from engine.data.chat import Chat, Rendered, UnrenderableError
from engine.data.conversation import Conversation, read_conversations
from engine.data.cutting import ANSWER
from engine.data.templates.first_rendering import FirstChat
from engine.errors import InputError
from engine.model.chat_settings import chosen_template, prints_date, processor_template, set_template, unread_options
from engine.model.libraries import transformers
from engine.model.vocabulary import add_tokens
from engine.worker.workbench import Workbench

_ANOTHER_DAY = date(2001, 2, 3)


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
    if not chat.template.closers and (ending := chat.template.after_answer.strip()):
        notices.append(
            f"The chat template ends an answer with {ending[:40]!r}, which is no special token of this tokenizer, "
            f"so {chat.end_of_turn} is trained after it"
        )
    return protocol.TemplateFacts(
        chosen=chosen_template(model), prints_date=prints_date(chat.tokenizer), notices=notices
    )


def compare_rendering(job: protocol.CompareRendering, bench: Workbench) -> protocol.Compared:
    model, now = job.model, bench.outline(job.model)
    if processor_template(model.name, model.revision) and not _tokenizer(model).chat_template:
        return protocol.Compared(difference="its chat template is in chat_template.json, which was not read then")
    is_dated = prints_date(now.chat.tokenizer)
    # Version 1 printed whatever day it was.
    then = bench.outline(job.model.model_copy(update={"template_date": _ANOTHER_DAY})) if is_dated else now
    then = replace(then, chat=FirstChat(then.chat.tokenizer))
    if all(bench.tokens(file, then).same_as(bench.tokens(file, now)) for file in job.files):
        return protocol.Compared(difference=None)
    why = "prints the date, which was not pinned then" if is_dated else "is now applied correctly, with other tokens"
    return protocol.Compared(difference=f"its chat template {why}")


def _tokenizer(model: ModelConfig) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except Exception as error:  # the Hub and odd tokenizers can raise anything
        reason = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"--model: cannot load a tokenizer from {model.name}: {reason}") from error


def _chat(model: ModelConfig, tokens: tuple[str, ...]) -> Chat:
    """Needs only the tokenizer's files."""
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


def _lines(conversation: Conversation, chat: Chat, notices: Counter[str]) -> Iterator[dict[str, Any]]:
    try:
        texts, *others = (chat.render(side, last_turn_only=bool(conversation.rejected)) for side in conversation.sides)
    except UnrenderableError as error:
        notices[f"skipped, since {error}"] += 1
        return
    rejected = others[0] if others else []
    notices.update({remark for text in (*texts, *rejected) for remark in text.remarks})
    marks: dict[str, Any] = {"bad": True} if conversation.bad else {}
    marks |= {"rejected": _stretches(rejected[0])} if rejected else {}
    yield from ({"text": text.text, "trained": _stretches(text)} | marks for text in texts)


def show(job: protocol.Show, bench: Workbench) -> protocol.Shown:
    chat, path, counted = _chat(job.model, job.tokens), bench.output(), Counter[str]()
    bench.channel.enter("data")
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for conversation in read_conversations(Path(job.data), keep_bad=True):
            file.writelines(f"{json.dumps(line, ensure_ascii=False)}\n" for line in _lines(conversation, chat, counted))
    return protocol.Shown(path=str(path), remarks=counted, notices=template_facts(chat, job.model).notices)
