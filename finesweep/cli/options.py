"""Arguments that several commands take, and `--json`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from engine.errors import FinesweepError

DEFAULT_STORE = Path("mlruns")

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A spec file.")]
Sweep = Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep's name, or its spec file.")]
StoreDir = Annotated[Path, typer.Option("--store", metavar="DIR", help="Where sweeps are kept.")]
TrackingUri = Annotated[
    str | None, typer.Option("--tracking", metavar="URI", help="Read the sweep from this MLflow server.")
]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Require = Annotated[
    list[str] | None, typer.Option(metavar="CONDITION", help="Exit with 3 unless this holds, such as 'f1>=0.8'.")
]
Hardware = Annotated[str | None, typer.Option(metavar="LABEL", help="Record this in place of the device's name.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="The device to use, such as cuda:1 or cpu.")]
TrialNumber = Annotated[int | None, typer.Option("--trial", metavar="N", help="This trial instead of the best.")]
Prompt = Annotated[str | None, typer.Option(help="The user's turn, with {column} for a column's text.")]
Response = Annotated[str | None, typer.Option(help="The answer to train on, as a column template.")]
Header = Annotated[str | None, typer.Option(metavar="A,B", help="Column names for a table that has none.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet to read, where a workbook has several.")]


def device_names(devices: str) -> list[str]:
    return [name.strip() for name in devices.split(",") if name.strip()]


def _print_json(value: object) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_result(function: Callable[..., object], as_json: bool) -> None:
    """Call a function of the API that has all of its arguments but `show`."""
    if not as_json:
        function(show=True)
        return
    try:
        _print_json(function(show=False))
    except FinesweepError as error:
        if error.result is not None:
            _print_json(error.result)
        raise
