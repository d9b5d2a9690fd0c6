"""Which examples are the same example: for the split, for overlap notices and for intervals.

Two are the same if their prompts differ only in case and spacing, or if they share a cell in `data.group_by`. A prompt
is all that comes before the first answer. Where many conversations open alike, their later turns count too.
"""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.data.conversation import Conversation, Turn
from engine.data.readers.records import fold
from engine.units import counted

Keys = NDArray[np.uint64]
"""Eight bytes for each example."""
Mask = NDArray[np.bool_]
Origins = NDArray[np.void]
ORIGIN = np.dtype([("row", np.uint64), ("cell", np.uint64), ("column_and_cell", np.uint64)])
"""What an example's record shows and its conversation does not. See `origin_of`."""

HELD_OUT_CAP = 256
USUAL_SHARE = 0.1
_FEW = 4


@dataclass(frozen=True)
class GroupedFile:
    """A file of conversations, and the file with each one's `ORIGIN`."""

    path: Path
    origins: Path | None = None

    def origin_keys(self) -> Origins:
        if self.origins:
            return np.fromfile(self.origins, ORIGIN)
        return np.zeros(sum(1 for _ in lines_of(self.path)), ORIGIN)

    def cell_keys(self) -> Keys:
        """Return a key for each line, which is 0 where it has no cell."""
        return self.origin_keys()["cell"]


def key_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def origin_of(conversation: Conversation, group_by: str | None) -> tuple[int, int, int]:
    """Return the keys of its whole record, of its cell in `group_by` or else 0, and of that cell in that column.

    Running text is its own record.
    """
    record = conversation.record or {"text": conversation.messages[-1]["content"]}
    row = key_of(ascii(sorted((name, str(value).strip()) for name, value in record.items())))
    if not (group_by and conversation.group):
        return row, 0, 0
    cell = f"cell\0{fold(conversation.group)}"
    return row, key_of(cell), key_of(f"{cell}\0{fold(group_by)}")


def prompt_keys(messages: list[Turn], seed: int = 0, normalize: Callable[[str], str] = str.strip) -> Iterator[int]:
    """Yield the key of all that comes before the first answer to a user, or with no user, of the whole text.

    Then yield one for each later turn of the user, which also covers the earlier ones.
    """
    texts = []
    asked = False
    turns = iter(messages)
    for message in turns:
        if asked and message["role"] == "assistant":
            break
        asked |= message["role"] == "user"
        texts.append(normalize(message["content"]))
    key = key_of("\0".join([str(seed), *texts]))
    yield key
    for message in turns:
        if message["role"] == "user":
            key = key_of(f"{key}\0{normalize(message['content'])}")
            yield key


def folded_keys(messages: list[Turn], with_system: bool) -> Iterator[int]:
    """Yield the `prompt_keys` that are equal for the same prompts."""
    turns = [message for message in messages if with_system or message["role"] != "system"]
    return prompt_keys(turns, normalize=fold)


def same_prompts(files: Sequence[Path], share: float = USUAL_SHARE, with_system: bool = True) -> Keys:
    """Return a key for each line of these files, which is equal for the same prompt."""
    keys_of = partial(folded_keys, with_system=with_system)
    openings = array("Q")
    goes_on = False
    for line in chain.from_iterable(map(lines_of, files)):
        keys = keys_of(json.loads(line)["messages"])
        openings.append(next(keys))
        goes_on = goes_on or next(keys, None) is not None
    found = np.array(openings, np.uint64)
    return past_openings(found, files, share, keys_of) if goes_on else found


def past_openings(
    keys: Keys, files: Sequence[Path], share: float, keys_of: Callable[[list[Turn]], Iterator[int]]
) -> Keys:
    """Return `keys`, with those of chats that open with a mere greeting replaced by the key of a later prompt.

    `keys` are those of the first prompts in `files`. An opening counts as a greeting if more examples have it than
    could be held out. Chats that never diverge keep their key.
    """
    most = min(max(round(max(share, USUAL_SHARE) * len(keys)), _FEW), HELD_OUT_CAP, len(keys) - 1)
    groups, sizes = np.unique(keys, return_counts=True)
    crowded = np.isin(keys, groups[sizes > most])
    if not crowded.any():
        return keys
    prompts = {}
    keys = keys.copy()
    for row, line in enumerate(chain.from_iterable(map(lines_of, files))):
        if crowded[row]:
            prompts[row] = array("Q", keys_of(json.loads(line)["messages"]))
    waiting = [(list(prompts), 0)]
    while waiting:
        rows, depth = waiting.pop()
        if len(rows) <= most or all(len(prompts[row]) <= depth for row in rows):
            continue
        parts: dict[int, list[int]] = {}
        for row in rows:
            parts.setdefault(prompts[row][min(depth, len(prompts[row]) - 1)], []).append(row)
        for key, part in parts.items():
            if len(parts) > 1:
                keys[part] = key
            waiting.append((part, depth + 1))
    return keys


def group_numbers(prompts: Keys, cells: Keys, share: float = USUAL_SHARE) -> NDArray[np.intp]:
    """Return a number for each example, which is equal for those that a prompt or a cell links.

    Common prompts can link nearly all cells. If that leaves less than `share` of the examples apart, cells alone count.
    """
    own = np.where(cells == 0, prompts, cells)
    if cells.any():
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        nodes, ends = np.unique(np.concatenate([prompts, own]), return_inverse=True)
        of_prompts, of_cells = np.split(ends, 2)
        links = coo_array((np.ones(len(own)), (of_prompts, of_cells)), shape=(len(nodes), len(nodes)))
        linked = connected_components(links, directed=False)[1][of_prompts].astype(np.intp)
        if np.bincount(linked).max() <= (1 - share) * len(linked):
            return linked
    return np.unique(own, return_inverse=True)[1]


@dataclass(frozen=True)
class Overlap:
    """How many of a file's `total` examples were also trained on: by their prompt, by their cell, and in all."""

    total: int
    prompts: int
    cells: int
    inherited: int
    """How many of the remaining examples `adapter.init_from` was trained on."""
    either: int

    def notices(self, name: str, trained: str, group_by: str | None) -> list[str]:
        of_all = f"of {counted(self.total, 'example')}"
        facts = []
        if self.prompts:
            facts.append(f"the prompt of {self.prompts:,} {of_all} is also trained on")
        if self.cells:
            facts.append(f"the {group_by!r} of {self.cells:,} {of_all} is in both")
        found = [f"{name} overlaps {trained}: {fact}, so its scores look better than they are" for fact in facts]
        return found + self.inherited_notices(name)

    def inherited_notices(self, name: str) -> list[str]:
        if not self.inherited:
            return []
        return [
            f"adapter.init_from was trained on {self.inherited:,} of {counted(self.total, 'example')} in {name}, "
            "so its scores look better than they are"
        ]


def find_overlap(
    trained: GroupedFile, scored: GroupedFile, with_system: bool, inherited: Mask | None = None
) -> Overlap:
    """Count the scored examples that were also trained on.

    Pass `with_system=False` if all of training has one system prompt, which then tells no example from another.
    `inherited` marks the scored examples that `adapter.init_from` was trained on.
    """
    trained_cells = trained.cell_keys()
    cells = scored.cell_keys()
    keys = same_prompts([trained.path, scored.path], with_system=with_system)
    trained_prompts, prompts = np.split(keys, [len(trained_cells)])
    by_prompt = np.isin(prompts, trained_prompts)
    by_cell = np.isin(cells, trained_cells) & (cells != 0)
    own = by_prompt | by_cell
    either = own if inherited is None else own | inherited
    return Overlap(
        total=len(cells),
        prompts=int(by_prompt.sum()),
        cells=int(by_cell.sum()),
        inherited=int((either & ~own).sum()),
        either=int(either.sum()),
    )


def lines_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file
