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
    """Check a spec and its data, and predict memory. Trains nothing, and needs no weights."""
    from orchestrator.report.forecast import show_forecast
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console, print_json
    from orchestrator.search.forecast import forecast, imagined_card
    from orchestrator.search.objectives import load_metrics
    from orchestrator.search.survey import Survey
    from orchestrator.spec.loading import load_spec
    from orchestrator.tracking.store import Store
    from orchestrator.workers.passing import passing_pool

    spec, cache = load_spec(spec_file, overrides or ()), Store(store).cache
    try:
        card = None if memory is None else imagined_card(parse_bytes(memory))
    except ValueError as error:
        raise InputError(f"--memory: {error}") from None
    load_metrics(spec.search.objectives, spec.folder)
    with passing_pool([device], cache) as (pool, _), Progress(make_console(stderr=True)) as progress:
        survey = Survey(spec, pool.first(), cache, progress, precision=card.default_precision if card else None)
        found = forecast(survey, card or survey.device)
    if as_json:
        print_json(found)
    else:
        show_forecast(make_console(), found, survey.notices())
