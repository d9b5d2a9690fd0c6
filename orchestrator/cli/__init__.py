"""The `finesweep` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import importlib.util
import sys

import typer

from engine.errors import FinesweepError

COMMANDS = ("init", "plan", "run", "trials", "export", "ui", "data", "diagnose", "doctor")

app = typer.Typer(
    help="Sweep LoRA settings. Get back the best adapter, and the reason for every trial that failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name in COMMANDS:
    if importlib.util.find_spec(f"{__name__}.{_name}"):
        app.command(_name)(importlib.import_module(f"{__name__}.{_name}").command)


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    try:
        app()
    except FinesweepError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
