"""The `finesweep` command. It parses arguments, calls the function of the same name, and prints."""

import io
import signal
import sys
import traceback
from types import FrameType

import typer

from engine.errors import DiskFullError, FinesweepError
from finesweep.cli import inference, preparing, results, running
from orchestrator.base.hosting import own_this_process

COMMANDS = (
    preparing.init,
    preparing.data,
    preparing.plan,
    preparing.doctor,
    running.run,
    running.stop,
    running.add,
    results.trials,
    results.best,
    results.ui,
    results.report,
    inference.evaluate,
    inference.generate,
    inference.predict,
    running.final,
    inference.export,
    running.replay,
    results.compare,
    results.diagnose,
    running.clean,
)

app = typer.Typer(
    help="Sweep LoRA settings. Get back the best adapter, and the reason for every trial that failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in COMMANDS:
    app.command()(_command)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _as_message(error: Exception) -> FinesweepError | None:
    """Return the error as one that needs no traceback, if it is one. A full disk can come wrapped by any library."""
    from engine.failures.signatures import match_error

    if isinstance(error, FinesweepError):
        return error
    finding = match_error("".join(traceback.format_exception(error)))
    if finding and finding.mode == "disk_full":
        return DiskFullError(finding.evidence)
    if isinstance(error, OSError):
        return FinesweepError(str(error))
    return None


def main() -> None:
    own_this_process()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character still gets the rest
    try:
        app(prog_name="finesweep")
    except Exception as error:
        message = _as_message(error)
        if not message:
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(message.exit_status)
