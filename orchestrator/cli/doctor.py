"""`finesweep doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engine.errors import FinesweepError
from engine.units import GIB
from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.store.records import Trial

_SPEC_STEPS = 2


def command(
    spec_file: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="Try this spec's model.")] = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    devices: Annotated[str, typer.Option(metavar="LIST", help="Such as cuda:0,cpu. The default is all.")] = "",
) -> None:
    """Find out what this machine can train, by training a few steps."""
    from orchestrator.checks.doctor import tiny_spec, try_out
    from orchestrator.report.text import make_console, print_json, say
    from orchestrator.spec.loading import load_spec
    from orchestrator.workers.local import LocalWorker
    from orchestrator.workers.temporary import temporary_pool

    given = load_spec(spec_file, overrides or ()) if spec_file else None
    console, names = make_console(stderr=as_json), options.device_names(devices)
    found: dict[str, Any] = {"devices": [], "checks": []}
    with temporary_pool(names) as (pool, folder):
        first = pool.first().ready()
        found["versions"] = first.versions
        say(console, ", ".join(f"{name} {version}" for name, version in first.versions.items()))
        found["notices"] = list(first.notices)
        for notice in first.notices:
            say(console, notice, "yellow")
        spec, workers = given or tiny_spec(pool.first(), folder), pool.workers()
        if not given and not names and first.backend != "cpu":
            workers.append(LocalWorker("cpu", folder, folder / "cache"))
        for worker in workers:
            device = worker.ready()
            chosen = f"cuda:{device.gpus[0]}" if device.backend == "cuda" else device.backend
            name = chosen if worker.name == "auto" else worker.name
            facts = device.model_dump(include={"name", "backend", "capability", "driver", "native_bf16"})
            found["devices"].append({"device": name, "memory_gib": device.memory / GIB} | facts)
            say(console, f"\n{name}: {device.name}, {device.memory / GIB:.1f} GiB, {device.capability}", "bold")
            for trial in try_out(spec, _SPEC_STEPS if given else None, worker, folder, folder / "cache"):
                found["checks"].append({"device": name} | _check(trial))
                say(console, _line(trial), "red" if trial.failure else "")
            worker.stop()
    if as_json:
        print_json(found)
    if not any(check["ok"] for check in found["checks"]):
        raise FinesweepError("nothing that was tried works here")


def _check(trial: "Trial") -> dict[str, Any]:
    model, public = trial.config.model, trial.public()
    return {
        "precision": model.precision,
        "quantization": model.quantization,
        "ok": trial.state == "complete",
        "fell_back": any(attempt.outcome == "fast_path" for attempt in trial.attempts),
    } | {key: public[key] for key in ("params", "metrics", "failure")}


def _line(trial: "Trial") -> str:
    from orchestrator.report.text import describe_params

    model = trial.config.model
    others = {key: value for key, value in trial.params.items() if key not in ("model.precision", "model.quantization")}
    what = f"  {model.precision} {model.quantization:<4} {describe_params(others)}"
    if failure := trial.failure:
        return f"{what} fails: {failure.mode} in {failure.phase}: {failure.evidence}\n    {failure.remedy}"
    slower = ", but only on a plainer execution plan" * _check(trial)["fell_back"]
    return f"{what} works{slower} (peak {trial.metrics['peak_memory_gib']:.2f} GiB)"
