"""Knowing a file by its content."""

import hashlib
from functools import lru_cache
from pathlib import Path

_WHOLE_FILE_BYTES = 32 * 2**20
_SAMPLES, _SAMPLE_BYTES = 512, 2**14


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def quick_digest(path: Path) -> bytes:
    """Large weights are sampled throughout: training changes nearly every byte of a tensor."""
    found = path.stat()
    if found.st_size <= _WHOLE_FILE_BYTES:
        return bytes.fromhex(file_digest(path))
    return _sampled(path, found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns)


@lru_cache(maxsize=1024)
def _sampled(path: Path, size: int, *stamp: int) -> bytes:
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(index * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
