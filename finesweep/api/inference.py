"""Using a trial's adapter. Each function takes the best trial, unless `trial` gives another's number."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finesweep.api import FileOrTable, Settings
from finesweep.api.objects import takes_objects
from orchestrator.base.hosting import hosted

if TYPE_CHECKING:
    from engine.config import FileSource
    from orchestrator.inference.metric_choice import Metrics


def file_source(file: str | Path, sheet: str | None) -> "FileSource":
    from engine.config import FileSource

    return FileSource(path=os.path.abspath(os.path.expanduser(file)), sheet=sheet)


@takes_objects
@hosted
def evaluate(
    sweep: str | Path,
    data: FileOrTable | None = None,
    store: str | Path = "mlruns",
    *,
    metrics: "Metrics" = (),
    minimize: str | Sequence[str] = (),
    require: str | Sequence[str] = (),
    sheet: str | None = None,
    top: int | None = None,
    trial: int | None = None,
    overrides: Settings = (),
    device: str = "auto",
    tracking: str | None = None,
    show: bool = False,
) -> dict[str, Any] | list[dict[str, Any]]:
    """Score the adapter and its base model on a file, or else on the held-out data.

    With `top`, score that many of the best adapters, and return a list in the order of the first metric.
    A metric is a name, or a function of (answers, references). A mapping gives names to functions.
    `minimize` names those of your own for which lower is better.
    Raise if the adapter, or the best of them, misses a `require`, such as `f1>=0.8`.
    """
    from orchestrator.inference.evaluate import evaluate_trials
    from orchestrator.report.evaluation import show_eval_result, show_top
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.results.requirements import enforce, read_requirements
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store

    requirements = read_requirements(require)
    stored = StoredSweep(sweep, Store(store), tracking)
    with TerminalReporter(make_console(stderr=True)) as reporter:
        found = evaluate_trials(
            stored,
            None if data is None else file_source(data, sheet),
            reporter,
            metrics=metrics,
            minimized=[minimize] if isinstance(minimize, str) else minimize,
            required=[requirement.metric for requirement in requirements],
            number=trial,
            top=top,
            overrides=overrides,
            device=device,
        )
    first = found.results[0]
    if show and top is None:
        show_eval_result(make_console(), first)
    elif show:
        show_top(make_console(), found.results, found.ranked_by)
    public = first.public() if top is None else [result.public() for result in found.results]
    scores = {name: score.adapter for name, score in first.metrics.items()}
    enforce(requirements, f"trial {first.trial}", scores, public)
    return public


@hosted
def generate(
    sweep: str | Path,
    prompt: str | None = None,
    store: str | Path = "mlruns",
    *,
    fields: Mapping[str, str] | Sequence[str] = (),
    raw: bool = False,
    trial: int | None = None,
    overrides: Settings = (),
    device: str = "auto",
    tracking: str | None = None,
    show: bool = False,
) -> dict[str, Any]:
    """Answer a prompt with the base model and with the adapter. `fields` fill the columns of the sweep's templates."""
    from orchestrator.inference.generate import answer_prompt
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.report.views import show_generation
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store

    if isinstance(fields, Mapping):
        fields = [f"{column}={text}" for column, text in fields.items()]
    stored = StoredSweep(sweep, Store(store), tracking)
    with TerminalReporter(make_console(stderr=True)) as reporter:
        answers = answer_prompt(
            stored, reporter, prompt=prompt, fields=fields, raw=raw, number=trial, overrides=overrides, device=device
        )
    if show:
        show_generation(make_console(), answers)
    return answers


@takes_objects
@hosted
def predict(
    sweep: str | Path,
    file: FileOrTable,
    out: str | Path,
    store: str | Path = "mlruns",
    *,
    sheet: str | None = None,
    trial: int | None = None,
    force: bool = False,
    overrides: Settings = (),
    device: str = "auto",
    tracking: str | None = None,
    show: bool = False,
) -> dict[str, Any]:
    """Write each row of `file` to `out` with its answer, and return the counts of rows."""
    from orchestrator.inference.predict import answer_rows
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.report.views import show_predictions
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store

    stored = StoredSweep(sweep, Store(store), tracking)
    with TerminalReporter(make_console(stderr=True)) as reporter:
        try:
            done = answer_rows(
                stored,
                file_source(file, sheet),
                Path(out),
                reporter,
                number=trial,
                overrides=overrides,
                force=force,
                device=device,
            )
        except KeyboardInterrupt:
            again = "run it again without --force" if force else "run it again"
            reporter.say(f"Stopped, so {out} is not whole. To go on, {again}.")
            raise
    if show:
        show_predictions(make_console(), out, vars(done))
    return vars(done)


@hosted
def export(
    sweep: str | Path,
    out: str | Path,
    store: str | Path = "mlruns",
    *,
    trial: int | None = None,
    merged: bool = False,
    gguf: str | None = None,
    check_ollama: bool = False,
    register: str | None = None,
    force: bool = False,
    overrides: Settings = (),
    device: str = "auto",
    tracking: str | None = None,
    show: bool = False,
) -> dict[str, Any]:
    """Write the adapter to the folder `out` once it has been reloaded and checked, and return what the checks found."""
    from orchestrator.export.exporting import ExportRequest, export_trial
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.report.views import show_pareto_choice
    from orchestrator.results.stored import StoredSweep
    from orchestrator.store.store import Store

    stored = StoredSweep(sweep, Store(store), tracking)
    console = make_console()
    if show and trial is None:
        show_pareto_choice(console, stored)
    request = ExportRequest(
        out=Path(out),
        trial=trial,
        merged=merged,
        gguf=gguf,
        check_ollama=check_ollama,
        register=register,
        force=force,
        overrides=overrides,
        device=device,
    )
    with TerminalReporter(console) as reporter:
        return export_trial(stored, request, reporter)
