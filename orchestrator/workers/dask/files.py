"""A file or folder as named pieces, to cross between machines."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from engine.files import quick_digest

CHUNK_BYTES = 4 * 2**20


def sizes(path: Path) -> dict[str, int]:
    """Return the sizes by name inside the folder; a lone file is called `.`.

    Hidden files, such as a model's `.git`, are left out.
    """
    if not path.is_dir():
        return {".": path.stat().st_size}
    names = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return {name.as_posix(): (path / name).stat().st_size for name in shown}


def chunks(listed: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """Return each chunk's file and offset. An empty file has one."""
    return ((name, offset) for name, size in listed.items() for offset in range(0, size or 1, CHUNK_BYTES))


def read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def write_chunk(path: Path, offset: int, chunk: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if offset else "wb") as file:
        file.write(chunk)


def digest(path: Path) -> str:
    """Return a digest of the names and the content."""
    parts = (repr(name).encode() + quick_digest(path / name) for name in sizes(path))
    return hashlib.sha256(repr(path.name).encode() + b"".join(parts)).hexdigest()[:32]
