"""A trial's journal, one event a line. MLflow is told from it, and a lost ledger is rebuilt from it."""

import re
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.protocol import Value


class Event(Value):
    time: int
    step: int = 0
    metrics: dict[str, float] = {}
    params: dict[str, str] = {}
    tags: dict[str, str] = {}
    status: str | None = None
    folder: str | None = None
    """A folder of artifacts that has changed since the run ended."""


def metric_key(name: str) -> str:
    """Return a key that MLflow takes. It refuses a whole batch for one that it does not."""
    key = name.replace(":", ".")  # MLflow refuses a colon on some systems
    is_path = all(part not in ("", ".") and not part.startswith("..") for part in key.split("/"))
    if is_path and re.fullmatch(r"[/\w.\- ]{1,250}", key):
        return key
    plain = re.sub(r"[^\w-]+", "_", key)
    return f"{plain[:200]}-{zlib.crc32(name.encode(errors='replace')):08x}"


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def events(self, offset: int = 0) -> Iterator[tuple[Event, int]]:
        """Yield each whole event from this offset on, with the offset that follows it."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if line.endswith(b"\n"):
                    offset += len(line)
                    yield Event.model_validate_json(line), offset

    def repair(self) -> list[Event]:
        """Drop the half line that a killed writer may have left, and return the events."""
        found = list(self.events())
        with self.path.open("ab") as file:
            file.truncate(found[-1][1] if found else 0)
        return [event for event, _ in found]

    def append(self, **fields: Any) -> None:
        event = Event(time=int(time.time() * 1000), **fields)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{event.model_dump_json(exclude_defaults=True)}\n")
