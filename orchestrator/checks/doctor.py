"""Finding out what a device can train, by training on it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from rich.console import Console

from engine import protocol
from engine.config import Precision, Quantization, nest
from orchestrator.report.progress import Progress
from orchestrator.spec.corners import corners
from orchestrator.spec.loading import read_spec
from orchestrator.spec.schema import Spec
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import dump_yaml
from orchestrator.store.records import Trial
from orchestrator.sweep.attempts import Context, TrialRun
from orchestrator.sweep.events import Recorder
from orchestrator.sweep.preflight import run_preflight
from orchestrator.workers.interface import Worker

_TRIED_KEYS = ("model.name", "model.precision", "model.quantization", "adapter.method", "optimizer.name", "train.loss")
# Enough for a gradient that is always zero to be noticed.
_TINY_STEPS = 6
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
    """A short trial for each kind of model, adapter and optimizer in the space."""
    quiet = Progress(Console(quiet=True))
    # Among thumbs, it takes more to have both a good and a bad answer.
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
        TrialRun(trial, Recorder(folder / f"{worker.name}-{number}"), worker, Context(preflight, quiet, [])).run()
        yield trial
