"""`finesweep data`: prints a file as it is read."""

import os
import sys
from typing import Annotated

import typer


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A data file, folder or glob.")],
    prompt: Annotated[str | None, typer.Option(help="The user's turn, with {column} for a column's text.")] = None,
    response: Annotated[str | None, typer.Option(help="The answer to train on, as a template.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt, as a template.")] = None,
    encoding: Annotated[str, typer.Option(help="The file's encoding.")] = "utf-8",
) -> None:
    """Print a data file as it is read: one line of JSON for each record."""
    from engine.config import DataConfig
    from engine.data.readers.records import Tally
    from engine.data.sources import read_sources

    config = DataConfig(train=file, prompt=prompt, response=response, system=system, encoding=encoding)
    tally = Tally()
    try:
        for conversation in read_sources(config, tally=tally):
            # JSON lines are UTF-8 with LF, whatever the terminal's settings.
            sys.stdout.buffer.write(f"{conversation.to_json()}\n".encode())
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    for notice in tally.notices():
        print(notice, file=sys.stderr)
