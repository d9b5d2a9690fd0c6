"""Reading a model's structure: its blocks, their linear layers, and what memory depends on."""

import re
from collections import Counter
from typing import Any

from torch import nn

from engine.facts import Linear, ModelFacts

_GROUPS = {"attention": r"attn|attention", "mlp": r"mlp|feed_forward|ffn|moe|expert|^fc\d"}
# These are written as several operations, each of which keeps a tensor.
_EXTRA_ACTIVATION_TENSORS = {"gelu_new": 3, "gelu_fast": 5, "quick_gelu": 1}


def blocks(model: nn.Module) -> nn.ModuleList:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda found: sum(parameter.numel() for parameter in found.parameters()))


def linear_size(module: Any) -> tuple[int, int] | None:
    if type(module).__name__ == "Conv1D":  # GPT-2's linear layer
        return module.nx, module.nf
    return (module.in_features, module.out_features) if hasattr(module, "in_features") else None


def block_path(name: str) -> str:
    """A path inside a block, the same for each of a mixture's experts."""
    return re.sub(r"\.\d+(?=\.)", "", name)


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def _linears(layers: nn.ModuleList) -> tuple[Linear, ...]:
    found = Counter(
        (block_path(name), *size)
        for layer in layers
        for name, module in layer.named_modules()
        if (size := linear_size(module))
    )
    return tuple(
        Linear.model_validate(
            {
                "path": path,
                "group": next((group for group, words in _GROUPS.items() if re.search(words, path.lower())), "other"),
                "inputs": inputs,
                "outputs": outputs,
                "count": count,
            }
        )
        for (path, inputs, outputs), count in found.items()
    )


def _positions(config: Any, rope: dict[str, Any]) -> int | None:
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "seq_length", None)
    if positions and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        original = rope.get("original_max_position_embeddings") or positions
        return max(positions, int(original * (rope.get("factor") or 1)))
    return positions


def _own_quantization(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    return "int8" if settings.get("load_in_8bit") else str(settings.get("quant_method"))


def describe(model: Any, revision: str | None) -> ModelFacts:
    """Takes an unquantized model, which may be on the meta device."""
    config = model.config.get_text_config()
    layers = blocks(model)
    linears = _linears(layers)
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    hidden = getattr(config, "hidden_size", hidden)
    heads = getattr(config, "num_attention_heads", None) or 1
    head_width = getattr(config, "head_dim", None) or hidden // heads
    query_width = heads * head_width
    key_width = (getattr(config, "num_key_value_heads", None) or heads) * head_width
    mlp = [layer for layer in linears if layer.group == "mlp"]
    mlp_width = max((layer.inputs for layer in mlp), default=4 * hidden)
    gated = not mlp or len(mlp) > 2 or max(layer.outputs for layer in mlp) > mlp_width
    if experts := getattr(config, "num_experts_per_tok", None):
        mlp_width = experts * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size)
    activation = getattr(config, "activation_function", None) or getattr(config, "hidden_act", "")
    norm_widths = {"q_norm": query_width, "k_norm": key_width}
    rope = getattr(config, "rope_parameters", None) or {}
    layer_types = set(getattr(config, "layer_types", None) or ())
    return ModelFacts(
        revision=revision,
        layers=len(layers),
        hidden=hidden,
        query_width=query_width,
        key_width=key_width,
        heads=heads,
        mlp_width=mlp_width,
        mlp_tensors=(3 if gated else 1) + _EXTRA_ACTIVATION_TENSORS.get(str(activation), 0),
        norm_width=sum(
            norm_widths.get(name.rpartition(".")[2], hidden) for name, m in layers[0].named_modules() if is_norm(m)
        ),
        vocabulary=vocabulary,
        positions=_positions(config, rope),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        linears=linears,
        quantized=_own_quantization(model.config),
        packable=(
            type(model).__module__.startswith("transformers.models.")
            and bool(getattr(model, "_supports_attention_backend", False))
            and not getattr(model, "_is_stateful", False)
            and layer_types <= {"full_attention", "sliding_attention"}
            and not any(name.endswith("sinks") for name, _ in layers.named_parameters())
        ),
        mixture=bool(experts),
        softcaps_attention=bool(getattr(config, "attn_logit_softcapping", None)),
        length_dependent=rope.get("rope_type") in ("dynamic", "longrope"),
    )
