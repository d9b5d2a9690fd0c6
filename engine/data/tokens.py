"""The token cache: a file of conversations, tokenized once whatever the cutoff, and memory-mapped."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from engine.data.chat import Chat, Rendered, UnrenderableError
from engine.data.conversation import read_conversations
from engine.data.cutting import ANSWER, Example, cut, floor, lay_out
from engine.facts import Counts, Lengths
from engine.protocol import DataFile

_FORMAT = 3
_ROW = np.dtype([("start", "i8"), ("length", "i8"), ("floor", "i4"), ("plain", "?"), ("bytes", "i8"), ("of", "i8")])
_CHUNK_CHARACTERS = 200_000
_SAMPLE = 10_000


def vocabulary_digest(tokenizer: Any) -> str:
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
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

    def describe(self) -> Lengths:
        rows = self.rows
        if len(rows) > _SAMPLE:
            rows = rows[np.argsort(rows["length"])[np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)]]
        return Lengths(
            total=len(self.rows),
            lengths=rows["length"].tolist(),
            floors=rows["floor"].tolist(),
            plain=rows["plain"].tolist(),
            trained_share=self._summary["trained"] / max(len(self.ids), 1),
            unrendered=self._summary["unrendered"],
            remarks=self._summary["remarks"],
        )

    def same_as(self, other: "Tokens") -> bool:
        step = 2**22
        return np.array_equal(self.rows, other.rows) and all(
            np.array_equal(ours[at : at + step], theirs[at : at + step])
            for ours, theirs in ((self.ids, other.ids), (self.kinds, other.kinds))
            for at in range(0, len(ours), step)
        )


class Examples:
    """Tokens seen through one cutoff."""

    def __init__(self, tokens: Tokens, cutoff: int) -> None:
        self._tokens, self._cutoff = tokens, cutoff
        self._layout = lay_out(tokens.rows["length"], tokens.rows["floor"], tokens.rows["plain"], cutoff)
        self.lengths = self._layout.lengths
        self.counts = Counts(
            examples=len(self), cut=self._layout.cut, skipped=self._layout.skipped, tokens=int(self.lengths.sum())
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        row = self._tokens.rows[self._layout.records[index]]
        start = row["start"] + self._layout.starts[index]
        span = slice(start, start + (self.lengths[index] if row["plain"] else row["length"]))
        kept = cut(Example(self._tokens.ids[span], self._tokens.kinds[span]), self._cutoff)
        return Example(np.array(kept.ids), np.array(kept.kinds))

    @property
    def conversations(self) -> np.ndarray:
        """For each example, which of the file's conversations it comes from, counted from 0."""
        return self._tokens.rows["of"][self._layout.records]

    def answer_bytes(self, tokenizer: Any) -> int:
        """The UTF-8 size of the answers' text, which unlike a count of tokens is the same for every tokenizer."""
        rows = self._tokens.rows[self._layout.records]
        whole = rows["plain"] | (rows["length"] <= self._cutoff)
        shortened = (self[index] for index in np.flatnonzero(~whole).tolist())
        return int(rows["bytes"][whole & (self._layout.starts == 0)].sum()) + sum(
            len(tokenizer.decode(example.ids[example.kinds == ANSWER]).encode()) for example in shortened
        )


def tokenize(file: DataFile, chat: Chat, tokenizer_digest: str, cache: Path, progress: Callable[[int], None]) -> Tokens:
    key = hashlib.sha256(f"{_FORMAT} {chat.rendering} {file.digest} {tokenizer_digest}".encode()).hexdigest()[:32]
    folder = cache / f"tokens-{key}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            _write(Path(file.path), chat, partial, progress)
            partial.rename(folder)
    return Tokens(folder)


def _chunks(
    path: Path, chat: Chat, unrendered: Counter[str], remarks: Counter[str], progress: Callable[[int], None]
) -> Iterator[list[tuple[Rendered, str | None, int]]]:
    chunk: list[tuple[Rendered, str | None, int]] = []
    characters = 0
    for done, conversation in enumerate(read_conversations(path), 1):
        try:
            texts = chat.render(conversation)
        except UnrenderableError as error:
            unrendered[str(error)] += 1
            continue
        remarks.update({remark for text in texts for remark in text.remarks})
        chunk += [(text, conversation.plain, done - 1) for text in texts]
        characters += sum(len(text.text) for text in texts)
        if characters > _CHUNK_CHARACTERS:
            yield chunk
            progress(done)
            chunk, characters = [], 0
    yield chunk


def _write(path: Path, chat: Chat, folder: Path, progress: Callable[[int], None]) -> None:
    unrendered: Counter[str] = Counter()
    remarks: Counter[str] = Counter()
    written = trained = 0
    row = np.zeros(1, _ROW)
    running_on = False
    with (
        (folder / "ids").open("wb") as ids_file,
        (folder / "kinds").open("wb") as kinds_file,
        (folder / "rows").open("wb") as rows_file,
    ):
        for chunk in _chunks(path, chat, unrendered, remarks, progress):
            for (text, plain, of), (ids, kinds) in zip(chunk, chat.tokenize([t for t, *_ in chunk]), strict=True):
                if not (kinds[0 if plain else 1 :] >= ANSWER).any():
                    unrendered["the chat template leaves no answer to train on"] += 1
                    continue
                if plain and running_on:
                    rows_file.seek(-_ROW.itemsize, 1)
                else:
                    if plain and (start := chat.document_start):
                        ids, kinds = np.insert(ids, 0, start), np.insert(kinds, 0, 0)
                    row[0] = written, 0, floor(kinds), bool(plain), 0, of
                row["length"] += len(ids)
                row["bytes"] += text.answer_bytes
                running_on = plain == "passage"
                rows_file.write(row.tobytes())
                ids_file.write(ids.data)
                kinds_file.write(kinds.tobytes())
                written += len(ids)
                trained += int((kinds >= ANSWER).sum())
    summary = {"trained": trained, "unrendered": unrendered, "remarks": remarks}
    (folder / "summary.json").write_text(json.dumps(summary), encoding="utf-8")
