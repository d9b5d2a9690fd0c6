"""`evaluate`, `generate`, `predict` and `export`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import finesweep
from finesweep.cli import options

_DATA = "The file, folder or glob to score. The default is the held-out data."
_METRIC = "Such as f1, rouge_l or module:function. The default is the sweep's objectives."
_MINIMIZE = "Score this module:function, for which lower is better."


def evaluate(
    sweep: options.Sweep,
    data: Annotated[str | None, typer.Option(metavar="FILE", help=_DATA)] = None,
    top: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="Score the best K adapters, and rank them.")
    ] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_METRIC)] = None,
    minimize: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_MINIMIZE)] = None,
    require: options.Require = None,
    sheet: options.Sheet = None,
    trial: options.TrialNumber = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Score the best adapter and the base model on the whole of a file, or rank several adapters."""
    call = partial(
        finesweep.evaluate,
        sweep,
        data,
        store,
        metrics=list(dict.fromkeys([*(metric or ()), *(minimize or ())])),
        minimize=minimize or (),
        require=require or (),
        sheet=sheet,
        top=top,
        trial=trial,
        overrides=overrides or (),
        device=device,
        tracking=tracking,
    )
    options.print_result(call, as_json)


def generate(
    sweep: options.Sweep,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="It goes into the sweep's template.")] = None,
    field: Annotated[list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Fill a template's column.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="PROMPT is the whole turn, with no template or system prompt.")
    ] = False,
    trial: options.TrialNumber = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Answer a prompt with the base model and with the best adapter."""
    call = partial(
        finesweep.generate,
        sweep,
        prompt,
        store,
        fields=field or (),
        raw=raw,
        trial=trial,
        overrides=overrides or (),
        device=device,
        tracking=tracking,
    )
    options.print_result(call, as_json)


def predict(
    sweep: options.Sweep,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The rows to answer.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .jsonl or .csv file to write.")],
    sheet: options.Sheet = None,
    trial: options.TrialNumber = None,
    force: Annotated[bool, typer.Option("--force", help="Start anew, and replace what is in that file.")] = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Answer every row of a file with the best adapter, or go on with that."""
    finesweep.predict(
        sweep,
        file,
        out,
        store,
        sheet=sheet,
        trial=trial,
        force=force,
        overrides=overrides or (),
        device=device,
        tracking=tracking,
        show=True,
    )


def export(
    sweep: options.Sweep,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    trial: options.TrialNumber = None,
    merged: Annotated[bool, typer.Option("--merged", help="Write a full model, with the adapter merged in.")] = False,
    gguf: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Also write a GGUF file with llama.cpp: f16, q8_0 or q4_k_m.")
    ] = None,
    check_ollama: Annotated[bool, typer.Option("--check-ollama", help="Try the Modelfile in Ollama.")] = False,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Also add it to MLflow's registry.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export in that folder.")] = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Write the best adapter, once it has been reloaded and its loss checked."""
    finesweep.export(
        sweep,
        out,
        store,
        trial=trial,
        merged=merged,
        gguf=gguf,
        check_ollama=check_ollama,
        register=register,
        force=force,
        overrides=overrides or (),
        device=device,
        tracking=tracking,
        show=True,
    )
