"""A file or folder as named pieces, to cross between machines."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

CHUNK_BYTES = 4 * 2**20
_REMEMBERED_BYTES = 32 * 2**20


def sizes(path: Path) -> dict[str, int]:
    """By name inside the folder; a lone file is called `.`. Hidden files, such as a model's `.git`, are left out."""
    if not path.is_dir():
        return {".": path.stat().st_size}
    names = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return {name.as_posix(): (path / name).stat().st_size for name in shown}


def chunks(listed: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """Each chunk's file and offset. An empty file has one."""
    return ((name, offset) for name, size in listed.items() for offset in range(0, size or 1, CHUNK_BYTES))


def read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def write_chunk(path: Path, offset: int, chunk: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if offset else "wb") as file:
        file.write(chunk)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@lru_cache(maxsize=1024)
def _remembered_hash(path: Path, *stamp: int) -> bytes:
    return _hash(path)


def digest(path: Path) -> str:
    """Of the names and the content. Large files are read again only when they have changed."""
    whole = hashlib.sha256(repr(path.name).encode())
    for name, size in sizes(path).items():
        file = path / name
        found = file.stat()
        stamp = size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        whole.update(repr(name).encode())
        whole.update(_remembered_hash(file, *stamp) if size > _REMEMBERED_BYTES else _hash(file))
    return whole.hexdigest()[:32]
