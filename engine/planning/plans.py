"""Choosing the fastest execution plan that fits, and the next one when it does not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from engine.config import Checkpointing, Compile, TrialConfig
from engine.facts import Device, Kernel
from engine.planning.predict import Estimate, predict_each, predict_scoring
from engine.planning.splitting import split_layers
from engine.planning.workload import Workload
from engine.protocol import Plan, Value

_HEADROOM = 1.05
# Predictions are good to a quarter, so only beyond this is a trial not worth trying.
_HOPELESS = 1.5
# Past this many tokens a pass, launching kernels is no longer what the GPU waits for.
_MOST_GRAPH_TOKENS = 8192
_FEWEST_GRAPH_STEPS = 20
# Budgets of tokens that differ by less than this factor are not worth an attempt each.
_STEP = 1.25


class Attempt(Value):
    plan: Plan
    setting: str
    """The device and its capacity. Only attempts in the same setting inform each other."""
    base: str
    predicted: int
    peak: int = 0
    outcome: Literal["done", "oom", "load_oom", "host_oom", "fast_path", "suspect", "other"] = "other"
    """`load_oom`: the weights alone did not fit. `fast_path`: the next simpler plan is due. `suspect`: a hang, an abort
    or NaN, which the plain plan has to repeat before the configuration is blamed."""


@dataclass(frozen=True)
class Choice:
    plan: Plan
    estimate: Estimate
    peak: int
    """The estimated peak in bytes, corrected by what earlier trials measured."""
    needs: int
    """The bytes that must be free, which also allows for evaluation and for CUDA graphs."""
    fits: bool
    peaks: tuple[int, ...]
    """The `peak` of each of the plan's devices."""


def capacity(config: TrialConfig, device: Device, devices: int = 1) -> int:
    """Return what a trial may use of each of the worker's first `devices`."""
    return min(config.limits.memory_bytes or device.memory, *device.memories[:devices])


def _speed_level(plan: Plan) -> int:
    """Return a level from 0, padded, through packed, shared and graphs to 4, fused kernels."""
    return {"none": plan.packed + plan.shared, "graphs": 3, "full": 4}[plan.compile]


class Planner:
    def __init__(
        self, work: Workload, device: Device, history: Sequence[Sequence[Attempt]] = (), trials_left: int = 1
    ) -> None:
        """`history` has the attempts of each of the sweep's other trials."""
        self.work = work
        self.config = work.config
        self.device = device
        self.capacity = capacity(work.config, device)
        self.setting = f"{device.name} {self.capacity}"
        model = work.config.model
        self.base = f"{model.name} {model.precision} {model.quantization} {work.config.adapter.method}"
        self._trials_left = trials_left
        self._all_history = history
        self._history = [found for trial in history if (found := [a for a in trial if a.setting == self.setting])]

    def next_plan(self, earlier: Sequence[Attempt] = ()) -> Choice | None:
        """Return the next plan to try, or None when this trial's earlier attempts leave nothing to try."""
        earlier = [attempt for attempt in earlier if attempt.setting == self.setting]
        ladder = self.ladder(earlier)
        for failed in (attempt for attempt in earlier if attempt.outcome in ("oom", "load_oom", "host_oom")):
            ladder = [plan for plan in ladder if self._is_leaner(plan, failed)]
        if not ladder:
            return None
        if earlier and earlier[-1].outcome == "done" and earlier[-1].plan in ladder:
            return self.weigh(earlier[-1].plan)  # it was paused, and another plan would round differently
        overflowed = [a for trial in self._history for a in trial if a.outcome == "oom" and a.base == self.base]
        for plan in ladder:
            choice = self.weigh(plan)
            known_too_big = any(
                choice.estimate.peak >= attempt.predicted and _speed_level(plan) >= _speed_level(attempt.plan)
                for attempt in overflowed
            )
            if choice.fits and not known_too_big:
                break
        return choice

    def is_hopeless(self, choice: Choice) -> bool:
        room = capacity(self.config, self.device, choice.plan.devices)
        return choice.needs > _HOPELESS * room or choice.estimate.host > self.device.host_memory

    def attempt(self, choice: Choice) -> Attempt:
        return Attempt(plan=choice.plan, setting=self.setting, base=self.base, predicted=choice.estimate.peak)

    def weigh(self, plan: Plan) -> Choice:
        work = self.work
        device = self.device
        size = work.training_pass(plan)
        estimates = predict_each(self.config, work.facts, device, plan, size)
        estimate = max(estimates, key=lambda each: each.peak)
        correction = self._correction(plan, estimate.peak)
        peak = int(estimate.peak * correction)
        needs = peak
        scored = work.scoring_pass(plan, device.backend)
        if scored:
            answering = work.answering_tokens(plan)
            needs = max(peak, predict_scoring(self.config, work.facts, device, plan, scored, answering))
        needs += estimate.graphs
        return Choice(
            plan=plan,
            estimate=estimate,
            peak=peak,
            needs=needs,
            fits=self.has_room(needs, estimate.host, plan.devices),
            peaks=tuple(int(each.peak * correction) for each in estimates),
        )

    def has_room(self, needs: float, host: int, devices: int) -> bool:
        return needs * _HEADROOM <= capacity(self.config, self.device, devices) and host <= self.device.host_memory

    def fits(self, earlier: Sequence[Attempt]) -> bool:
        choice = self.next_plan(earlier)
        return bool(choice and choice.fits)

    def on(self, device: Device) -> "Planner":
        return Planner(self.work, device, self._all_history, self._trials_left)

    def with_gpus(self, count: int) -> "Planner":
        """Return the planner of a worker that has this many GPUs like this one's."""
        return self.on(self.device.model_copy(update={"peers": (self.device.memory,) * (count - 1)}))

    def ladder(self, earlier: Sequence[Attempt] = ()) -> list[Plan]:
        """Return the plans that the spec allows, from the fewest GPUs to the most, and on each the fastest first."""
        available = len(self.device.memories)
        wanted = self.config.execution.devices_per_trial
        counts = range(1, available + 1) if wanted == "auto" else [min(wanted, available)]
        splits = dict.fromkeys(split_layers(self.config.model, self.work.facts, count) for count in counts)
        ceiling = self._ceiling(earlier)
        kernel = self._kernel(earlier)
        plans = [plan for layers in splits for plan in self._plans(layers, ceiling)]
        return [plan.model_copy(update={"kernel": kernel}) if plan.compile == "none" else plan for plan in plans]

    def _failed_fast_paths(self, earlier: Sequence[Attempt]) -> list[Attempt]:
        # A fast path is to blame only if the trial then ran without it.
        blamed = [a for trial in self._history if trial[-1].outcome == "done" for a in trial if a.base == self.base]
        return [attempt for attempt in (*earlier, *blamed) if attempt.outcome in ("fast_path", "suspect")]

    def _ceiling(self, earlier: Sequence[Attempt]) -> int:
        """Return the lowest `_speed_level` that has failed. A plan that failed on oneDNN is first tried without it."""
        if any(attempt.outcome == "suspect" for attempt in earlier):
            return 1
        failed = [a for a in self._failed_fast_paths(earlier) if a.outcome == "suspect" or a.plan.kernel == "stock"]
        return min((_speed_level(attempt.plan) for attempt in failed), default=5)

    def _kernel(self, earlier: Sequence[Attempt]) -> Kernel:
        """Return the kernel that the trial or its sweep began with, unless that has failed.

        Kernels round differently, and a later worker's measurement may choose the other.
        """
        if not self.work.facts.takes_onednn(half=self.config.model.precision != "fp32"):
            return "stock"
        failed = self._failed_fast_paths(earlier)
        failed_on_stock = {_speed_level(attempt.plan) for attempt in failed if attempt.plan.kernel == "stock"}
        for attempt in failed:
            if attempt.outcome == "suspect" or _speed_level(attempt.plan) not in failed_on_stock:
                return "stock"
        for attempt in chain(earlier, *self._history):
            if attempt.base == self.base and attempt.plan.compile == "none":
                return attempt.plan.kernel
        return self.device.kernel

    def _plans(self, layers: tuple[int, ...], ceiling: int) -> list[Plan]:
        execution = self.config.execution
        batch = self.config.train.batch_size
        prefix = not self.config.adapter.kind.adapts_layers
        packed = self.work.facts.packable and not prefix and ceiling > 1

        if execution.micro_batch_size == "auto":
            size = batch
        else:
            size = min(execution.micro_batch_size, batch)
        # Sharing a prefix must not change the result. With dropout each example needs its own mask over the prefix, and
        # int8 picks its outliers across a micro-batch.
        exact = not self.config.adapter.dropout and self.work.facts.quantization(self.config) != "int8"
        shared = packed and ceiling > 2 and exact and self.work.sharing_pays(size)
        first: Checkpointing = "none" if execution.checkpointing == "auto" else execution.checkpointing
        whole = Plan(micro_batch_size=size, checkpointing=first, packed=packed, shared=shared, layers=layers)
        passes = [whole, *(self._smaller_passes(whole) if execution.micro_batch_size == "auto" else ())]
        plans = list(passes)
        if execution.checkpointing == "auto" and not prefix:
            plans += [plans[-1].model_copy(update={"checkpointing": kind}) for kind in ("recompute", "offload")]

        wanted = self._compile() if packed and first == "none" and not layers else "none"
        allowed: Compile = "none" if ceiling <= 3 else "graphs" if ceiling == 4 and wanted == "full" else wanted
        if allowed == "none":
            return plans
        compiled = [plan.model_copy(update={"compile": allowed}) for plan in passes]
        if execution.compile != "auto":
            return compiled
        return [plan for plan in compiled if self.work.training_pass(plan).tokens <= _MOST_GRAPH_TOKENS] + plans

    def _smaller_passes(self, whole: Plan) -> list[Plan]:
        """Return plans with ever smaller token budgets, down to the longest example's.

        The budgets are powers of two, since CUDA graphs come in those sizes too.
        """
        most = self.work.training_pass(whole).tokens
        least = self.work.training_pass(whole.model_copy(update={"micro_batch_size": 1})).tokens
        powers = (2**power for power in range(most.bit_length(), 0, -1))
        budgets = [tokens for tokens in powers if least * _STEP < tokens < most / _STEP]
        if least < most:
            budgets.append(least)
        return [whole.model_copy(update={"pass_tokens": tokens}) for tokens in budgets]

    def _compile(self) -> Compile:
        config = self.config
        work = self.work
        wanted = config.execution.compile
        capturable = (
            work.facts.takes_flash_attention(self.device, half=config.model.precision != "fp32")
            and work.facts.quantization(config) in ("none", "nf4", "fp4")
            and config.adapter.kind.has_fast_path
            and not (work.facts.length_dependent or work.facts.mixture)
        )
        if wanted != "auto":
            return wanted if capturable or self.device.backend == "cpu" else "none"
        if not capturable or work.steps * self._trials_left < _FEWEST_GRAPH_STEPS:
            return "none"
        # Not `full`, until that has been measured on a GPU.
        return "graphs"

    def _is_leaner(self, plan: Plan, failed: Attempt) -> bool:
        if failed.outcome == "host_oom" and plan.checkpointing == "offload":
            return False
        if failed.outcome == "load_oom" or plan.devices != failed.plan.devices:
            return plan.devices > failed.plan.devices
        if plan.compile != "none" and self.config.execution.compile == "auto":
            return False  # graphs are the first thing to go
        kinds = ("none", "recompute", "offload")
        new, old = (
            (kinds.index(p.checkpointing), -self.work.training_pass(p).tokens, p.compile == "none")
            for p in (plan, failed.plan)
        )
        return new > old

    def _correction(self, plan: Plan, predicted: int) -> float:
        """Return how wrong the prediction was for the most similar trial that has been measured."""
        measured = [
            attempt for trial in self._history for attempt in trial if attempt.outcome == "done" and attempt.peak
        ]
        if not measured:
            return 1.0
        nearest = min(
            measured,
            key=lambda a: (
                a.base != self.base,
                a.plan.checkpointing != plan.checkpointing,
                abs(math.log(a.predicted / predicted)),
            ),
        )
        return nearest.peak / nearest.predicted
