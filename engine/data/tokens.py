"""The token cache: a file of conversations, tokenized once whatever the cutoff, and memory-mapped."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from engine.config import Takes
from engine.data import code_digest
from engine.data.chat import Chat, Rendered
from engine.data.conversation import read_conversations
from engine.data.cutting import ANSWER, Example, cut, floor, lay_out
from engine.data.sides import common_start, cut_pair, pair_floor, taken, why_no_pair
from engine.data.templates.template import UnrenderableError
from engine.facts import Counts, Lengths
from engine.files import written_aside
from engine.protocol import DataFile

# A pair's rejected side follows its chosen one. It has `rejected` tokens, of which the first `shared` are the same.
_COUNTS = ("start", "length", "floor", "bytes", "of", "rejected", "shared")
_ROW = np.dtype([*((name, "i8") for name in _COUNTS), ("plain", "?"), ("bad", "?")])
_CHUNK_CHARACTERS = 200_000
_SAMPLE = 10_000


def vocabulary_digest(tokenizer: Any) -> str:
    if tokenizer.is_fast:
        vocabulary = tokenizer.backend_tokenizer.to_str()
    else:
        vocabulary = sorted(tokenizer.get_vocab().items())
    return hashlib.sha256(
        repr((vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map)).encode()
    ).hexdigest()


class Tokens:
    def __init__(self, folder: Path) -> None:
        self.rows = np.fromfile(folder / "rows", _ROW)
        self.ids, self.kinds = (
            np.memmap(folder / name, dtype, "r") if len(self.rows) else np.zeros(0, dtype)
            for name, dtype in (("ids", np.int32), ("kinds", np.uint8))
        )
        self._summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))

    def span(self, start: int, length: int) -> Example:
        return Example(self.ids[start : start + length], self.kinds[start : start + length])

    def describe(self) -> Lengths:
        rows = self.rows
        if len(rows) > _SAMPLE:
            rows = rows[
                np.argsort(rows["length"] + rows["rejected"])[np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)]
            ]
        judged: dict[str, Any] = {}
        if rows["bad"].any() or rows["rejected"].any():
            judged = {name: rows[name].tolist() for name in ("bad", "rejected", "shared")}
        alike = [common_start(*both) for both in pairwise(self.span(row["start"], row["length"]).ids for row in rows)]
        return Lengths(
            **judged,
            common=min(alike, default=0),
            alike=sum(alike) / max(len(alike), 1),
            total=len(self.rows),
            lengths=rows["length"].tolist(),
            floors=rows["floor"].tolist(),
            plain=rows["plain"].tolist(),
            trained_share=self._summary["trained"] / max(len(self.ids), 1),
            unrendered=self._summary["unrendered"],
            remarks=self._summary["remarks"],
        )

    def longest_answer(self) -> int:
        """Return the most tokens that one trained turn has, with its reasoning and its calls."""
        longest = 0
        for row in self.rows[~self.rows["plain"] & ~self.rows["bad"]]:
            trained = self.span(row["start"], row["length"]).kinds >= ANSWER
            edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
            longest = max(longest, int((edges[1::2] - edges[::2]).max(initial=0)))
        return longest

    @cached_property
    def digest(self) -> str:
        """A digest of the token ids, of which tokens are trained, and of where each example begins."""
        digest = hashlib.sha256()
        for array in (self.ids, self.kinds, self.rows["length"], self.rows["rejected"], self.rows["bad"]):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]


class Examples:
    """Tokens seen through one cutoff, as one kind of loss takes them. A chosen answer is cut the same for all."""

    def __init__(self, tokens: Tokens, cutoff: int, takes: Takes = "good") -> None:
        self._tokens = tokens
        self._cutoff = cutoff
        self._takes = takes
        wanted = taken(takes, tokens.rows["bad"], tokens.rows["rejected"])
        self._rows = rows = tokens.rows if wanted.all() else tokens.rows[wanted]
        self._layout = lay_out(np.maximum(rows["length"], rows["rejected"]), rows["floor"], rows["plain"], cutoff)
        self.lengths = self._layout.lengths
        """Each example's length in tokens. A pair has the length of its longer side."""
        self.counts = Counts(
            examples=len(self), cut=self._layout.cut, skipped=self._layout.skipped, tokens=int(self.lengths.sum())
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[self._layout.records[index]]
        start = row["start"] + self._layout.starts[index]
        whole = self._tokens.span(start, self.lengths[index] if row["plain"] else row["length"])
        if row["rejected"]:
            kept = cut_pair(whole, self._tokens.span(start + row["length"], row["rejected"]), self._cutoff)
            return replace(kept, rejected=None) if self._takes == "good" else kept
        kept = cut(whole, self._cutoff)
        return Example(np.array(kept.ids), np.array(kept.kinds), bad=bool(row["bad"]))

    def good(self) -> "Examples":
        if self._takes == "good":
            return self
        return Examples(self._tokens, self._cutoff)

    @property
    def conversations(self) -> np.ndarray:
        """The number of each example's conversation. Bad answers are numbered separately, down from -1."""
        return self._rows["of"][self._layout.records]

    def answer_bytes(self, tokenizer: Any) -> int:
        """Return the UTF-8 size of the answers' text, which unlike a count of tokens is the same for all tokenizers."""
        rows = self._rows[self._layout.records]
        whole = rows["plain"] | (np.maximum(rows["length"], rows["rejected"]) <= self._cutoff)
        size = int(rows["bytes"][whole & (self._layout.starts == 0)].sum())
        return size + sum(_decoded_bytes(self[index], tokenizer) for index in np.flatnonzero(~whole).tolist())

    def answer_sizes(self, tokenizer: Any) -> list[float]:
        """Return each good answer's share of `answer_bytes`. A token can hold part of a character, so it is scaled."""
        examples = (self[index] for index in range(len(self)))
        sizes = [0 if example.bad else _decoded_bytes(example, tokenizer) for example in examples]
        scale = self.good().answer_bytes(tokenizer) / max(sum(sizes), 1)
        return [size * scale for size in sizes]


def _decoded_bytes(example: Example, tokenizer: Any) -> int:
    return len(tokenizer.decode(example.ids[example.kinds == ANSWER]).encode())


def tokenize(file: DataFile, chat: Chat, tokenizer_digest: str, cache: Path, progress: Callable[[int], None]) -> Tokens:
    key = hashlib.sha256(f"{code_digest()} {file.digest} {tokenizer_digest}".encode()).hexdigest()[:32]
    folder = cache / f"tokens-{key}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with written_aside(folder) as partial:
                partial.mkdir()
                _write(Path(file.path), chat, partial, progress)
    return Tokens(folder)


@dataclass(frozen=True)
class _Record:
    texts: list[Rendered]
    """One, or a pair's two."""
    plain: str | None
    bad: bool
    of: int


def _chunks(
    path: Path, chat: Chat, unrendered: Counter[str], remarks: Counter[str], progress: Callable[[int], None]
) -> Iterator[list[_Record]]:
    chunk: list[_Record] = []
    characters = good = 0
    for done, conversation in enumerate(read_conversations(path, keep_bad=True), 1):
        bad = conversation.bad
        paired = bool(conversation.rejected)
        good += not bad
        try:
            texts = [text for side in conversation.sides for text in chat.render(side, last_turn_only=bad or paired)]
        except UnrenderableError as error:
            unrendered[str(error)] += 1
            continue
        remarks.update({remark for text in texts for remark in text.remarks})
        groups = [texts] if paired else [[text] for text in texts]
        chunk += [_Record(group, conversation.plain, bad, good - done if bad else good - 1) for group in groups]
        characters += sum(len(text.text) for text in texts)
        if characters > _CHUNK_CHARACTERS:
            yield chunk
            progress(done)
            chunk = []
            characters = 0
    yield chunk


def _tokenized(
    chunks: Iterator[list[_Record]], chat: Chat, unrendered: Counter[str]
) -> Iterator[tuple[_Record, list[Example]]]:
    for chunk in chunks:
        found = iter(chat.tokenize([text for record in chunk for text in record.texts]))
        for record in chunk:
            sides = [Example(*next(found)) for _ in record.texts]
            if not all((side.kinds[0 if record.plain else 1 :] >= ANSWER).any() for side in sides):
                unrendered["the chat template leaves no answer to train on"] += 1
            elif len(sides) > 1 and (reason := why_no_pair(*sides)):
                unrendered[reason] += 1
            else:
                yield record, sides


def _row(record: _Record, sides: list[Example], start: int) -> np.ndarray:
    """Return the record's row, with no length and no bytes yet."""
    row = np.zeros(1, _ROW)
    row["start"], row["of"], row["plain"], row["bad"] = start, record.of, bool(record.plain), record.bad
    row["floor"] = pair_floor(*sides) if len(sides) > 1 else floor(sides[0].kinds)
    if len(sides) > 1:
        row["rejected"], row["shared"] = len(sides[1]), common_start(sides[0].ids, sides[1].ids)
    return row


def _write(path: Path, chat: Chat, folder: Path, progress: Callable[[int], None]) -> None:
    unrendered: Counter[str] = Counter()
    remarks: Counter[str] = Counter()
    written = trained = 0
    running_on = False
    with (
        (folder / "ids").open("wb") as ids_file,
        (folder / "kinds").open("wb") as kinds_file,
        (folder / "rows").open("wb") as rows_file,
    ):
        for record, sides in _tokenized(_chunks(path, chat, unrendered, remarks, progress), chat, unrendered):
            if record.plain and running_on:
                rows_file.seek(-_ROW.itemsize, 1)
            else:
                if record.plain and (start := chat.document_start):
                    sides[0] = Example(np.insert(sides[0].ids, 0, start), np.insert(sides[0].kinds, 0, 0))
                row = _row(record, sides, written)
            row["length"] += len(sides[0])
            row["bytes"] += record.texts[0].answer_bytes
            running_on = record.plain == "passage"
            rows_file.write(row.tobytes())
            for side in sides:
                ids_file.write(side.ids.data)
                kinds_file.write(side.kinds.tobytes())
                written += len(side)
                trained += int((side.kinds >= ANSWER).sum())
    summary = {"trained": trained, "unrendered": unrendered, "remarks": remarks}
    (folder / "summary.json").write_text(json.dumps(summary), encoding="utf-8")
