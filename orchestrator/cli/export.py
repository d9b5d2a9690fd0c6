"""`finesweep export`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    number: options.TrialNumber = None,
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
    from orchestrator.export.exporting import Request, export
    from orchestrator.report.progress import Progress
    from orchestrator.report.ranking import show_ranking
    from orchestrator.report.text import make_console, say
    from orchestrator.store.records import pareto_front
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    console, stored = make_console(), StoredSweep(sweep, Store(store), tracking)
    if number is None and len(stored.objectives) > 1 and (front := pareto_front(stored.trials, stored.objectives)):
        say(console, f"Taking the best on {stored.objectives[0].name}. --trial picks another from the Pareto front:")
        show_ranking(console, front, stored.objectives)
    with Progress(console) as progress:
        request = Request(out, number, merged, gguf, check_ollama, register, force, overrides or (), device)
        export(stored, request, progress)
