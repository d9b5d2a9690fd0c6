"""`init`, `data`, `plan` and `doctor`."""

import io
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import finesweep
from engine.errors import UnclearColumnsError
from finesweep.cli import options

_NO_PROMPT = "none"


def init(
    out: Annotated[Path, typer.Option(metavar="SPEC", help="The spec to write.")],
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="A data file, folder or glob.")] = None,
    command: Annotated[
        str | None, typer.Option(metavar="LINE", help="The training command that you run today.")
    ] = None,
    from_llamafactory: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A training YAML, or a script with the command. It is not run.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A Hub id or a folder. The default suits this machine.")] = None,
    prompt: options.Prompt = None,
    response: options.Response = None,
    encoding: Annotated[str | None, typer.Option(help="The data's encoding, if it is not UTF-8.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace SPEC if it exists.")] = False,
    header: options.Header = None,
    sheet: options.Sheet = None,
) -> None:
    """Write a starter spec, from a data file, your own training command or a LLaMA-Factory config."""
    write = partial(
        finesweep.init,
        out,
        data=data,
        command=command,
        from_llamafactory=from_llamafactory,
        model=model,
        encoding=encoding,
        header=header.split(",") if header else None,
        sheet=sheet,
        force=force,
        show=True,
    )
    try:
        write(prompt=prompt, response=response)
    except UnclearColumnsError as error:
        if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
            raise
        offer = cast(dict[str, Any], error.result)
        print(f"The columns of {data} do not say what to train on:", *offer["shown"], sep="\n")
        print("Answer with a column's name, or with text that has {column} in it. Enter takes the guess.")
        response = _ask_template("Which is the answer to train on?", offer["response"], offer["columns"])
        others = " ".join(part for part in re.findall(r"\{[^{}]*\}", offer["prompt"]) if part not in response)
        prompt = _ask_template(f"Which is the prompt? For plain documents, say {_NO_PROMPT}.", others, offer["columns"])
        write(prompt=None if prompt == _NO_PROMPT else prompt, response=response)


def _ask_template(question: str, guess: str, columns: list[str]) -> str:
    by_name = {column.strip().casefold(): column for column in columns}
    while True:
        answer = typer.prompt(question, default=guess or None).strip()
        if answer.casefold() in by_name:
            return f"{{{by_name[answer.casefold()]}}}"
        if "{" in answer or (answer == _NO_PROMPT and _NO_PROMPT in question):
            return answer
        print(f"There is no column {answer!r}.")


def data(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A data file, folder or glob.")],
    prompt: options.Prompt = None,
    response: options.Response = None,
    system: Annotated[str | None, typer.Option(help="The system prompt, as a column template.")] = None,
    encoding: Annotated[str, typer.Option(help="The file's encoding.")] = "utf-8",
    header: options.Header = None,
    sheet: options.Sheet = None,
    keep_bad: Annotated[bool, typer.Option("--keep-bad", help="Also the answers marked bad, as for kto.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print each example in this model's chat template.")
    ] = None,
    overrides: options.Overrides = None,
) -> None:
    """Print a data file as it is read: one line of JSON for each record, or with --model for each example."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")  # JSON lines are so, whatever the terminal's settings
    try:
        finesweep.data(
            file,
            prompt=prompt,
            response=response,
            system=system,
            encoding=encoding,
            header=header.split(",") if header else None,
            sheet=sheet,
            keep_bad=keep_bad,
            model=model,
            overrides=overrides or (),
            show=True,
        )
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def plan(
    spec: options.SpecFile,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Plan for a CUDA GPU of this size.")] = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Check a spec and its data, and predict memory and time. Trains nothing, and needs no weights."""
    call = partial(finesweep.plan, spec, store, memory=memory, overrides=overrides or (), device=device)
    options.print_result(call, as_json)


def doctor(
    spec: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="Try this spec's model.")] = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    devices: Annotated[str, typer.Option(metavar="LIST", help="Such as cuda:0,cpu. The default is all.")] = "",
) -> None:
    """Find out what this machine can train, by training a few steps."""
    call = partial(finesweep.doctor, spec, overrides=overrides or (), devices=options.device_names(devices))
    options.print_result(call, as_json)
