"""What an adapter was trained on, as keys that hold no text. A sweep that continues it holds out none of that."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import Self

import numpy as np

from engine.data.conversation import read_conversations
from engine.data.groups import GroupedFile, Keys, Mask, folded_keys, lines_of, same_prompts
from engine.files import written_aside

_STORED_KEY = np.dtype("<u8")


def _no_keys() -> Keys:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Seen:
    """Both arrays are sorted. `Seen()` is what a new adapter has seen."""

    rows: Keys = field(default_factory=_no_keys)
    """The keys of whole records, which are the same under any column template."""
    groups: Keys = field(default_factory=_no_keys)
    """The keys of prompts, and of cells in `data.group_by`."""
    is_complete: bool = True
    """False if the adapter, or one that it continues, was also trained on data that is not known."""

    @classmethod
    def of(cls, file: GroupedFile) -> Self:
        origins = file.origin_keys()
        system_prompts = {hash(one.system_prompt) for one in read_conversations(file.path, keep_bad=True)}
        chains = _telling_keys(file.path, with_system=len(system_prompts) > 1)
        prompts = np.fromiter((key for chain in chains for key in chain), np.uint64)
        return cls(rows=_distinct(origins["row"]), groups=_distinct(prompts, origins["column_and_cell"]))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(
            rows=_distinct(self.rows, other.rows),
            groups=_distinct(self.groups, other.groups),
            is_complete=self.is_complete and other.is_complete,
        )

    @property
    def is_empty(self) -> bool:
        return not (len(self.rows) or len(self.groups))

    def among(self, file: GroupedFile) -> Mask:
        """Return for each example of the file whether it is the same as one that was seen."""
        origins = file.origin_keys()
        found = np.isin(origins["row"], self.rows) | np.isin(origins["column_and_cell"], self.groups)
        if self.is_empty:
            return found
        groups = set(self.groups.tolist())
        for with_system in (False, True):  # the keys do not show which way they were made
            chains = _telling_keys(file.path, with_system)
            found |= np.fromiter((not groups.isdisjoint(chain) for chain in chains), bool)
        return found

    def to_bytes(self) -> bytes:
        header = np.array([self.is_complete, len(self.rows)], np.uint64)
        return np.concatenate([header, self.rows, self.groups]).astype(_STORED_KEY).tobytes()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        keys = np.frombuffer(stored, _STORED_KEY)
        is_complete, row_count = keys[:2].tolist()
        rows, groups = np.split(keys[2:], [row_count])
        return cls(rows=rows, groups=groups, is_complete=bool(is_complete))

    def save(self, path: Path) -> None:
        with written_aside(path) as partial:
            partial.write_bytes(self.to_bytes())


UNKNOWN = Seen(is_complete=False)


def _distinct(*parts: Keys) -> Keys:
    keys = np.unique(np.concatenate(parts))
    return keys[keys != 0]


def _telling_keys(path: Path, with_system: bool) -> Iterator[list[int]]:
    """Yield for each conversation the keys of its prompts, from the first that is no greeting.

    A greeting in one file may be rare in another, so two files can only be compared on all of these.
    """
    firsts = same_prompts([path], with_system=with_system).tolist()
    for line, first in zip(lines_of(path), firsts, strict=True):
        yield list(dropwhile(first.__ne__, folded_keys(json.loads(line)["messages"], with_system)))
