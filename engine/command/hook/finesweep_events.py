"""How the hook and the worker talk to each other.

FINESWEEP_WATCH names a folder. Its `orders.json` says what to do, and each event is appended to its `events.jsonl`.
Other files there tell all ranks alike where the rungs are, when to save, and whether to go on past a rung.
"""

from __future__ import annotations

import functools
import json
import os
from contextlib import suppress
from typing import Any, Callable  # noqa: UP035  (it runs on Python 3.8)

WATCH = os.environ.get("FINESWEEP_WATCH", "")
OUTPUT = os.environ.get("FINESWEEP_OUTPUT", "")
_open = os.open  # before it is wrapped


def watch_file(name: str) -> str:
    return os.path.join(WATCH, name)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def orders() -> dict[str, Any]:
    with open(watch_file("orders.json"), encoding="utf-8") as file:
        return json.load(file)


def emit(kind: str, **fields: Any) -> None:
    """Append an event in a single write, so that the lines of several ranks do not interleave."""
    descriptor = _open(watch_file("events.jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(descriptor, (json.dumps({"kind": kind, **fields}) + "\n").encode())
    finally:
        os.close(descriptor)


def harmless(function: Callable[..., None]) -> Callable[..., None]:
    """Turn the function's exceptions into notices, since a fault of ours must not end the user's training."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> None:
        try:
            function(*arguments, **options)
        except Exception as error:
            with suppress(OSError):
                emit("notice", text=f"watching the Trainer failed in {function.__name__}: {type(error).__name__}")

    return call
