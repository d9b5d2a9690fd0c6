"""A `peft` adapter on a warm base, with all of its weights in one flat tensor.

One tensor makes clipping, the update and the NaN guard a handful of kernels, and gives CUDA graphs fixed addresses.
"""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from engine.config import AdapterConfig, TrialConfig
from engine.facts import Linear, ModelFacts
from engine.model import anatomy
from engine.model.libraries import peft
from engine.model.loading import DTYPES, int8_layers
from engine.model.saved_adapters import load_refitted


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, peft.tuners.lora.LoraLayer)}


class Buffers:
    """Room for an adapter. Later trials whose adapters fit take its first part, so earlier graphs stay valid."""

    def __init__(self, size: int, layers: int, dtype: torch.dtype, device: Any) -> None:
        self.weights = torch.zeros(size, dtype=dtype, device=device)
        self.gradients = torch.zeros_like(self.weights)
        # Tensors, so that another alpha or dropout rate needs no new graph and no new compilation.
        self.scales = torch.zeros(layers, device=device)
        self.kept_share = torch.ones((), device=device)
        self.graphs: Any = None

    def holds(self, size: int, layers: int, dtype: torch.dtype) -> bool:
        return size <= len(self.weights) and layers <= len(self.scales) and dtype == self.weights.dtype


class Adapter:
    def __init__(self, model: Any, config: TrialConfig, spare: list[Buffers]) -> None:
        """`spare` holds earlier trials' buffers, if any, and is left holding this one's."""
        self.model = model
        self.layers = lora_layers(model)
        trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        # The B matrices come last, since LoRA+ gives them a learning rate of their own.
        self.parameters = dict(sorted(trainable, key=lambda item: "lora_B" in item[0]))
        self.b_start = sum(parameter.numel() for name, parameter in trainable if "lora_B" not in name)
        dtype = DTYPES["fp32" if config.adapter.precision == "fp32" else config.model.precision]
        shapes = ((name, parameter.shape) for name, parameter in self.parameters.items())
        self.dropout = config.adapter.dropout
        # A loaded adapter may have layers that only `peft` can run, with the dropout rate built in.
        self.layout = (
            self.dropout if config.adapter.init_from else bool(self.dropout),
            config.adapter.train_tokens,
            *shapes,
        )
        """Adapters with the same layout and the same buffers can replay the same CUDA graphs."""
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        needs = sum(sizes), len(self.layers), dtype
        if not spare or not spare[0].holds(*needs):
            spare.clear()
            spare.append(Buffers(*needs, model.device))
        self.buffers = buffers = spare[0]
        self.weights = buffers.weights[: sum(sizes)]
        self.gradients = buffers.gradients[: sum(sizes)].zero_()
        self.unused_bytes = 2 * (buffers.weights.nbytes - self.weights.nbytes)
        buffers.scales[: len(self.layers)].copy_(
            torch.tensor([layer.scaling["default"] for layer in self.layers.values()])
        )
        self._copies: list[tuple[Tensor, Tensor]] = []
        """For blocks on other devices: each parameter, and its part of `weights`."""
        views = zip(self.parameters.values(), self.weights.split(sizes), self.gradients.split(sizes), strict=True)
        for parameter, weights, gradients in views:
            self._take_over(parameter, weights.view_as(parameter), gradients.view_as(parameter))
        self._modal = [*self.layers.values(), *int8_layers(model)]
        model.eval()

    def _take_over(self, parameter: Tensor, weights: Tensor, gradients: Tensor) -> None:
        weights.copy_(parameter.data.to(weights.device))
        if parameter.device == weights.device:
            parameter.data = weights
            parameter.grad = gradients
        else:
            parameter.data = parameter.data.to(weights.dtype)
            parameter.register_post_accumulate_grad_hook(partial(_collect, gradients))
            self._copies.append((parameter, weights))

    @torch.no_grad()
    def spread(self) -> None:
        """Copy `weights` to the blocks that are on other devices. Call it after every change to them."""
        for parameter, weights in self._copies:
            parameter.copy_(weights.to(parameter.device))

    def set_weights(self, values: Tensor) -> None:
        self.weights.copy_(values)
        self.spread()

    def set_training(self, training: bool) -> None:
        for module in self._modal:
            module.train(training)
        self.set_dropout(training)

    def set_dropout(self, on: bool) -> None:
        for layer in self.layers.values():
            layer.lora_dropout.train(on)
        self.buffers.kept_share.fill_(1 - self.dropout * on)

    def first_nonfinite(self, gradients: bool = False) -> str | None:
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        flat = self.gradients if gradients else self.weights
        for name, values in zip(self.parameters, flat.split(sizes), strict=True):
            if not values.isfinite().all():
                return short_name(name)
        return None

    def save(self, folder: Path) -> None:
        state = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        folder.mkdir(parents=True)
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        settings = copy.copy(self.model.peft_config["default"])
        settings.inference_mode = True
        settings.save_pretrained(folder)
        # `safetensors` ignores the umask, and would keep the weights from a colleague who shares the store.
        shutil.copymode(folder / "adapter_config.json", folder / "adapter_model.safetensors")


def _collect(gradients: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    gradients.add_(parameter.grad.to(gradients.device))
    parameter.grad = None


def short_name(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".default", "")


def _target_modules(model: nn.Module, targets: list[Linear]) -> list[str]:
    """Return the shortest names under which `peft` picks exactly the layers that we mean."""
    paths = {layer.path for layer in targets}
    chosen = {
        module
        for block in anatomy.blocks(model)
        for name, module in block.named_modules()
        if anatomy.block_path(name) in paths
    }
    wanted = [name for name, module in model.named_modules() if module in chosen]
    # `peft` also matches parameters' names, so a name such as `down_proj` can reach an MoE model's stacked experts.
    everything = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    for names in ({layer.name for layer in targets}, paths):
        endings = tuple(f".{name}" for name in names)
        stacked = tuple(re.sub(r"\b(gate|up)_proj$", "gate_up_proj", ending) for ending in endings)
        if [name for name in everything if name.endswith(endings + stacked)] == wanted:
            return sorted(names)
    return wanted


def _token_indices(model: Any, facts: ModelFacts, adapter: AdapterConfig) -> list[int] | dict[str, list[int]] | None:
    rows = facts.tokens.trained_rows(adapter)
    if not rows or facts.tokens.tied:  # `peft` follows the tie by itself
        return rows or None
    return {anatomy.path_of(model, end): rows for end in (model.get_input_embeddings(), model.get_output_embeddings())}


def _continued(model: Any, adapter: AdapterConfig, folder: Path, **options: Any) -> Any:
    settings = peft.PeftConfig.from_pretrained(str(folder))
    if hasattr(settings, "lora_dropout"):
        settings.lora_dropout = adapter.dropout
    settings.base_model_name_or_path = model.name_or_path
    prefix = settings.is_prompt_learning  # which `peft` refuses to load as trainable
    wrapped = load_refitted(model, folder, whole=False, is_trainable=not prefix, config=settings, **options)
    if prefix:
        wrapped.prompt_encoder.requires_grad_()
    return wrapped


def _wrap(model: Any, facts: ModelFacts, adapter: AdapterConfig) -> Any:
    options = {"autocast_adapter_dtype": adapter.precision == "fp32"}
    if adapter.init_from:
        return _continued(model, adapter, Path(adapter.init_from), **options)
    if not adapter.kind.adapts_layers:
        settings = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=adapter.prefix_len)
        return peft.get_peft_model(model, settings, **options)
    targets = facts.targets(adapter)
    modules = _target_modules(model, [layer for layer in targets if not layer.stacked])
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.rank,
        lora_alpha=int(alpha) if (alpha := float(adapter.resolved_alpha)).is_integer() else alpha,
        lora_dropout=adapter.dropout,
        use_rslora=adapter.rslora,
        use_dora=adapter.kind.has_magnitudes,
        target_modules=modules,
        target_parameters=sorted({layer.path for layer in targets if layer.stacked}) or None,
        trainable_token_indices=_token_indices(model, facts, adapter),
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    wrapped = peft.get_peft_model(model, settings, **options)
    # It shortens a long list, to names that may mean more when they are read again.
    wrapped.peft_config["default"].target_modules = set(modules)
    return wrapped


@contextmanager
def adapted(model: Any, facts: ModelFacts, config: TrialConfig, spare: list[Buffers]) -> Iterator[Adapter]:
    """Yield a fresh adapter. Afterwards the base is as it was."""
    torch.manual_seed(config.seed)
    wrapped = _wrap(model, facts, config.adapter)
    try:
        yield Adapter(wrapped, config, spare)
    finally:
        if not wrapped.active_peft_config.is_prompt_learning:
            wrapped.unload()
        model.eval()
