"""Conversations to tokens, each marked as template, context or answer.

Chat templates rarely mark their assistant spans. So each trained turn is the template's generation prompt, exactly as
the model is given it when it answers, and then what the model has to write.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from engine.data.conversation import Conversation, Turn
from engine.data.cutting import ANSWER, CLOSING, CONTEXT, TEMPLATE
from engine.data.templates.answers import AnswerWriter
from engine.data.templates.encoding import Encoded, Encoder
from engine.data.templates.formalities import Form, answer_text, forms
from engine.data.templates.markers import Markers, written_once
from engine.data.templates.replies import ReplyReader
from engine.data.templates.template import ChatTemplate, UnrenderableError
from engine.errors import InputError

__all__ = ["Chat", "Rendered", "UnrenderableError", "answer_text"]

# Shorter text could be mistaken for the template's own words, and is not worth cutting.
_SHORTEST_CUTTABLE = 12
# Text that is the same whether or not a template writes it as JSON.
_UNESCAPED = re.compile("[A-Za-z0-9]{4,40}")
T = TypeVar("T")


@dataclass
class Rendered:
    text: str
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """Start, end and kind of the characters that are not template."""
    answer_bytes: int = 0
    remarks: set[str] = field(default_factory=set)
    """What is not trained as the data has it."""
    seam: tuple[int, str] | None = None
    """Where the last answer starts, if it has to be encoded apart from its prompt, and with what lead-in."""


class Chat:
    """A tokenizer and its chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._adds_bos = bool(tokenizer.bos_token) and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        try:
            self.template = ChatTemplate(tokenizer, self._adds_bos)
            self._writer = AnswerWriter(self.template)
        except UnrenderableError as error:
            raise InputError(f"the chat template cannot prompt for an answer: {error.__cause__}") from error
        self.markers = Markers(self.template, tokenizer.bos_token, tokenizer.eos_token)
        self._encoder = Encoder(tokenizer)
        self.end_of_turn = self.template.end_of_turn

    def render(self, conversation: Conversation, last_turn_only: bool = False) -> list[Rendered]:
        """Return one text that trains every answer, or several where the template rewrites earlier turns."""
        if conversation.plain:
            return [self._render_plain(conversation)]
        trained = conversation.answers[-1:] if last_turn_only else conversation.answers
        texts = _first_taken(forms(conversation, trained, self.template, self.markers), self._render)
        if last_turn_only and len(texts) > 1:
            raise UnrenderableError("the chat template cannot write its parallel tool calls as one answer")
        return texts

    def render_question(self, question: Conversation) -> Rendered:
        """Return the text that ends with the last answer, or with its first call where those come one a turn."""
        return _first_taken(forms(question, question.answers[-1:], self.template, self.markers), self._render)[0]

    def _render(self, form: Form) -> list[Rendered]:
        messages = form.messages
        texts = list[Rendered]()
        for turn in (at for at, message in enumerate(messages) if message["role"] == "assistant" and message["weight"]):
            prompt = self._writer.prompt(messages[:turn], form.tools)
            _refuse_lost_results(prompt, messages[:turn])
            written, remarks = self._writer.write(prompt, messages[: turn + 1], form.tools)
            answer, closing = self.template.closed(written, "tool_calls" in messages[turn])
            if not texts or texts[-1].seam or not prompt.startswith(texts[-1].text):
                texts.append(Rendered("", context_spans(prompt, messages[:turn])))
            found = texts[-1]
            end = len(prompt) + len(answer)
            found.text = prompt + answer + closing
            found.spans += [(len(prompt), end, ANSWER), (end, end + len(closing), CLOSING)]
            found.answer_bytes += len(answer_text(messages[turn]).encode())
            found.remarks |= remarks | form.remarks
            lead_in = self._encoder.lead_in(prompt, answer or closing)
            if lead_in is not None:
                found.seam = len(prompt), lead_in
        return texts

    def _render_plain(self, conversation: Conversation) -> Rendered:
        content = conversation.messages[0]["content"]
        remarks = set()
        bos = self.tokenizer.bos_token
        if self._adds_bos and content.startswith(bos) and content != bos:
            remarks.add(written_once(bos))
            content = content.removeprefix(bos)
        eos = (self.tokenizer.eos_token or "") if conversation.plain == "document" else ""
        if eos and content.rstrip().endswith(eos):
            remarks.add(written_once(eos))
            content = content.rstrip().removesuffix(eos)
        spans = [(0, len(content), ANSWER), (len(content), len(content + eos), CLOSING)]
        return Rendered(content + eos, spans, len(content.encode()), remarks)

    @property
    def document_start(self) -> list[int]:
        return [self.tokenizer.bos_token_id] if self._adds_bos else []

    def prompt_text(self, messages: list[Turn], tools: Sequence[dict[str, Any]] = ()) -> str:
        """Return what the model is given to answer these messages."""
        tried = forms(Conversation(messages, list(tools)), [], self.template, self.markers)
        return _first_taken(tried, lambda form: self._writer.prompt(form.messages, form.tools))

    def prompt_ids(self, messages: list[Turn], plain: bool = False, tools: Sequence[dict[str, Any]] = ()) -> list[int]:
        """Return what the model is given to answer these messages, or to continue plain text."""
        if plain:
            ids = self._encoder.ids(messages[-1]["content"])
            return ids if ids[:1] == self.document_start else self.document_start + ids
        return self._encoder.ids(self.prompt_text(messages, tools))

    def decode_answer(self, ids: Sequence[int]) -> str:
        """Return the text of generated tokens, without the special ones.

        `skip_special_tokens` would also drop a token that was special when the tokenizer was loaded, and no longer is.
        """
        return self.tokenizer.decode([token for token in ids if token not in self._special_ids])

    @cached_property
    def replies(self) -> ReplyReader:
        special_tokens = self.tokenizer.convert_ids_to_tokens(sorted(self._special_ids))
        return ReplyReader(self.template, self._writer, special_tokens)

    @cached_property
    def _special_ids(self) -> set[int]:
        added = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return added | set(self.tokenizer.all_special_ids)

    def tokenize(self, texts: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each text's token ids, and their kinds."""
        if not self.tokenizer.is_fast:
            return [self._tokenize_slowly(rendered) for rendered in texts]
        starts = self._encoder.encode([t.text[: t.seam[0]] if t.seam else t.text for t in texts])
        examples = []
        for rendered, start in zip(texts, starts, strict=True):
            ids, ends = self._with_answer(rendered, start)
            # A token belongs to the span that holds its last character.
            examples.append(_marked(ids, rendered, ends.searchsorted([span[:2] for span in rendered.spans], "right")))
        return examples

    def _with_answer(self, rendered: Rendered, start: Encoded) -> Encoded:
        if not rendered.seam:
            return start
        at, lead_in = rendered.seam
        ((ids, ends),), dropped = self._encoder.encode([lead_in + rendered.text[at:]]), len(self._encoder.ids(lead_in))
        # A tokenizer may give white space no width, which would leave it in the prompt.
        ends = np.maximum(ends[dropped:] - len(lead_in), 1) + at
        return np.concatenate([start[0], ids[dropped:]]), np.concatenate([start[1], ends])

    def _tokenize_slowly(self, rendered: Rendered) -> tuple[np.ndarray, np.ndarray]:
        """Tokenize without offsets: count the tokens before a position by encoding the text up to it."""
        seam, lead_in = rendered.seam or (len(rendered.text), "")

        def up_to(at: int) -> list[int]:
            rest = self._encoder.after(lead_in, rendered.text[seam:at]) if at > seam else []
            return self._encoder.ids(rendered.text[: min(at, seam)]) + rest

        bounds = [(len(up_to(start)), len(up_to(end))) for start, end, _ in rendered.spans]
        return _marked(np.array(up_to(len(rendered.text)), np.int32), rendered, bounds)


def _marked(ids: np.ndarray, rendered: Rendered, bounds: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    kinds = np.full(len(ids), TEMPLATE, np.uint8)
    for (first, last), (_, _, kind) in zip(bounds, rendered.spans, strict=True):
        kinds[first:last] = kind
    return ids, kinds


def _first_taken(tried: Iterable[Form], render: Callable[[Form], T]) -> T:
    errors = []
    for form in tried:
        try:
            return render(form)
        except UnrenderableError as error:
            errors.append(error)
    raise errors[0]


def _refuse_lost_results(prompt: str, messages: list[Turn]) -> None:
    """Raise if the prompt lacks a tool's result. Some templates write only results that they can match with a call."""
    for message in reversed(messages):
        if message["role"] != "tool":
            return
        word = _UNESCAPED.search(message["content"])
        if word and word[0] not in prompt:
            raise UnrenderableError("the chat template leaves out a tool's result")


def context_spans(prompt: str, messages: list[Turn]) -> list[tuple[int, int, int]]:
    spans = []
    end = len(prompt)
    for message in reversed(messages):
        content = message["content"].strip()
        if len(content) >= _SHORTEST_CUTTABLE:
            at = prompt.rfind(content, 0, end)
            if at >= 0:
                spans.append((at, at + len(content), CONTEXT))
                end = at
    return spans
