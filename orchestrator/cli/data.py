"""`finesweep data`: prints a file as it is read."""

import os
import sys
from typing import Annotated

import typer

from orchestrator.cli.options import Overrides


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A data file, folder or glob.")],
    prompt: Annotated[str | None, typer.Option(help="The user's turn, with {column} for a column's text.")] = None,
    response: Annotated[str | None, typer.Option(help="The answer to train on, as a template.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt, as a template.")] = None,
    encoding: Annotated[str, typer.Option(help="The file's encoding.")] = "utf-8",
    header: Annotated[str | None, typer.Option(metavar="A,B", help="Column names for a table that has none.")] = None,
    keep_bad: Annotated[bool, typer.Option("--keep-bad", help="Also the answers marked bad, as for kto.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print each example in this model's chat template.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Print a data file as it is read: one line of JSON for each record, or with --model for each example."""
    from engine.config import DataConfig, FileSource
    from engine.data.readers.records import Tally
    from engine.data.sources import read_sources
    from engine.errors import InputError

    source = FileSource(path=file, header=tuple(header.split(",")) if header else None)
    config = DataConfig(train=source, prompt=prompt, response=response, system=system, encoding=encoding)
    tally = Tally()
    conversations, notices = read_sources(config, tally=tally, keep_bad=keep_bad), list[str]()
    if model is not None:
        from orchestrator.checks.rendered import model_named, rendered_lines

        lines = rendered_lines(conversations, model_named(model, overrides or []), notices)
    elif overrides:
        raise InputError("--set changes a model's chat template, so it needs --model")
    else:
        lines = (f"{conversation.to_json()}\n".encode() for conversation in conversations)
    try:
        # JSON lines are UTF-8 with LF, whatever the terminal's settings.
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    for notice in [*tally.notices(), *notices]:
        print(notice, file=sys.stderr)
