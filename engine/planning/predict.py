"""Predicting peak memory from a model's shape: what autograd keeps for each token, added up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from engine.config import ModelConfig, TrialConfig
from engine.data.batches import fixed_size
from engine.facts import Device, Linear, ModelFacts
from engine.planning.sizes import ATTENTION_BLOCK, TILE_TOKENS, loss_rows
from engine.planning.workload import Pass
from engine.protocol import Plan

_QUANTIZED_BYTES = {"int8": 1.0, "fp8": 1.0, "nf4": 0.516, "fp4": 0.516}
_OTHER_QUANTIZED_BYTES = 0.55  # GPTQ, AWQ and the like
_OUTPUT_LAYERS = {"o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "dense_4h_to_h", "wo", "w2"}
# Library code that a first step brings in, and workspaces for matrix multiplications.
_RUNTIME_BYTES = {"cpu": 90 * 2**20, "cuda": 64 * 2**20, "mps": 0}
# A CPU's figure is resident memory, which includes the gaps that malloc leaves between tensors. Plans
# with checkpointing make it leave none.
_HEAP_SLACK = 1.3


@dataclass(frozen=True)
class Estimate:
    """The parts of a predicted memory peak, in bytes."""

    runtime: int
    weights: int
    adapter: int
    """The adapter's weights, gradients and optimizer state."""
    activations: int
    loss: int
    graphs: int = 0
    """Reserved for CUDA graphs, beside the peak."""
    host: int = 0
    """RAM that offloading takes."""

    @property
    def peak(self) -> int:
        return self.runtime + self.weights + self.adapter + self.activations + self.loss


def _element(config: TrialConfig) -> int:
    return 4 if config.model.precision == "fp32" else 2


def _adapter_element(config: TrialConfig) -> int:
    return 4 if config.adapter.precision == "fp32" else _element(config)


def _targets(config: TrialConfig, facts: ModelFacts) -> list[Linear]:
    return facts.targets(config.adapter)


def layer_parameters(config: TrialConfig, layer: Linear) -> int:
    magnitudes = layer.outputs if config.adapter.kind.has_magnitudes else 0
    return (config.adapter.rank * (layer.inputs + layer.outputs) + magnitudes) * layer.count


def token_parameters(config: TrialConfig, facts: ModelFacts) -> int:
    tokens = facts.tokens
    return len(tokens.trained_rows(config.adapter)) * tokens.width * (1 if tokens.tied else 2)


def adapter_parameters(config: TrialConfig, facts: ModelFacts) -> int:
    adapter = config.adapter
    if not adapter.kind.adapts_layers:
        return adapter.prefix_len * facts.layers * 2 * facts.key_width
    return token_parameters(config, facts) + sum(layer_parameters(config, layer) for layer in _targets(config, facts))


def adapter_file_bytes(config: TrialConfig, facts: ModelFacts) -> int:
    return adapter_parameters(config, facts) * _adapter_element(config)


def weight_bytes(model: ModelConfig, facts: ModelFacts) -> float:
    quantization = facts.loaded_as(model)
    element = 4 if model.precision == "fp32" else 2
    if quantization == "none":
        return facts.parameters * element
    linear = sum(layer.parameters for layer in facts.linears if layer.quantizable)
    return linear * _QUANTIZED_BYTES.get(quantization, _OTHER_QUANTIZED_BYTES) + (facts.parameters - linear) * element


def part_of(facts: ModelFacts, blocks: int, is_first: bool) -> ModelFacts:
    """Return the part of a split model that one GPU holds. The first also has all that is outside the blocks."""
    linears = tuple(
        layer.model_copy(update={"count": math.ceil(layer.count * blocks / facts.layers)}) for layer in facts.linears
    )
    parameters = sum(layer.parameters for layer in linears)
    if is_first:
        parameters += facts.parameters - sum(layer.parameters for layer in facts.linears)
    return facts.model_copy(update={"layers": blocks, "linears": linears, "parameters": parameters})


def _adapter_inputs(config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, group: str) -> float:
    """Return the bytes a token that one block's adapters keep, in its attention or in its MLP."""
    adapter = config.adapter
    element = _element(config)
    layers = [
        layer for layer in facts.linears if not layer.stacked and (layer.group == "attention") == (group == "attention")
    ]
    targets = [layer for layer in _targets(config, facts) if layer in layers]
    if plan.packed and adapter.kind.has_fast_path:
        computes_in = element
    else:
        computes_in = _adapter_element(config)
    kept = len(targets) * adapter.rank * computes_in
    if adapter.kind.has_magnitudes:
        kept += sum(layer.outputs for layer in targets) * 2 * computes_in
    if adapter.dropout or computes_in != element:  # each has a copy of its own
        mask = 0
        if adapter.dropout:
            mask = 1 if device.backend == "cuda" else computes_in
        return kept + sum(layer.inputs for layer in targets) * (computes_in + mask)
    if facts.quantization(config) == "int8" and device.backend == "cpu":  # these layers keep their inputs anyway
        targets = layers
    shared = {layer.name in _OUTPUT_LAYERS: layer.inputs for layer in targets}
    if group == "attention" and (not plan.packed or facts.takes_flash_attention(device, element == 2)):
        shared.pop(True, None)  # attention keeps the same tensor
    return kept + sum(shared.values()) * element


def _activations(config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, size: Pass) -> tuple[float, float]:
    """Return what the forward pass keeps, and what the backward pass of one block needs beside it."""
    element = _element(config)
    tokens = size.tokens
    hidden, query, key, mlp = (element * w for w in (facts.hidden, facts.query_width, facts.key_width, facts.mlp_width))
    if device.backend != "cpu" and not (plan.packed and facts.takes_flash_attention(device, element == 2)):
        key = query  # grouped heads are repeated
    attention = 2 * query + 2 * key + _adapter_inputs(config, facts, device, plan, "attention")
    if facts.softcaps_attention or device.backend == "mps":
        attention += facts.heads * 8 * (min(size.longest, ATTENTION_BLOCK) if plan.packed else size.longest)
    tokenwise = 4 * facts.norm_width + facts.mlp_tensors * mlp + _adapter_inputs(config, facts, device, plan, "mlp")
    gradients = mlp + 2 * hidden
    repeated = size.repeated * 2 * key
    if size.repeated and not facts.takes_flash_attention(device, element == 2):  # idle queries, or else a mask
        repeated += size.repeated * 2 * query if size.repeated <= tokens else tokens * size.longest * element
    if plan.checkpointing == "none":
        return facts.layers * (tokens * (attention + tokenwise) + repeated), tokens * gradients
    if plan.checkpointing == "offload" and device.backend == "cuda":
        inputs = 0
    else:
        inputs = tokens * facts.layers * hidden
    if plan.checkpointing == "recompute":
        return inputs, tokens * (attention + tokenwise + gradients + hidden) + repeated
    # Attention's backward pass holds gradients for every head of Q, K and V, and one more for Q in fp32.
    around_attention = attention + 3 * hidden + 4 * query + 4 * facts.query_width
    return inputs, tokens * around_attention + 2 * repeated + min(tokens, TILE_TOKENS) * (tokenwise + gradients)


def _updated_experts(config: TrialConfig, facts: ModelFacts) -> int:
    """Return the bytes of one block's adapted stacked experts, of which `peft` makes an updated copy."""
    stacked = sum(layer.parameters for layer in _targets(config, facts) if layer.stacked)
    return stacked * _element(config) // facts.layers


def _logits(facts: ModelFacts, device: Device, size: Pass) -> int:
    return 8 * min(size.labelled, loss_rows(facts.vocabulary, device.backend)) * facts.vocabulary


def _loss(config: TrialConfig, facts: ModelFacts, device: Device, size: Pass) -> float:
    return _logits(facts, device, size) + 2 * size.labelled * facts.hidden * _element(config)


def _adapter_and_optimizer(config: TrialConfig, facts: ModelFacts, device: Device) -> int:
    own = _adapter_element(config)
    state = {"sgd": 0, "adam": 2 * own, "adamw": 2 * own}.get(config.optimizer.name, 2)
    # A CPU also holds the best adapter so far, and the first one where that may be a reference.
    copies = 3 + (config.train.loss != "sft") if device.backend == "cpu" else 2
    return adapter_parameters(config, facts) * (copies * own + state)


def _resting(config: TrialConfig, facts: ModelFacts, device: Device) -> tuple[int, int]:
    """Return the runtime and the weights."""
    unpacked = 0
    if facts.quantization(config) != "none" or config.adapter.kind.has_magnitudes:
        unpacked = max(layer.inputs * layer.outputs for layer in facts.linears) * _element(config)
        unpacked *= 6 if config.adapter.kind.has_magnitudes else 1
    return device.resident + _RUNTIME_BYTES[device.backend], int(weight_bytes(config.model, facts) + unpacked)


def _shares(
    config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, size: Pass
) -> Iterator[tuple[ModelFacts, Pass, int]]:
    """Yield each device's part of the model, of the micro-batch, and of the adapter's bytes."""
    first = part_of(facts, plan.layers[0], is_first=True) if plan.layers else facts
    yield first, size, _adapter_and_optimizer(config, facts, device)
    for blocks in plan.layers[1:]:
        part = part_of(facts, blocks, is_first=False)
        yield part, replace(size, labelled=0), adapter_file_bytes(config, part)


def predict_each(config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, size: Pass) -> list[Estimate]:
    """Return the peak of a training pass of this size, on each of the plan's devices."""
    shares = _shares(config, facts, device, plan, size)
    estimates = [_predict(config, part, device, plan, own, adapter) for part, own, adapter in shares]
    host = sum(estimate.host for estimate in estimates)
    return [replace(estimate, host=host) for estimate in estimates]


def predict(config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, size: Pass) -> Estimate:
    """Return the peak of a training pass of this size, on the fullest device."""
    return max(predict_each(config, facts, device, plan, size), key=lambda estimate: estimate.peak)


def _predict(config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, size: Pass, adapter: int) -> Estimate:
    if plan.compile != "none":
        size = replace(size, tokens=fixed_size(size.tokens + plan.shared))
    kept, working = _activations(config, facts, device, plan, size)
    if plan.packed and plan.checkpointing == "none" and _element(config) < _adapter_element(config):
        kept += adapter_parameters(config, facts) * _element(config)  # its weights, cast for this pass
    kept += _updated_experts(config, facts) * (facts.layers if plan.checkpointing == "none" else 1)
    working += _updated_experts(config, facts)  # the copy's gradient
    loss = _loss(config, facts, device, size)
    # The logits are gone before the backward pass begins.
    working = max(0, working - _logits(facts, device, size))
    activations = (kept + working) * (_HEAP_SLACK if device.backend == "cpu" and plan.checkpointing == "none" else 1)
    offloaded = plan.checkpointing == "offload" and device.backend == "cuda"
    runtime, weights = _resting(config, facts, device)
    return Estimate(
        runtime=runtime,
        weights=weights,
        adapter=adapter,
        activations=int(activations),
        loss=int(loss),
        graphs=int(activations + loss) if plan.compile != "none" and device.backend == "cuda" else 0,
        host=size.tokens * facts.layers * facts.hidden * _element(config) if offloaded else 0,
    )


def predict_scoring(
    config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, size: Pass, answering_tokens: int
) -> int:
    """Return the peak of an evaluation pass, on the fullest device."""
    shares = _shares(config, facts, device, plan, size)
    return max(adapter + _scoring(config, part, device, plan, own, answering_tokens) for part, own, adapter in shares)


def _scoring(
    config: TrialConfig, facts: ModelFacts, device: Device, plan: Plan, size: Pass, answering_tokens: int
) -> int:
    """Return one device's peak while scoring. On a padded plan, `peft`'s layers use the adapter's precision."""
    element = _element(config)
    lean = plan.packed and config.adapter.kind.has_fast_path
    if plan.checkpointing == "offload":
        tokenwise = min(size.tokens, TILE_TOKENS)
    else:
        tokenwise = size.tokens
    widest = 2 * element + 2 * (element if lean else _adapter_element(config))
    working = size.tokens * facts.hidden * (widest + 4 * element) + tokenwise * facts.mlp_width * widest
    working += _updated_experts(config, facts) + size.repeated * 2 * facts.query_width * element
    if config.adapter.train_tokens and not plan.packed:  # `peft` copies the table to put their rows in
        working += facts.vocabulary * facts.tokens.width * element
    kept = answering_tokens * facts.layers * 2 * facts.key_width * element
    if lean and element < _adapter_element(config):
        kept += adapter_parameters(config, facts) * element
    return sum(_resting(config, facts, device)) + kept + int(max(working, _loss(config, facts, device, size)))
