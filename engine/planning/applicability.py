"""Settings that do nothing in a trial, and combinations that cannot work. Both are known before it runs."""

import json
from collections.abc import Collection, Iterator

from engine.config import DEFAULTS, AdapterConfig, TrialConfig
from engine.facts import Device, ModelFacts
from engine.failures.modes import Finding
from engine.planning.workload import Workload
from engine.units import counted

_ADAM = ("optimizer.eps", "optimizer.beta1", "optimizer.beta2")
_LORA = (
    *(f"adapter.{key}" for key in ("targets", "rank", "alpha", "alpha_ratio", "dropout", "rslora")),
    "optimizer.loraplus_ratio",
)


def idle_settings(config: TrialConfig, quantization: str) -> dict[str, str]:
    """Return the settings that the others leave with no effect, each with the reason."""
    optimizer = config.optimizer
    rules = (
        (("model.int8_threshold",), quantization != "int8", "without model.quantization: int8"),
        (_ADAM, optimizer.name == "sgd", "with optimizer.name: sgd"),
        (_LORA, not config.adapter.kind.adapts_layers, "with adapter.method: prefix"),
        (("adapter.prefix_len",), config.adapter.kind.adapts_layers, "without adapter.method: prefix"),
        (("optimizer.step_size", "optimizer.gamma"), optimizer.schedule != "step", "without optimizer.schedule: step"),
        (("train.beta",), config.train.loss == "sft", "with train.loss: sft"),
        (("adapter.precision",), config.model.precision == "fp32", "when model.precision is fp32"),
        (("train.eval_every", "generation.examples"), config.data.eval == "none", "with data.eval: none"),
    )
    return {key: reason for keys, applies, reason in rules if applies for key in keys}


def inert(config: TrialConfig, facts: ModelFacts, device: Device, swept: Collection[str]) -> Iterator[str]:
    """Yield the notices about hardware that goes unused, and settings that were sampled or changed to no effect."""
    yield from (f"{device.host}: {notice}" for notice in device.notices)
    if any(device.taken):
        yield f"{device.host}: {device.describe_taken()}, so trials are planned for what is free"
    if config.devices > len(device.memories):
        has = counted(len(device.memories), "GPU") if device.backend == "cuda" else "no CUDA GPU"
        yield f"execution.devices_per_trial is {config.devices}, and this worker has {has}"
    quantization = facts.quantization(config)
    optimizer = config.optimizer
    stored = facts.quantized or facts.expanded
    idle = idle_settings(config, quantization)
    if stored:
        idle["model.quantization"] = f"on a checkpoint that is already {stored}"
    values = config.flat()
    for key, reason in idle.items():
        if key in swept or values[key] not in (DEFAULTS[key], 0 if "examples" in key else None):
            yield f"{key} has no effect {reason}"
    if device.backend == "cpu" and quantization == "int8":
        yield "model.int8_threshold has no effect on training on a CPU; here it changes only the evaluation"
    if device.backend != "cuda":
        if optimizer.name == "paged_adamw_8bit":
            yield "optimizer.name: paged_adamw_8bit pages only on CUDA; here it is adamw_8bit"
        if config.execution.checkpointing == "offload":
            yield "execution.checkpointing: offload has no other memory to offload to here; it recomputes in tiles"
        if config.execution.compile in ("graphs", "full"):
            yield "execution.compile captures graphs only on CUDA"


def model_notices(work: Workload) -> Iterator[str]:
    """Yield what a user would not expect of this model under these settings."""
    config = work.config
    facts = work.facts
    name = config.model.name
    trained = config.adapter.train_tokens
    if not set(facts.tokens.untrained) <= set(trained) and not all(work.train.plain):
        tokens = json.dumps(list(dict.fromkeys([*trained, *facts.tokens.untrained])), ensure_ascii=False)
        yield (
            f"{name} looks like a base model: its chat template ends a turn with a token that it does not stop on, "
            f"so its answers may never end. Set `adapter.train_tokens: {tokens}`."
        )
    if facts.expanded:
        yield f"{name} is stored as {facts.expanded}, which cannot train, so it is expanded to {config.model.precision}"
    stacked = sum(layer.parameters for layer in facts.linears if layer.stacked)
    if stacked and facts.quantization(config) in ("int8", "nf4", "fp4"):
        yield (
            f"bitsandbytes cannot quantize the routed experts of {name}, which are {stacked / facts.parameters:.0%} "
            f"of its weights. They stay in {config.model.precision}"
        )


def _unsupported_adapter(adapter: AdapterConfig, facts: ModelFacts) -> Finding | None:
    if not adapter.kind.adapts_layers:
        if adapter.train_tokens:
            return Finding("unsupported", "peft trains no tokens beside a prefix", "Set `adapter.method: lora`.")
        if not facts.takes_prefix:
            evidence = "prefix tuning on recurrent layers or latent attention, whose cache peft cannot fill"
            return Finding("unsupported", evidence, "Set `adapter.method: lora`.")
    elif (adapter.kind.has_magnitudes or adapter.dropout) and any(layer.stacked for layer in facts.targets(adapter)):
        return Finding(
            "unsupported",
            "DoRA or dropout on routed experts: peft adapts their weights, and never sees their inputs",
            "Set `adapter.method: lora` and `adapter.dropout: 0`, or leave `experts` out of `adapter.targets`.",
        )
    return None


def unsupported(config: TrialConfig, facts: ModelFacts, device: Device) -> Finding | None:
    finding = _unsupported_adapter(config.adapter, facts)
    if finding:
        return finding
    if config.adapter.kind.has_magnitudes and facts.quantization(config) == "int8":
        return Finding(
            "unsupported",
            "DoRA on an int8 base: peft and bitsandbytes crash on its second forward pass",
            "Set `model.quantization: nf4` or `adapter.method: lora`.",
        )
    if config.adapter.virtual_tokens and config.execution.checkpointing in ("recompute", "offload"):
        return Finding(
            "unsupported",
            "prefix tuning with checkpointing: the prefix lives in the attention cache, which cannot be recomputed",
            "Set `execution.checkpointing: auto`, or `adapter.method: lora`.",
        )
    if device.half_attention_leaks and config.model.precision != "fp32":
        return Finding(
            "unsupported",
            f"{config.model.precision} on MPS: before PyTorch 2.13, its attention sees future tokens",
            "Install torch 2.13 or newer, or set `model.precision: fp32`.",
        )
    if config.train.loss == "kto" and config.train.batch_size == 1:
        return Finding(
            "unsupported",
            "KTO with a batch of one: its baseline puts each answer after another example's prompt",
            "Set `train.batch_size: 2` or more. The batch is split to fit whatever its size.",
        )
    if device.backend == "mps" and config.optimizer.name.endswith("8bit"):
        return Finding(
            "unsupported", "8-bit optimizers on MPS: bitsandbytes has no kernel", "Set `optimizer.name: adamw`."
        )
    return None


def risks(config: TrialConfig, facts: ModelFacts, device: Device) -> Iterator[str]:
    """Yield the combinations that are known to fail."""
    finding = unsupported(config, facts, device)
    if finding:
        yield f"unsupported: {finding.evidence}. {finding.remedy}"
    in_fp16 = config.model.precision == "fp16" and config.adapter.precision == "model"
    if in_fp16 and config.optimizer.name in ("adam", "adamw") and config.optimizer.eps < 1e-4:
        yield (
            "nonfinite: with fp16 adapters, Adam gives NaN within a few steps when optimizer.eps is under 1e-4. "
            "Raise `optimizer.eps`, or set `adapter.precision: fp32`."
        )
    if config.model.precision == "bf16" and device.backend != "cpu" and not device.native_bf16:
        yield "slow: this device has no native bf16. Set `model.precision: fp16`."
    if config.model.precision == "fp16" and device.backend == "cpu":
        yield "slow: most CPUs run fp16 many times slower than fp32."
