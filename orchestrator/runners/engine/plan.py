"""What a sweep will take, worked out before it runs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.facts import Device, Lengths
from engine.planning.adapted import describe_adapter
from engine.planning.advice import longest_sequence, memory_remedy
from engine.planning.applicability import inert, model_notices, risks
from engine.planning.plans import Choice, Planner
from engine.planning.predict import adapter_file_bytes, predict
from engine.planning.sizes import CUDA_CONTEXT_BYTES
from engine.planning.timing import predict_time
from engine.planning.workload import Pass, Workload
from engine.protocol import Clock, Clocked, Inspected, Plan
from engine.units import GIB, format_seconds, parse_bytes, parse_seconds
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.baselines import DEFAULT_SHOTS
from orchestrator.runners.engine.final_evaluation import FinalEvaluation
from orchestrator.runners.engine.preflight import Preflight, run_preflight
from orchestrator.search.rungs import Rungs
from orchestrator.spec.dimensions import written
from orchestrator.spec.objectives import checkpoint_metric, load_metrics
from orchestrator.spec.schema import Spec
from orchestrator.spec.space import MEMORY_KEYS, corners, distinct
from orchestrator.store.store import Store
from orchestrator.workers.interface import Worker
from orchestrator.workers.local_pool import temporary_pool

Speed = Callable[[Workload], float]
# About what an RTX 4090 reaches in bf16.
IMAGINED_FLOPS = 1.5e14
_WIDEST_CLOCKED = 4096
_CLOCK_READINGS = 3
_MOST_SHOWN = 12
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_RISKY_KEYS = (
    *("model.name", "model.precision", "model.quantization", "adapter.method", "adapter.precision"),
    *(
        "optimizer.name",
        "optimizer.eps",
        "execution.checkpointing",
        "adapter.targets",
        "adapter.dropout",
        "adapter.train_tokens",
        "train.loss",
        "train.batch_size",
    ),
)
_LENGTH_KEYS = ("data.cutoff_len", "train.steps", "train.epochs", "train.batch_size", "train.eval_every")


def imagined_gpu(size: int, count: int = 1) -> Device:
    """Return GPUs that are Ampere or newer, in a host with as much RAM as offloading asks for."""
    memory = max(1, size - CUDA_CONTEXT_BYTES)
    gpus = "a CUDA GPU" if count == 1 else f"{count} CUDA GPUs"
    return Device(
        backend="cuda",
        name=f"{gpus} of {size / GIB:.3g} GiB",
        memory=memory,
        peers=(memory,) * (count - 1),
        host_memory=2**60,
        native_bf16=True,
        flash_attention=True,
    )


def _described_gpus(memory: str) -> Device:
    """Read `--memory`, such as 24GiB or 2x24GiB."""
    several = re.fullmatch(r"\s*([1-9]\d?)\s*[x×]\s*(.+)", memory)
    try:
        if several:
            return imagined_gpu(parse_bytes(several[2]), int(several[1]))
        return imagined_gpu(parse_bytes(memory))
    except ValueError as error:
        raise InputError(f"--memory: {error}") from None


def _percentiles(sample: Lengths) -> dict[str, int]:
    return {name: int(np.percentile(sample.lengths, at, method="nearest")) for name, at in _PERCENTILES.items()}


def _tokenized(found: Inspected) -> dict[str, Any]:
    return {
        "lengths": _percentiles(found.train),
        "cutoffs": [
            {"cutoff_len": cutoff, **c.model_dump(), "cut_share": c.cut / max(1, c.examples + c.skipped)}
            for cutoff, c in found.counts.items()
        ],
        "example": [{"text": text, "trained": trained} for text, trained in found.example],
    }


def _spread(items: list[Any]) -> list[Any]:
    return [items[at] for at in np.linspace(0, len(items) - 1, min(len(items), _MOST_SHOWN)).round().astype(int)]


def _ranked_corners(preflight: Preflight, device: Device) -> list[dict[str, Any]]:
    def cost(params: dict[str, Any]) -> int:
        config = preflight.resolve(preflight.spec.trial(params))
        found = preflight.of(config).models[config.model.name]
        batch = config.train.batch_size
        length = min(config.data.cutoff_len, max(found.train.lengths))
        size = Pass(length * batch, length * batch, length)
        return predict(config, found.facts, device, Plan(micro_batch_size=batch, packed=True), size).peak

    return sorted(corners(preflight.spec.space), key=cost)


def _planned(preflight: Preflight, device: Device, params: dict[str, Any]) -> tuple[Planner, Choice]:
    work = preflight.workload(preflight.resolve(preflight.spec.trial(params)))
    planner = Planner(work, device, trials_left=preflight.spec.expected_trials)
    choice = planner.next_plan()
    assert choice
    return planner, choice


def _estimate(preflight: Preflight, device: Device, params: dict[str, Any], speed: Speed) -> dict[str, Any]:
    planner, choice = _planned(preflight, device, params)
    work = planner.work
    config = planner.config
    parts = choice.estimate
    passes = work.passes(choice.plan)
    sizes = {
        "peak_memory": choice.peak,
        "weights": parts.weights,
        "adapter_and_optimizer": parts.adapter,
        "activations": parts.activations,
        "loss": parts.loss,
        "runtime": parts.runtime,
        "graphs": parts.graphs,
        "host_memory": parts.host,
        "adapter_disk": adapter_file_bytes(config, work.facts),
    }
    return {
        "params": {key: value for key, value in params.items() if key in MEMORY_KEYS},
        "fits": choice.fits,
        **describe_adapter(config, work.facts),
        **{f"{name}_gib": size / GIB for name, size in sizes.items()},
        "peak_memory_gib_by_device": [peak / GIB for peak in choice.peaks],
        "plan": choice.plan.model_dump(),
        "passes_a_step": passes.a_step,
        "tokens_a_pass": passes.tokens,
        "trial_seconds": predict_time(work, device, choice.plan, speed(work)).trial,
        "longest_sequence": longest_sequence(planner),
        "remedy": None if choice.fits else memory_remedy(planner, False),
    }


def _warnings(preflight: Preflight, device: Device) -> list[str]:
    found: list[str] = []
    for params in corners(preflight.spec.space, _RISKY_KEYS):
        config = preflight.resolve(preflight.spec.trial(params))
        facts = preflight.models[config.model.name].facts
        found += [*risks(config, facts, device), *inert(config, facts, device, params)]
        found += model_notices(preflight.workload(config))
    return distinct(found)


def _tokens(preflight: Preflight) -> dict[str, int]:
    """Return the whole sweep's tokens with no pruning, averaged over the space's extreme configurations."""
    trials = preflight.spec.expected_trials
    points = _spread(corners(preflight.spec.space, _LENGTH_KEYS))
    works = [preflight.workload(preflight.resolve(preflight.spec.trial(params))) for params in points]
    return {
        "train": round(trials * np.mean([work.train_tokens for work in works])),
        "eval": round(trials * np.mean([work.eval_tokens for work in works])),
    }


@dataclass(frozen=True)
class SweepTime:
    """Seconds on one device, at the mean of the space's corners, loading aside."""

    training: float
    """The training of one whole trial."""
    evaluation: float
    """One of a trial's evaluations, with its answers if it has any."""
    trial: float
    sweep: float
    """With the baselines, and the trainings of `search.confirm`."""


def _shots(preflight: Preflight) -> int:
    """Return about how many examples the few-shot baseline is given."""
    spec = preflight.spec
    if spec.baseline.examples is not None:
        return spec.baseline.examples
    if preflight.held_out and any(objective.metric.takes_labels for objective in spec.search.objectives):
        return max(DEFAULT_SHOTS, len(set(preflight.held_out_sample.references())))
    return DEFAULT_SHOTS


def sweep_time(preflight: Preflight, device: Device, speed: Speed) -> SweepTime:
    spec = preflight.spec
    rungs = Rungs(spec)
    shots = _shots(preflight)
    planned = [_planned(preflight, device, p) for p in _spread(corners(spec.space, (*MEMORY_KEYS, *_LENGTH_KEYS)))]
    times = [predict_time(planner.work, device, choice.plan, speed(planner.work), shots) for planner, choice in planned]
    trial = fmean(found.trial for found in times)
    loss = fmean(found.evaluation for found in times)
    evaluation = loss
    if checkpoint_metric(spec.search.objectives):  # it generates at its evaluations, and not only at its end
        evaluation += fmean(found.answering for found in times)
        for (planner, _), found in zip(planned, times, strict=True):
            generations = len(planner.work.config.train.generation_steps(planner.work.steps))
            trial += (generations - 1) * found.answering / len(times)
    baselines = loss  # the base model's, which the first trial computes
    if any(objective.metric.is_generated for objective in spec.search.objectives):
        baselines += fmean(found.baseline_answering for found in times)
    at_rungs = spec.expected_trials * loss if rungs else 0
    trainings = rungs.work(spec.expected_trials) + min(2, spec.expected_trials) * spec.search.confirm
    return SweepTime(
        training=fmean(found.training for found in times),
        evaluation=evaluation,
        trial=trial,
        sweep=trainings * trial + at_rungs + baselines,
    )


def fits_in_memory(preflight: Preflight, device: Device) -> bool:
    """Return whether the cheapest configuration does."""
    _, choice = _planned(preflight, device, _ranked_corners(preflight, device)[0])
    return choice.fits


def _over_time(spec: Spec, seconds: float) -> list[str]:
    if not spec.search.time or seconds <= parse_seconds(spec.search.time):
        return []
    reached = max(1, int(spec.expected_trials * parse_seconds(spec.search.time) / seconds))
    return [
        f"The sweep takes about {format_seconds(seconds)} on one device, and search.time is {spec.search.time}. "
        f"Only about {reached} of its {spec.expected_trials} trials would start"
    ]


def device_speed(worker: Worker | None) -> Speed:
    """Time the worker's device when first asked. With no worker, its speed is assumed."""

    @cache
    def clocked(job: Clock) -> float:
        if not worker:
            return IMAGINED_FLOPS
        # One short reading can be half the true speed, as while a new worker's threads still share a core.
        return max(worker.ask(job, Clocked).flops for _ in range(_CLOCK_READINGS))

    def speed(work: Workload) -> float:
        sizes = {"inputs": work.facts.hidden, "outputs": min(work.facts.mlp_width, _WIDEST_CLOCKED)}
        quantized = work.facts.quantization(work.config) != "none"
        return clocked(Clock(precision=work.config.model.precision, quantized=quantized, **sizes))

    return speed


def forecast(preflight: Preflight, device: Device, worker: Worker | None = None) -> dict[str, Any]:
    """Return the forecast, as `plan --json` prints it. With no `worker` on the device, its speed is assumed."""
    spec = preflight.spec
    data = preflight.data
    speed = device_speed(worker)
    estimates = [_estimate(preflight, device, params, speed) for params in _spread(_ranked_corners(preflight, device))]
    models = {name: _tokenized(found) for name, found in preflight.models.items()}
    room = Planner(preflight.workload(preflight.resolve(spec.trial(corners(spec.space)[0]))), device).capacity
    time = sweep_time(preflight, device, speed)
    return {
        "name": spec.name,
        "device": {"name": device.name, "backend": device.backend, "memory_gib": room / GIB},
        "data": {
            "train_examples": data.train_count,
            "eval_examples": data.eval_count,
            "skipped": data.skipped,
            **next(iter(models.values())),
            "by_model": models if len(models) > 1 else {},
        },
        "space": {
            "keys": list(spec.space.keys),
            "size": spec.space.size,
            "trials": spec.expected_trials,
            "stops_by_itself": spec.stops_by_itself,
            "read": {key: written(spec.space.cases(key)) for key in spec.space.keys},
        },
        "warnings": [*_warnings(preflight, device), *_over_time(spec, time.sweep)],
        "estimates": estimates,
        "tokens": _tokens(preflight),
        "time": {
            "trial_seconds": time.trial,
            "sweep_seconds": time.sweep,
            "assumed_flops": None if worker else IMAGINED_FLOPS,
        },
        "adapters_disk_gib": spec.expected_trials * max(found["adapter_disk_gib"] for found in estimates),
    }


def plan_sweep(
    spec: Spec, memory: str | None, device: str, store: Store, reporter: Reporter
) -> tuple[dict[str, Any], list[str]]:
    """Return the forecast, for this device or for a GPU with this `memory`, and the notices on the data."""
    gpu = None if memory is None else _described_gpus(memory)
    metrics = load_metrics(spec.search.objectives, spec.modules, spec.judge, store.cache)
    with temporary_pool([device], store.cache) as (pool, _):
        precision = gpu.default_precision if gpu else None
        preflight = run_preflight(spec, pool.first(), store.cache, reporter, store=store, precision=precision)
        preflight.refuse_unfit_metrics(metrics)
        for notice in FinalEvaluation(preflight, metrics, reporter).notices():
            reporter.say(notice)
        if gpu:
            found = forecast(preflight, gpu)
        else:
            found = forecast(preflight, preflight.device, pool.first())
    return found, list(preflight.notices())
