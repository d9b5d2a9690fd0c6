"""Knowing a file by its content, and writing one so that it appears whole or not at all."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

_WHOLE_FILE_BYTES = 32 * 2**20
_SAMPLES = 512
_SAMPLE_BYTES = 2**14


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def quick_digest(path: Path) -> bytes:
    """Return a digest of the file, or of samples from throughout a large one.

    Samples are enough for weights, since training changes nearly every byte of a tensor.
    """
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


def remove(path: Path) -> None:
    """Remove this file or folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which then takes the name `path`. It allows one writer at a time."""
    partial = path.with_name(f".{path.name}.partial")
    remove(partial)  # a killed writer left it
    try:
        yield partial
        partial.replace(path)
    finally:
        remove(partial)


def write_whole(path: Path, text: str) -> None:
    with written_aside(path) as partial:
        partial.write_text(text, encoding="utf-8")
