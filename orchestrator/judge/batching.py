"""Jobs that work in batches, with smaller ones if memory runs out."""

from collections.abc import Callable
from typing import TypeVar

from engine import protocol
from orchestrator.workers.interface import OutOfMemoryError, Worker

R = TypeVar("R", bound=protocol.Result)


def ask_in_batches(
    worker: Worker, job: Callable[[int], protocol.Message], kind: type[R], listen: Callable[[protocol.Message], None]
) -> R:
    """`job` is given the size of a batch."""
    size = 64 if worker.ready().backend == "cuda" else 16
    while True:
        try:
            return worker.ask(job(size), kind, listen=listen)
        except OutOfMemoryError:
            if not (size := size // 4):
                raise
