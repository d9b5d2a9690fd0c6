"""Local workers for a command that is not a sweep, and leaves nothing behind."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.workers.local import LocalPool


@contextmanager
def temporary_pool(
    devices: Sequence[str], cache: Path | None = None, near: Path | None = None
) -> Iterator[tuple[LocalPool, Path]]:
    """The pool, and a temporary folder inside `near` or the system's own."""
    with TemporaryDirectory(prefix=".finesweep-", dir=near) as name:
        folder = Path(name).absolute()
        with LocalPool(devices, folder, cache or folder / "cache") as pool:
            yield pool, folder
