"""Which examples must stay on one side of a split. Each gets a key of eight bytes, and equal keys stay together."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.data.conversation import Turn

Keys = NDArray[np.uint64]


def key_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def prompt_keys(messages: list[Turn], seed: int) -> Iterator[int]:
    """First that of all that comes before the first answer to a user, or with no user, of the whole text.

    Then one for each later turn of the user, which also covers the earlier ones.
    """
    texts, asked, turns = [], False, iter(messages)
    for message in turns:
        if asked and message["role"] == "assistant":
            break
        asked |= message["role"] == "user"
        texts.append(message["content"].strip())
    yield (key := key_of("\0".join([str(seed), *texts])))
    for message in turns:
        if message["role"] == "user":
            yield (key := key_of(f"{key}\0{message['content'].strip()}"))


def past_openings(keys: Keys, files: Sequence[Path], most: int, seed: int) -> Keys:
    """The first prompts' `keys` of the lines of `files`, but with later prompts where over `most` open alike.

    An opening that common is a greeting. Conversations that never part keep their key.
    """
    groups, sizes = np.unique(keys, return_counts=True)
    crowded = np.isin(keys, groups[sizes > most])
    if not crowded.any():
        return keys
    prompts, keys = {}, keys.copy()
    for row, line in enumerate(chain.from_iterable(map(_lines, files))):
        if crowded[row]:
            prompts[row] = array("Q", prompt_keys(json.loads(line)["messages"], seed))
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


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file
