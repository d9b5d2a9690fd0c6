"""Finding out what a device can train, by training on it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from engine import protocol
from engine.config import Precision, Quantization, nest
from engine.units import GIB
from orchestrator.base.reporter import Reporter
from orchestrator.report.progress import SweepProgress
from orchestrator.runners.engine.preflight import run_preflight
from orchestrator.runners.engine.runner import EngineRunner
from orchestrator.runners.interface import Supervisor
from orchestrator.spec.loading import read_spec
from orchestrator.spec.schema import Spec
from orchestrator.spec.space import corners, distinct
from orchestrator.spec.writing import describe_params, dump_yaml
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.workers.interface import Worker, WorkerLostError
from orchestrator.workers.local import LocalWorker
from orchestrator.workers.local_pool import temporary_pool

_TRIED_KEYS = ("model.name", "model.precision", "model.quantization", "adapter.method", "optimizer.name", "train.loss")
# Enough for a gradient that is always zero to be noticed.
_TINY_STEPS = 6
_SPEC_STEPS = 2
_SHORT = {"generation.examples": 1, "generation.max_new_tokens": 2}


def tiny_spec(worker: Worker, folder: Path) -> Spec:
    worker.fetch(worker.ask(protocol.MakeTinyModel(), protocol.Made).path, folder / "model")
    rows = (json.dumps({"prompt": f"Double {n}.", "completion": f"It is {2 * n}."}) for n in range(20))
    (folder / "data.jsonl").write_text("\n".join(rows), encoding="utf-8")
    settings = {
        "model.name": str(folder / "model"),
        "data.train": "data.jsonl",
        "train.steps": _TINY_STEPS,
        "train.batch_size": 2,
        "space.model.precision": list(get_args(Precision)),
        "space.model.quantization": list(get_args(Quantization)),
    }
    return read_spec(dump_yaml(nest(settings)), folder / "doctor.yaml")


def try_out(spec: Spec, steps: int | None, worker: Worker, folder: Path, cache: Path) -> Iterator[Trial]:
    """Yield a short trial for each kind of model, adapter and optimizer in the space."""
    quiet = Reporter()
    # In binary feedback, it takes more to have both a good and a bad answer.
    data = spec.data.model_copy(update={"max_eval_examples": 32 if spec.prefers else 4})
    preflight = run_preflight(spec.model_copy(update={"data": data}), worker, cache, quiet)
    preflight.refuse_missing_weights()
    points: dict[str, dict[str, Any]] = {}
    for params in corners(spec.space, _TRIED_KEYS):
        points.setdefault(json.dumps([params.get(key) for key in _TRIED_KEYS]), params)
    for number, params in enumerate(distinct(points.values())):
        config = preflight.resolve(spec.trial(params))
        length = steps or config.train.steps
        config = config.with_values(_SHORT | {"train.steps": length, "train.eval_every": length})
        shown = {key: params[key] for key in _TRIED_KEYS if key in params}
        trial = Trial(number=number, params=shown, config=config, config_digest="", data_digest="")
        supervisor = Supervisor(SweepProgress(quiet, objectives=()), trials=[], planned=1)
        EngineRunner(preflight, quiet).run(trial, Recorder(folder / f"{worker.name}-{number}"), worker, supervisor)
        yield trial


def examine(spec: Spec | None, devices: Sequence[str], reporter: Reporter) -> dict[str, Any]:
    """Try the spec, or else a tiny model, on each device. Return what `doctor --json` prints."""
    found: dict[str, Any] = {"devices": [], "checks": []}
    with temporary_pool(devices) as (pool, folder):
        first = pool.first().ready()
        found["versions"] = first.versions
        found["notices"] = list(first.notices)
        reporter.say(", ".join(f"{name} {version}" for name, version in first.versions.items()))
        for notice in first.notices:
            reporter.say(notice, "warning")
        tried = spec or tiny_spec(pool.first(), folder)
        workers = pool.workers()
        if not spec and not devices and first.backend != "cpu":
            workers.append(LocalWorker("cpu", folder, folder / "cache"))
        for worker in workers:
            try:
                device = worker.ready()
            except WorkerLostError as error:
                found["notices"].append(f"{worker.name} is left out: {error}")
                reporter.say(found["notices"][-1], "warning")
                continue
            name = device.backend if worker.name == "auto" else worker.name
            facts = device.model_dump(include={"name", "backend", "capability", "driver", "native_bf16"})
            found["devices"].append({"device": name, "memory_gib": device.memory / GIB} | facts)
            reporter.say(f"\n{name}: {device.name}, {device.memory / GIB:.1f} GiB, {device.capability}", "heading")
            for trial in try_out(tried, _SPEC_STEPS if spec else None, worker, folder, folder / "cache"):
                found["checks"].append({"device": name} | _check(trial))
                reporter.say(_line(trial), "bad" if trial.failure else "plain")
            worker.stop()
    return found


def _fell_back(trial: Trial) -> bool:
    return any(attempt.outcome == "fast_path" for attempt in trial.attempts)


def _check(trial: Trial) -> dict[str, Any]:
    public = trial.public()
    return {
        "precision": trial.config.model.precision,
        "quantization": trial.config.model.quantization,
        "ok": trial.state == "complete",
        "fell_back": _fell_back(trial),
        "params": public["params"],
        "metrics": public["metrics"],
        "failure": public["failure"],
    }


def _line(trial: Trial) -> str:
    model = trial.config.model
    others = {key: value for key, value in trial.params.items() if key not in ("model.precision", "model.quantization")}
    what = f"  {model.precision} {model.quantization:<4} {describe_params(others)}"
    failure = trial.failure
    if failure:
        return f"{what} fails: {failure.mode} in {failure.phase}: {failure.evidence}\n    {failure.remedy}"
    slower = ", but only on a simpler execution plan" if _fell_back(trial) else ""
    return f"{what} works{slower} (peak {trial.metrics['peak_memory_gib']:.2f} GiB)"
