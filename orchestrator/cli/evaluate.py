"""`finesweep evaluate`."""

from typing import Annotated

import typer

from orchestrator.cli import options

_METRIC = "Such as f1, rouge_l or module:function. The default is the sweep's objectives."


def command(
    sweep: options.Sweep,
    data: Annotated[str, typer.Option(metavar="FILE", help="The file, folder or glob to score.")],
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_METRIC)] = None,
    number: options.TrialNumber = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Score the best adapter and the base model on the whole of a file."""
    from orchestrator.report.judgements import show_judgement
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console, print_json
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.use.evaluation import evaluate

    stored = StoredSweep(sweep, Store(store), tracking)
    with Progress(make_console(stderr=True)) as progress:
        judgement = evaluate(stored, data, metric or (), number, overrides or (), device, progress)
    if as_json:
        print_json(judgement.public())
    else:
        show_judgement(make_console(), judgement)
