"""What would fit, when a trial does not."""

import math
from bisect import bisect_left
from dataclasses import replace
from typing import Any

from engine.facts import Device
from engine.planning.plans import Planner
from engine.planning.predict import predict
from engine.planning.workload import Pass
from engine.units import GIB, format_bytes

_LONGEST_CONSIDERED = 2**24
_MOST_GPUS = 8


def longest_sequence(planner: Planner) -> int:
    """Return the longest wholly trained example, in tokens, that fits the most frugal plan and the model."""
    plan = planner.ladder()[-1]
    facts = planner.work.facts
    if planner.config.execution.micro_batch_size == "auto":
        together = 1
    else:
        together = plan.micro_batch_size

    def too_long(tokens: int) -> bool:
        size = Pass(tokens * together, tokens * together, tokens)
        estimate = predict(planner.config, facts, planner.device, plan, size)
        return not planner.has_room(estimate.peak + estimate.graphs, estimate.host, plan.devices)

    return bisect_left(range(1, (facts.positions or _LONGEST_CONSIDERED) + 1), True, key=too_long)


def memory_remedy(planner: Planner, ran_out: bool) -> str:
    """Return what to change. With `ran_out`, the most frugal plan was tried, so it needs more than there is."""
    config = planner.config
    leanest = planner.weigh(planner.ladder()[-1])
    needs = max(leanest.needs, planner.capacity * 1.1 * ran_out)
    error = needs / leanest.needs

    def fits(values: dict[str, Any], error: float = error, device: Device = planner.device) -> bool:
        other = Planner(replace(planner.work, config=config.with_values(values)), device)
        choice = other.weigh(other.ladder()[-1])
        return other.has_room(choice.needs * error, choice.estimate.host, choice.plan.devices)

    options = []
    fixed = {
        f"execution.{key}": "auto" for key in ("micro_batch_size", "checkpointing", "compile", "devices_per_trial")
    }
    fixed = {key: value for key, value in fixed.items() if config.flat()[key] != value}
    if fixed and fits(fixed, error=1):  # frugal plans save so much that they are worth trying whatever the error was
        options.append(f"set {' and '.join(f'`{key}`' for key in fixed)} to auto")
    cutoffs = (2**power for power in range(planner.work.longest.bit_length() - 1, 4, -1))
    scored = config.data.eval_cutoff
    for cutoff in (cutoff for cutoff in cutoffs if cutoff < planner.work.longest):
        if fits({"data.cutoff_len": cutoff}):
            options.append(f"lower `data.cutoff_len` to {cutoff} (now {config.data.cutoff_len})")
            break
        if scored > cutoff and fits({"data.cutoff_len": cutoff, "data.eval_cutoff_len": cutoff}):
            options.append(f"lower `data.cutoff_len` and `data.eval_cutoff_len` to {cutoff}")
            break
    if planner.work.facts.quantization(config) in ("none", "int8") and fits({"model.quantization": "nf4"}):
        options.append(f"set `model.quantization: nf4` (now {config.model.quantization})")
    if config.adapter.kind.adapts_layers and config.adapter.rank > 8 and fits({"adapter.rank": 8}):
        options.append(f"lower `adapter.rank` to 8 (now {config.adapter.rank})")
    if leanest.estimate.host > 0.8 * planner.device.host_memory:
        options.append(f"use a host with over {format_bytes(leanest.estimate.host)} of RAM to offload to")
    if planner.device.backend == "cuda":
        for count in range(leanest.plan.devices + 1, _MOST_GPUS + 1):
            if fits({"execution.devices_per_trial": count}, device=planner.with_gpus(count).device):
                options.append(f"run it on {count} such GPUs, with `execution.devices_per_trial` at auto or {count}")
                break
    enough = math.ceil(needs * 1.1 / GIB * 10) / 10
    if config.limits.memory and enough * GIB <= planner.device.memory:
        options.append(f"raise `limits.memory` to about {enough:g}GiB (now {config.limits.memory})")
    else:
        options.append(f"use a device with about {enough:g} GiB, or a smaller `model.name`")
    advice = "; or ".join(options)
    return f"{advice[0].upper()}{advice[1:]}."
