"""An adapter's `Seen` for an export, in a form that only someone who has its training data can read.

Plain keys would let anyone test a guess, such as a customer's name in a known prompt. So they are encrypted with a
secret, and the export has many locks that each give the secret for four whole records. The four are neighbours in the
order of their keys, which lets the owner of the data find some in a file that has since grown, shrunk or been sorted.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from engine.data.groups import Keys
from engine.data.seen import Seen

_RECORDS_OF_A_LOCK = 4
_MOST_LOCKS = 256
_LOCK_BYTES = 64
_SECRET_BYTES = 32
# New records fall between the four, and before them. These bound the search, which then takes under a second.
_MOST_NEIGHBOURS = 8
_MOST_RECORDS_TRIED = 4096


def sealed(seen: Seen) -> bytes:
    """Return the count of locks, the locks, and the encrypted keys."""
    plain = seen.to_bytes()
    secret = hashlib.sha256(plain).digest()
    rows = seen.rows[: _MOST_LOCKS + _RECORDS_OF_A_LOCK - 1].tolist()
    locks = []
    for start in range(len(rows) - _RECORDS_OF_A_LOCK + 1):
        label, pad = _label_and_pad(rows[start : start + _RECORDS_OF_A_LOCK])
        locks.append(label + _xor(secret, pad))
    return len(locks).to_bytes(2) + b"".join(locks) + _xor(plain, hashlib.shake_256(secret).digest(len(plain)))


def unsealed(stored: bytes, rows: Sequence[Keys]) -> Seen | None:
    """Return None if the records with these keys open no lock, or the file is damaged."""
    end = 2 + int.from_bytes(stored[:2]) * _LOCK_BYTES
    locks = (stored[start : start + _LOCK_BYTES] for start in range(2, end, _LOCK_BYTES))
    by_label = {lock[:-_SECRET_BYTES]: lock[-_SECRET_BYTES:] for lock in locks}
    encrypted = stored[end:]
    for label, pad in map(_label_and_pad, _neighbours(np.unique(np.concatenate(rows)))):
        if label in by_label:
            secret = _xor(by_label[label], pad)
            plain = _xor(encrypted, hashlib.shake_256(secret).digest(len(encrypted)))
            return Seen.from_bytes(plain) if hashlib.sha256(plain).digest() == secret else None
    return None


def _neighbours(rows: Keys) -> Iterator[list[int]]:
    keys = rows[:_MOST_RECORDS_TRIED].tolist()
    for at, first in enumerate(keys):
        for others in combinations(keys[at + 1 : at + 1 + _MOST_NEIGHBOURS], _RECORDS_OF_A_LOCK - 1):
            yield [first, *others]


def _label_and_pad(rows: Sequence[int]) -> tuple[bytes, bytes]:
    digest = hashlib.blake2b(b"".join(row.to_bytes(8) for row in rows), digest_size=_LOCK_BYTES).digest()
    return digest[:-_SECRET_BYTES], digest[-_SECRET_BYTES:]


def _xor(first: bytes, second: bytes) -> bytes:
    return (np.frombuffer(first, np.uint8) ^ np.frombuffer(second, np.uint8)).tobytes()
