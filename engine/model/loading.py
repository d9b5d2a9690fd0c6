"""Loading a model's config, tokenizer and weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError

from engine.config import ModelConfig
from engine.data.chat import Chat
from engine.data.tokens import vocabulary_digest
from engine.errors import InputError
from engine.facts import ModelFacts
from engine.model import anatomy
from engine.model.libraries import bitsandbytes, transformers

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Outline:
    """All that is known of a model without its weights."""

    facts: ModelFacts
    chat: Chat
    vocabulary_digest: str


def _source(model: ModelConfig) -> dict[str, Any]:
    # An explicit False: left unset, `transformers` asks on standard input.
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def load_outline(model: ModelConfig) -> Outline:
    try:
        config_file = Path(transformers.utils.cached_file(model.name, "config.json", revision=model.revision) or "")
        declared = json.loads(config_file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: cannot read {model.name}: {_why_unreadable(model, error)}") from error
    native = declared.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in declared and not native and not model.trust_remote_code:
        raise InputError(
            f"model.name: {model.name} runs Python code from its own repository. "
            "Read that code, then set model.trust_remote_code: true"
        )
    revision = None if Path(model.name).is_dir() else config_file.parent.name
    source = _source(model) | {"revision": revision}
    try:
        config = transformers.AutoConfig.from_pretrained(model.name, **source)
        with torch.device("meta"):
            skeleton = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=model.trust_remote_code)
        chat = Chat(transformers.AutoTokenizer.from_pretrained(model.name, **source))
        facts = anatomy.describe(skeleton, revision)
    except Exception as error:  # remote code and odd checkpoints can raise anything
        reason = f"{type(error).__name__}: {str(error).strip()[:400]}".partition("\n")[0]
        raise InputError(f"model.name: {model.name} does not load as a causal language model: {reason}") from error
    if not chat.tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"model.name: {model.name} has no tokenizer files")
    return Outline(facts, chat, vocabulary_digest(chat.tokenizer))


def _why_unreadable(model: ModelConfig, error: Exception) -> str:
    if Path(model.name).is_dir():
        return "the folder has no valid config.json"
    if Path(model.name).is_absolute():
        return "there is no such folder"
    if isinstance(error.__cause__, GatedRepoError):
        return "it is gated. Accept its licence on the Hub, and log in with `hf auth login`"
    detail = str(error).strip().partition("\n")[0][:300]
    return f"it is not a folder, and the Hub did not give it ({detail})"


def _quantization(model: ModelConfig) -> Any:
    if model.quantization == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=model.int8_threshold)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=model.quantization,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[model.precision],
    )


def load_weights(model: ModelConfig, facts: ModelFacts, device: torch.device) -> Any:
    """The frozen base. It stays in evaluation mode, which turns all of its own dropout off."""
    options = _source(model) | {"dtype": DTYPES[model.precision], "device_map": {"": device}}
    if model.quantization != "none" and not facts.quantized:
        options["quantization_config"] = _quantization(model)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model.name, **options)
    for module in loaded.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            # Otherwise evaluating on such a CPU repacks the weights, and no gradient passes them afterwards.
            module.support_avx512bf16_for_cpu = False
    set_int8_threshold(loaded, model.int8_threshold)
    return loaded.requires_grad_(False).eval()


def int8_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, bitsandbytes.nn.Linear8bitLt)]


def set_int8_threshold(model: torch.nn.Module, threshold: float) -> None:
    for layer in int8_layers(model):
        layer.state.threshold = threshold
