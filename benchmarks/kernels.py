"""How fast each kernel multiplies matrices on this CPU, and what share of the best a training step reaches."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import get_args

import numpy as np
import torch

from benchmarks.materials import header, random_model, row, workplace
from engine.config import TrialConfig, nest
from engine.data.cutting import ANSWER, CONTEXT, Example
from engine.facts import Kernel, ModelFacts
from engine.model.adapters import adapted
from engine.model.base import Base
from engine.model.loading import load_model_info, load_weights
from engine.model.matmul import multiply_with
from engine.planning.predict import adapter_parameters
from engine.protocol import Plan
from engine.runtime import hardware
from engine.runtime.meter import Meter
from engine.training.backward import Passes

_ROWS = (16, 300, 2000)
# A batch like GSM8K's, with the later half of each example trained.
_EXAMPLES = 4
_LENGTH = 200


def _times(work: dict[Kernel, Callable[[], object]], rounds: int) -> dict[Kernel, list[float]]:
    """Time the kernels in turns, since the machine's speed drifts."""
    seconds: dict[Kernel, list[float]] = {kernel: [] for kernel in work}
    for _ in range(rounds):
        for kernel, run in work.items():
            began = time.perf_counter()
            run()
            seconds[kernel].append(time.perf_counter() - began)
    return seconds


def _best_gflops(rows: int, facts: ModelFacts) -> dict[Kernel, float]:
    x = torch.randn(rows, facts.hidden)
    weight = torch.randn(facts.mlp_width, facts.hidden)
    work: dict[Kernel, Callable[[], object]] = {
        kernel: partial(multiply_with(kernel), x, weight) for kernel in get_args(Kernel)
    }
    return {kernel: 2 * rows * weight.numel() / min(times) / 1e9 for kernel, times in _times(work, 100).items()}


def _step_gflop(config: TrialConfig, facts: ModelFacts) -> float:
    """Count the multiplications that a step needs, forward and backward. Frozen weights get no gradient."""
    frozen = 4 * sum(layer.parameters for layer in facts.linears)
    adapter = 6 * adapter_parameters(config, facts)
    attention = 6 * facts.layers * facts.query_width * _LENGTH
    head = 4 * facts.vocabulary * facts.hidden / 2
    return _EXAMPLES * _LENGTH * (frozen + adapter + attention + head) / 1e9


def _step(passes: Passes, examples: list[Example]) -> None:
    with passes.training():
        passes.backward(examples)


def main() -> None:
    cpu = torch.device("cpu")
    with workplace() as folder:
        settings = {"model.name": random_model(folder, "135M"), "model.precision": "fp32", "data.train": "unused"}
        config = TrialConfig.model_validate(nest(settings))
        model_info = load_model_info(config.model)
        base = Base(load_weights(config.model, model_info.facts, [cpu]), model_info, hardware.describe(cpu))
    facts = model_info.facts
    Meter(cpu).tune_heap(frugal=False)
    print(f"{base.device.name}, {torch.get_num_threads()} threads; a worker chooses {base.device.kernel}\n")
    header("", *get_args(Kernel))
    best = 0.0
    for rows in _ROWS:
        found = _best_gflops(rows, facts).values()
        best = max(best, *found)
        row(f"A {facts.hidden} × {facts.mlp_width} layer on {rows:,} tokens", *(f"{one:.0f} GFLOPS" for one in found))

    kinds = np.where(np.arange(_LENGTH) < _LENGTH // 2, CONTEXT, ANSWER)
    examples = [Example(ids, kinds) for ids in np.random.default_rng(0).integers(3, 259, (_EXAMPLES, _LENGTH))]
    with adapted(base.model, facts, config, []) as adapter:
        steps: dict[Kernel, Callable[[], object]] = {}
        for kernel in get_args(Kernel):
            plan = Plan(micro_batch_size=_EXAMPLES, packed=True, kernel=kernel)
            steps[kernel] = partial(_step, Passes(base, adapter, plan), examples)
        gflops = [_step_gflop(config, facts) / median(times) for times in _times(steps, 5).values()]
    row(f"A step of {_EXAMPLES} × {_LENGTH} tokens", *(f"{one:.0f} GFLOPS" for one in gflops))
    row("Its share of the best", *(f"{one / best:.0%}" for one in gflops))


if __name__ == "__main__":
    main()
