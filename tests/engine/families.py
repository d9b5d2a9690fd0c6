"""Tiny random checkpoints of the families that people use, with the class and the files of their real ones."""

from dataclasses import dataclass, field

import torch

from engine.model.libraries import transformers
from engine.model.tiny import _SHAPE, byte_tokenizer

SHARP = {"initializer_range": 0.2}  # so that attention, caps and scales all matter


@dataclass(frozen=True)
class Family:
    shape: dict = field(default_factory=dict)
    """What the language model's config needs beside the common shape. None leaves a common key out."""
    around: dict | None = None
    """The rest of a multimodal config, in which the language model's is `text_config`."""
    packed: bool = True
    """Whether it should train packed, the fastest plan."""


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | more}


_WINDOW = {"sliding_window": 8}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_TIED = {"tie_word_embeddings": True}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "head_dim": None,
}
_GROUPED = _ROUTED | {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 48}
_GEMMA4 = _ALTERNATING | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 264}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 4, "mamba_chunk_size": 16}
_EYES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP = _EYES | {"image_size": 16, "patch_size": 8}
_QWEN_EYES = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_EYES = {"vision_config": _QWEN_EYES | {"num_position_embeddings": 16}}
_QWEN3_5 = _DELTA_NET | _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(_WINDOW),
    "qwen2": Family(_TIED),
    "qwen3": Family(),
    "gemma": Family(),
    "gemma2": Family(_WINDOW | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 3.0}),
    "gemma3_text": Family(_ALTERNATING),
    "gemma4_text": Family(_GEMMA4),
    "glm4": Family(),
    "phi": Family(),
    "phi3": Family(),
    "granite": Family({"logits_scaling": 4.0, "attention_multiplier": 0.3}),
    "cohere": Family({"logit_scale": 0.25}),
    "cohere2": Family(_ALTERNATING | {"logit_scale": 0.25}),
    "olmo2": Family(),
    "olmo3": Family(_ALTERNATING),
    "smollm3": Family({"no_rope_layer_interval": 2}),
    "starcoder2": Family(_WINDOW),
    "gpt2": Family({"max_position_embeddings": 512, "num_key_value_heads": None}),
    "gpt_neox": Family({"num_key_value_heads": None}),
    "opt": Family({"ffn_dim": 128, "max_position_embeddings": 512, "num_key_value_heads": None, "init_std": 0.2}),
    "falcon": Family({"head_dim": None, "num_key_value_heads": None}, packed=False),
    # Mixtures of experts
    "mixtral": Family({"num_local_experts": 4}),
    "qwen2_moe": Family(_SHARED),
    "qwen3_moe": Family(_ROUTED | {"num_experts": 4}),
    "glm4_moe": Family(_GROUPED | {"first_k_dense_replace": 1}),
    "deepseek_v3": Family(_GROUPED | _LATENT | {"first_k_dense_replace": 1}),
    "olmoe": Family({"num_experts": 4, "num_experts_per_tok": 2}),
    "granitemoe": Family({"num_local_experts": 4}),
    "phimoe": Family(_WINDOW | {"num_local_experts": 4}, packed=False),
    "gpt_oss": Family(_ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2}, packed=False),
    # Recurrent and hybrid
    "mamba": Family({"state_size": 4}, packed=False),
    "lfm2": Family({"layer_types": ["conv", "full_attention"]}, packed=False),
    "qwen3_next": Family(_DELTA_NET | _SHARED, packed=False),
    "falcon_h1": Family(_MAMBA | {"mamba_d_ssm": 128}, packed=False),
    "granitemoehybrid": Family(
        _MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 48},
        packed=False,
    ),
    # Multimodal
    "gemma3": Family(_ALTERNATING, {"vision_config": _SIGLIP, "mm_tokens_per_image": 4}),
    "gemma4": Family(
        _GEMMA4 | {"pad_token_id": 0},
        {"vision_config": _EYES | {"num_key_value_heads": 2, "position_embedding_size": 16}},
    ),
    "mistral3": Family({"model_type": "mistral"}, {"vision_config": _SIGLIP | {"model_type": "pixtral"}}),
    "llava": Family({"model_type": "llama"}, {"vision_config": _SIGLIP | {"model_type": "clip_vision_model"}}),
    "qwen2_5_vl": Family(_rope(mrope_section=[2, 3, 3]), {"vision_config": _QWEN_EYES}),
    "qwen3_vl": Family(_rope(mrope_section=[4, 2, 2], mrope_interleaved=True), _QWEN3_EYES),
    "qwen3_5": Family(_QWEN3_5, _QWEN3_EYES, packed=False),
    "qwen3_5_moe": Family(_QWEN3_5 | _SHARED, _QWEN3_EYES, packed=False),
    "llama4": Family(
        {"num_local_experts": 4, "intermediate_size_mlp": 96, "attention_chunk_size": 16, "no_rope_layers": [1, 0]},
        {"vision_config": _SIGLIP | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}},
        packed=False,
    ),
}


def family_config(kind, **changes):
    family = FAMILIES[kind]
    shape = {key: value for key, value in (_SHAPE | SHARP | family.shape | changes).items() if value is not None}
    shape.setdefault("pad_token_id", None)
    if family.around is None:
        return transformers.AutoConfig.for_model(kind, **shape)
    around = {key: dict(value) if isinstance(value, dict) else value for key, value in family.around.items()}
    return transformers.AutoConfig.for_model(kind, text_config=shape, **around)


def auto_class(kind):
    multimodal = FAMILIES[kind].around is not None
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def save_family(folder, kind, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    auto_class(kind).from_config(family_config(kind, **changes), dtype=dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_quantized(folder, kind):
    """As the Hub's 4-bit and 8-bit copies are: all else in bf16."""
    bits = transformers.BitsAndBytesConfig(
        load_in_8bit=kind == "int8",
        load_in_4bit=kind != "int8",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    options = {"quantization_config": bits, "dtype": torch.bfloat16, "device_map": "cpu"}
    original = save_family(folder / "original", "qwen2")
    transformers.AutoModelForCausalLM.from_pretrained(original, **options).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


# The families that every execution plan is run on, with their settings.
SMALL_FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 8},
    "gemma": {},
    "gemma2": {"sliding_window": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 3.0},
    "gemma3_text": {"sliding_window": 8},
    "glm4": {},
    "phi3": {},
    "gpt2": {"max_position_embeddings": 128},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "cohere": {"logit_scale": 0.25},
    "mixtral": {"num_local_experts": 4},
}
