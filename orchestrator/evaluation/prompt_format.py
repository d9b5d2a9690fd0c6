"""Whether the user's own program trained an adapter on prompts in the format that we would ask it in."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from heapq import nlargest
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from engine import protocol
from engine.data.conversation import Conversation, read_conversations
from engine.data.split import PreparedData
from engine.errors import InputError
from engine.protocol import TrainingExample
from engine.serving import SystemPrompt
from orchestrator.evaluation.assessment import TrialAdapter
from orchestrator.store.trial_files import TrialFiles

FORMAT_KEYS = ("model.chat_template", "data.system", "data.prompt", "data.response")
UNCHECKED = (
    "It could not be checked that your program trained on prompts in the format that they are asked in here. "
    "`finesweep data SPEC --model MODEL` shows that format"
)

_SYSTEM, _QUESTION, _ANSWER = "{SYSTEM}", "{QUESTION}", "{ANSWER}"
# Programs differ in their BOS tokens and their padding, which is no other format.
_LEADING_TOKENS = re.compile(r"\A(\s*(<[^<>\s]+>|\[[A-Za-z]+\]))*\s*")
_DATE = re.compile(r"\d{1,2} [A-Z][a-z]{2} \d{4}|\d{4}-\d\d-\d\d")
_EMPTY_REASONING = re.compile(r"<think>\s*</think>\s*\Z")
_MOST_ROWS_TRIED = 16
# So many characters do not turn up in a text by chance.
_TELLING_LENGTH = 20
_SHOWN_AT_EACH_END = 150


def check_prompt_format(
    candidate: TrialAdapter, trial_folder: Path, system_prompt: SystemPrompt, data: PreparedData | None
) -> list[str]:
    """Refuse an adapter that was trained in another format than ours. Return a notice if that cannot be told.

    Where the example is a row of `data`, that row is compared, so text that the program adds to a question shows too.
    Otherwise only the chat template and the system prompt are.
    """
    if json.loads((candidate.adapter / protocol.CHECK_FILE).read_bytes())["plain"]:
        return []  # we add nothing to plain text
    try:
        example = TrainingExample.model_validate_json(TrialFiles(trial_folder).training_example.read_bytes())
    except (OSError, ValidationError):
        return [UNCHECKED]
    theirs = _comparable(example.text)
    rows = _rows_in(example.text, read_conversations(data.train) if data else ())
    ours = _openings(candidate, rows)
    if any(theirs.startswith(text) or text.startswith(theirs) for text in map(_comparable, ours)):
        return []
    if not ours:
        ours = _openings(candidate, _placeholder_chats(system_prompt))
        if any(_has_frame(theirs, frame) for frame in ours):
            return []
    if not ours or not theirs:
        return [UNCHECKED]
    raise InputError(
        f"your program trained trial {candidate.trial.number} in another prompt format than it would be asked in.\n"
        f"  trained on: {_brief(example.prompt or example.text)}\n"
        f"  asked with: {_brief(ours[0])}\n"
        "Set model.chat_template (a Jinja file), data.system or data.prompt to what the program uses: in the spec of "
        "a new sweep, or with --set for `evaluate`, `predict` and `generate`"
    )


def _without_spaces(text: str) -> str:
    """Normalise the text, since decoding tokens does not bring back every space or every character's form."""
    return unicodedata.normalize("NFKC", text).replace(" ", "")


def _comparable(text: str) -> str:
    """Drop what may differ within one prompt format: leading special tokens, spaces, and a printed date."""
    return _without_spaces(_LEADING_TOKENS.sub("", _DATE.sub("DATE", text)))


def _rows_in(text: str, conversations: Iterable[Conversation]) -> list[Conversation]:
    """Return the conversations that this text may have been made from, the likeliest first."""
    text = _without_spaces(text)

    def first(conversation: Conversation, role: str) -> str:
        contents = (turn["content"] for turn in conversation.messages if turn["role"] == role)
        return _without_spaces(next(contents, "")).strip()

    def is_in_text(conversation: Conversation) -> bool:
        question = first(conversation, "user")
        _, found, rest = text.partition(question) if question else ("", "", "")
        return bool(found) and (len(question) >= _TELLING_LENGTH or first(conversation, "assistant") in rest)

    return nlargest(_MOST_ROWS_TRIED, filter(is_in_text, conversations), key=lambda one: len(first(one, "user")))


def _placeholder_chats(system_prompt: SystemPrompt) -> list[Conversation]:
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    with_system = Conversation([{"role": "system", "content": system_prompt.text or _SYSTEM}, *turns])
    if system_prompt.text:
        return [with_system]
    if system_prompt.varies:
        return [with_system, Conversation(turns)]
    return [Conversation(turns)]


def _openings(candidate: TrialAdapter, conversations: Sequence[Conversation]) -> list[str]:
    """Return each conversation as our chat template writes it, up to the first characters of its first answer."""
    if not conversations:
        return []
    worker = candidate.worker
    model = candidate.config.model
    with TemporaryDirectory() as name:
        given, shown = Path(name, "given.jsonl"), Path(name, "shown.jsonl")
        given.write_text("".join(f"{one.to_json()}\n" for one in conversations), encoding="utf-8")
        job = protocol.Show(model=worker.put_model(model), tokens=model.tokens, data=worker.put(given))
        worker.fetch(worker.ask(job, protocol.Shown).path, shown)
        lines = map(json.loads, shown.read_bytes().splitlines())
    return [_opening(line["text"], line["trained"]) for line in lines if line["trained"]]


def _opening(text: str, answers: Sequence[str]) -> str:
    """Return the text up to the start of its first answer. What ends an answer is no part of any first prompt."""
    start = len(text)
    for answer in reversed(answers):
        start = text.rfind(answer, 0, start)
    words = re.match(r"<?[^<\[]*", answers[0])
    return text[:start] + (words[0][:_TELLING_LENGTH] if words else "")


def _has_frame(text: str, frame: str) -> bool:
    """Return whether the text is this rendered chat, with anything in the places of its placeholders."""
    prompt = _EMPTY_REASONING.sub("", frame.partition(_ANSWER)[0])
    first, *others = _comparable(prompt).replace(_SYSTEM, _QUESTION).split(_QUESTION)
    if not text.startswith(first):
        return False
    rest = text.removeprefix(first)
    for part in others:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return True


def _brief(text: str) -> str:
    if len(text) > 2 * _SHOWN_AT_EACH_END:
        text = f"{text[:_SHOWN_AT_EACH_END]} … {text[-_SHOWN_AT_EACH_END:]}"
    return repr(text)
