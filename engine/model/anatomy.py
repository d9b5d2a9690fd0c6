"""Reading a model's structure: its blocks, their linear layers, and what memory depends on."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from engine.facts import Group, Linear, ModelFacts
from engine.model import checkpoint

_GROUPS: dict[Group, str] = {"attention": r"attn|attention", "mlp": r"mlp|feed_forward|ffn|moe|expert|^fc\d"}
_ROUTER = r"(^|\.)(gate|router|shared_expert_gate)(\.|$)"
# These are written as several operations, each of which keeps a tensor.
_EXTRA_ACTIVATION_TENSORS = {"gelu_new": 3, "gelu_fast": 5, "quick_gelu": 1}
# `peft` refuses to adapt their `out_proj`.
_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def _language_model(model: Any) -> Any:
    if model.config.get_text_config() is model.config:
        return model
    return model.get_decoder()


def blocks(model: Any) -> nn.ModuleList:
    """Return the language model's blocks, even where a vision tower is larger."""
    lists = [module for module in _language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda found: sum(parameter.numel() for parameter in found.parameters()))


def path_of(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def blocks_path(model: nn.Module) -> str:
    return path_of(model, blocks(model))


def linear_size(module: Any) -> tuple[int, int] | None:
    if type(module).__name__ == "Conv1D":  # GPT-2's linear layer
        return module.nx, module.nf
    if hasattr(module, "in_features"):
        return (module.in_features, module.out_features)
    return None


def block_path(name: str) -> str:
    """Return a path inside a block without its indices, so that all of an MoE layer's experts have the same."""
    return re.sub(r"\.\d+(?=\.)", "", name)


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def _group(path: str, mixture: bool) -> Group:
    if "experts" in path.split(".")[:-1]:
        return "experts"
    if mixture and re.search(_ROUTER, path):
        return "router"
    return next((group for group, words in _GROUPS.items() if re.search(words, path.lower())), "other")


def _linears_of(block: nn.Module, model_type: str) -> Iterator[Linear]:
    modules = dict(block.named_modules())
    mixture = any(name.endswith("experts") for name in modules)
    for name, module in modules.items():
        path = block_path(name)
        size = linear_size(module)
        if size:
            group = _group(path, mixture)
            plain = type(module).__name__ in ("Linear", "Conv1D")
            # Mamba reads the weight of `dt_proj` without calling it. A router that is no plain linear layer returns
            # more than the result of its matrix multiplication.
            fixed = name.endswith("dt_proj") or (group == "router" and not plain)
            fixed |= name.endswith("out_proj") and model_type in _MAMBAS
            yield Linear(
                path=path, group=group, inputs=size[0], outputs=size[1], count=1, quantizable=plain, adaptable=not fixed
            )
        elif _group(f"{path}.weight", mixture) == "experts":
            for leaf, weight in module.named_parameters(recurse=False):
                if weight.dim() == 3:
                    count, outputs, inputs = weight.shape
                    if getattr(module, "is_transposed", False):
                        inputs, outputs = outputs, inputs
                    sizes = {"inputs": inputs, "outputs": outputs, "count": count}
                    yield Linear(path=f"{path}.{leaf}", group="experts", stacked=True, quantizable=False, **sizes)


def _linears(layers: nn.ModuleList, model_type: str) -> tuple[Linear, ...]:
    found = Counter(linear for block in layers for linear in _linears_of(block, model_type))
    return tuple(linear.model_copy(update={"count": linear.count * times}) for linear, times in found.items())


def _positions(config: Any, rope: dict[str, Any]) -> int | None:
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "seq_length", None)
    if positions and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        original = rope.get("original_max_position_embeddings") or positions
        return max(positions, int(original * (rope.get("factor") or 1)))
    return positions


def _head_widths(config: Any, hidden: int) -> tuple[int, int]:
    latent = getattr(config, "qk_nope_head_dim", None)
    if latent:
        return latent + config.qk_rope_head_dim, config.v_head_dim
    width = getattr(config, "head_dim", None) or hidden // (getattr(config, "num_attention_heads", None) or 1)
    return width, getattr(config, "v_head_dim", None) or width


def _hides_window(config: Any, layers: nn.ModuleList) -> bool:
    """Return True if it has a sliding window, and puts it only in the mask, which packed attention never sees."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if not getattr(config, "sliding_window", None) or "sliding_attention" not in layer_types:
        return False
    kinds = {type(module) for module in layers.modules() if "Attention" in type(module).__name__}
    return not any("sliding_window=" in inspect.getsource(kind.forward) for kind in kinds)


def _is_packable(model: Any, config: Any, layers: nn.ModuleList) -> bool:
    return (
        type(model).__module__.startswith("transformers.models.")
        and all(getattr(part, "_supports_attention_backend", False) for part in (model, _language_model(model)))
        and _only_attends(model, config)
        and "chunked_attention" not in (getattr(config, "layer_types", None) or ())
        and not any(name.endswith("sinks") for name, _ in layers.named_parameters())
        and not _hides_window(config, layers)
    )


def _only_attends(model: Any, config: Any) -> bool:
    """No block carries a recurrent state or a convolution from one token to the next."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    attending = {"full_attention", "sliding_attention", "chunked_attention"}
    return not getattr(model, "_is_stateful", False) and layer_types <= attending


def describe(model: Any, revision: str | None) -> ModelFacts:
    """Return the facts of an unquantized model, which may be on the meta device."""
    config = model.config.get_text_config()
    layers = blocks(model)
    linears = _linears(layers, model.config.model_type)
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    # Where blocks differ, as Gemma 4's heads do, the one with the widest heads stands for all.
    if getattr(config, "is_heterogeneous", False):
        configs = list(config.per_layer_config)
    else:
        configs = [config]
    hidden = getattr(configs[0], "hidden_size", hidden)
    head_widths = {_head_widths(each, hidden): each for each in configs}
    (head_width, _), config = max(head_widths.items(), key=lambda item: item[0])
    heads = getattr(config, "num_attention_heads", None) or 1
    query_width = heads * head_width
    key_width = (getattr(config, "num_key_value_heads", None) or heads) * head_width
    mlp = [layer for layer in linears if layer.group == "mlp"]
    mlp_width = max((layer.inputs for layer in mlp), default=4 * hidden)
    gated = not mlp or len(mlp) > 2 or max(layer.outputs for layer in mlp) > mlp_width
    routed = [layer for layer in linears if layer.group == "experts"]
    if routed:
        chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
        width = next((layer.inputs for layer in routed if layer.name in ("down_proj", "w2")), routed[-1].inputs)
        shared = [layer.inputs for layer in mlp if "shared" in layer.path]
        mlp_width = chosen * width + max(shared, default=0)
    activation = getattr(config, "activation_function", None) or getattr(config, "hidden_act", "")
    norm_widths = {"q_norm": query_width, "k_norm": key_width}
    rope = getattr(config, "rope_parameters", None) or {}
    stored = checkpoint.stored_format(model.config)
    expanded = stored in checkpoint.EXPANDED_FORMATS
    return ModelFacts(
        revision=revision,
        auto_class=checkpoint.auto_class(model.config),
        blocks=path_of(model, layers),
        layers=len(layers),
        hidden=hidden,
        query_width=query_width,
        key_width=key_width,
        heads=heads,
        head_widths=tuple(sorted(head_widths)),
        mlp_width=mlp_width,
        mlp_tensors=(3 if gated else 1) + _EXTRA_ACTIVATION_TENSORS.get(str(activation), 0),
        norm_width=sum(
            norm_widths.get(name.rpartition(".")[2], hidden) for name, m in layers[0].named_modules() if is_norm(m)
        ),
        vocabulary=vocabulary,
        positions=_positions(config, rope),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        linears=linears,
        quantized=None if expanded else stored,
        expanded=stored if expanded else None,
        stored_compute=checkpoint.stored_compute(model.config),
        packable=_is_packable(model, config, layers),
        takes_prefix=_only_attends(model, config) and not getattr(config, "kv_lora_rank", None),
        mixture=bool(routed or getattr(config, "num_experts_per_tok", None)),
        softcaps_attention=bool(getattr(config, "attn_logit_softcapping", None)),
        length_dependent=rope.get("rope_type") in ("dynamic", "longrope"),
    )
