"""A running sweep's line to MLflow."""

import contextlib
from collections.abc import Iterator

from engine.errors import InputError
from orchestrator.report.progress import Progress
from orchestrator.tracking.connection import Tracking, is_refusal
from orchestrator.tracking.writer import Writer

_OUTAGE_PATIENCE_SECONDS = 120
_INTERRUPT_PATIENCE_SECONDS = 4


def try_server(tracking: Tracking, name: str) -> None:
    """Wrong credentials are bad input. A server that is down is only an outage."""
    if tracking.address:
        try:
            tracking.client.get_experiment_by_name(name)
        except Exception as error:
            if is_refusal(error) or isinstance(error, ImportError):
                raise InputError(tracking.explain(error)) from None


@contextlib.contextmanager
def writing(tracking: Tracking, name: str, tags: dict[str, str], progress: Progress) -> Iterator[Writer]:
    writer, sent = Writer(tracking, name, tags, progress.note), False
    try:
        yield writer
        progress.status("Writing to MLflow")
        sent = writer.close(_OUTAGE_PATIENCE_SECONDS if tracking.address else 0)
    finally:
        progress.status(None)
        if not (sent or writer.abandon(_INTERRUPT_PATIENCE_SECONDS)):
            progress.note("Some results have not reached MLflow yet. The same command, run again, sends them.")
