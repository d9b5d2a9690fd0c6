"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.spec import pasting

DEFAULT_STORE, command_line = pasting.DEFAULT_STORE, pasting.command_line

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A spec file.")]
Sweep = Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep's name, or its spec file.")]
StoreDir = Annotated[Path, typer.Option("--store", metavar="DIR", help="Where sweeps are kept.")]
TrackingUri = Annotated[
    str | None, typer.Option("--tracking", metavar="URI", help="Read the sweep from this MLflow server.")
]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Hardware = Annotated[str | None, typer.Option(metavar="LABEL", help="Record this in place of the device's name.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="The device to use, such as cuda:1 or cpu.")]
TrialNumber = Annotated[int | None, typer.Option("--trial", metavar="N", help="This trial instead of the best.")]


def device_names(devices: str) -> list[str]:
    return [name.strip() for name in devices.split(",") if name.strip()]
