"""`finesweep plan`."""

from typing import Annotated

import typer

from engine.errors import InputError
from engine.units import parse_bytes
from orchestrator.cli import options


def command(
    spec_file: options.SpecFile,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Plan for a CUDA card of this size.")] = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
) -> None:
    """Check a spec and its data, and predict memory and time. Trains nothing, and needs no weights."""
    from orchestrator.checks.plan import forecast, imagined_card
    from orchestrator.report.forecast import show_forecast
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console, print_json
    from orchestrator.search.objectives import load_metrics
    from orchestrator.spec.loading import load_spec
    from orchestrator.store.store import Store
    from orchestrator.sweep.closing import Closing
    from orchestrator.sweep.preflight import run_preflight
    from orchestrator.workers.temporary import temporary_pool

    spec, cache = load_spec(spec_file, overrides or ()), Store(store).cache
    try:
        card = None if memory is None else imagined_card(parse_bytes(memory))
    except ValueError as error:
        raise InputError(f"--memory: {error}") from None
    metrics = load_metrics(spec.search.objectives, spec.modules)
    with temporary_pool([device], cache) as (pool, _), Progress(make_console(stderr=True)) as progress:
        preflight = run_preflight(
            spec, pool.first(), cache, progress, precision=card.default_precision if card else None
        )
        preflight.refuse_failing_metrics(metrics)
        for notice in Closing(preflight, metrics, progress).notices():
            progress.note(notice)
        found = forecast(preflight, card) if card else forecast(preflight, preflight.device, pool.first())
    if as_json:
        print_json(found)
    else:
        show_forecast(make_console(), found, preflight.notices())
