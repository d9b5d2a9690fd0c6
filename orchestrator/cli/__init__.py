"""The `finesweep` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import importlib
import io
import signal
import sys
import traceback
from types import FrameType

import typer

from engine.errors import FinesweepError
from orchestrator.hosting import own_this_process

COMMANDS = (
    *("init", "data", "plan", "doctor", "run", "trials", "best", "ui", "report"),
    *("evaluate", "generate", "predict", "final", "export", "replay", "compare", "diagnose", "clean"),
)

app = typer.Typer(
    help="Sweep LoRA settings. Get back the best adapter, and the reason for every trial that failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in COMMANDS:
    app.command(_name)(importlib.import_module(f"{__name__}.{_name}").command)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _as_message(error: Exception) -> FinesweepError | None:
    """A full disk can surface anywhere, wrapped by any library."""
    from engine.errors import DiskFullError
    from engine.failures.signatures import match_error

    if isinstance(error, FinesweepError):
        return error
    finding = match_error("".join(traceback.format_exception(error)))
    if finding and finding.mode == "disk_full":
        return DiskFullError(finding.evidence)
    return FinesweepError(str(error)) if isinstance(error, OSError) else None


def main() -> None:
    own_this_process()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character still gets the rest
    try:
        app()
    except Exception as error:
        if not (message := _as_message(error)):
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(message.exit_status)
