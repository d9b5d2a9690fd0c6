"""Fitting a starter spec to its model and to this machine's speed. This reads the model's config, never its weights."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from engine import protocol
from engine.errors import FinesweepError
from engine.units import counted, format_seconds
from orchestrator.base.reporter import Reporter
from orchestrator.init.sizing import BUDGET_SECONDS, Cost, Size, size_within
from orchestrator.init.starter import Starter
from orchestrator.runners.engine.plan import device_speed, fits_in_memory, sweep_time
from orchestrator.runners.engine.preflight import Preflight, run_preflight
from orchestrator.spec.loading import read_spec
from orchestrator.workers.interface import Worker
from orchestrator.workers.local_pool import temporary_pool

# A sample shows the examples' lengths, and tokenizing all of a large file takes minutes.
_SAMPLED = {"data.max_train_examples": 2000}
# Starting a worker and MLflow, loading a small model, and saving the adapters, which `plan` leaves aside.
_OVERHEAD_SECONDS = 30
_CPU_CEILING = "10m"
_WELL_OVER = 1.25


def fit_to_model(draft: Starter, out: Path, reporter: Reporter) -> None:
    """A model that cannot be read here may be meant for another machine, so its spec is written all the same."""
    try:
        with temporary_pool(["auto"]) as (pool, folder):
            reporter.status("Reading the model's config and tokenizer")
            job = protocol.Describe(model=read_spec(draft.text(), out).model)
            facts = pool.first().ask(job, protocol.Described).facts
            if facts.tokens.untrained and draft.has_turns:
                draft.settings["adapter.train_tokens"] = list(facts.tokens.untrained)
                draft.comments["adapter.train_tokens"] = "so that it learns to stop"
                draft.notes.append("This looks like a base model, so the tokens of its chat template are trained too.")
            if draft.has_data:
                _fit_to_speed(draft, out, facts.hidden, pool.first(), folder / "cache", reporter)
    except FinesweepError as error:
        draft.notes.append("The sweep's time could not be estimated here. `finesweep plan` does that.")
        draft.shown.append(
            f"The time, and whether it needs adapter.train_tokens, are left to `finesweep plan`: {error}"
        )
    finally:
        reporter.status(None)


def _fit_to_speed(draft: Starter, out: Path, width: int, worker: Worker, folder: Path, reporter: Reporter) -> None:
    device = worker.ready()
    speed = device_speed(worker)
    by_held_out: dict[int, Preflight] = {}

    def preflight_of(size: Size) -> Preflight:
        spec = read_spec(draft.resized(size, width).text(), out, _SAMPLED)
        if size.held_out not in by_held_out:
            by_held_out[size.held_out] = run_preflight(spec, worker, folder, reporter)
            reporter.status("Timing this machine")
        return replace(by_held_out[size.held_out], spec=spec)

    @cache
    def cost_of(size: Size) -> Cost:
        time = sweep_time(preflight_of(size), device, speed)
        return Cost(sweep=time.sweep, training=time.training, evaluation=time.evaluation)

    size = size_within(draft.needs, device.backend, cost_of)
    preflight = preflight_of(size)
    seconds = cost_of(size).sweep
    draft.resize(size, width)
    trials = counted(size.trials, "trial") if size.trials else f"about {preflight.spec.expected_trials} trials"
    draft.notes.append(
        f"The sweep takes {_roughly(seconds + _OVERHEAD_SECONDS)} on {device.name}, downloads aside: {trials} of "
        f"{size.steps:,} steps and the baselines, scored on {counted(preflight.data.eval_count, 'held-out example')}."
    )
    budget = BUDGET_SECONDS[device.backend]
    if seconds > _WELL_OVER * budget:
        draft.notes.append(
            "A shorter run is unlikely to learn this task. A smaller model (--model), shorter examples or a faster "
            "machine would take less time."
        )
    elif device.backend == "cpu" and size.trials != 1:
        draft.settings["search.time"] = _CPU_CEILING
    if not fits_in_memory(preflight, device):
        draft.notes.append("It does not fit in this machine's memory as it is. `finesweep plan` says what would.")


def _roughly(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    if minutes < 90:
        return f"about {counted(minutes, 'minute')}"
    return f"about {format_seconds(600 * round(minutes / 10))}"
