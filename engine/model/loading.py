"""Loading a model's config, tokenizer and weights."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine.config import ModelConfig
from engine.data.chat import Chat
from engine.data.tokens import vocabulary_digest
from engine.errors import InputError
from engine.facts import ModelFacts
from engine.failures.modes import TrialError
from engine.model import anatomy, checkpoint, split, vocabulary
from engine.model.chat_settings import set_template
from engine.model.libraries import bitsandbytes, transformers

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class ModelInfo:
    """All that is known of a model without its weights."""

    facts: ModelFacts
    chat: Chat
    vocabulary_digest: str
    generation: dict[str, Any]
    """The checkpoint's own generation settings."""


def _source(model: ModelConfig) -> dict[str, Any]:
    # An explicit False: left unset, `transformers` asks on standard input.
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def _skeleton(model: ModelConfig, config: Any) -> Any:
    """Return the model without weights."""
    with torch.device("meta"):
        auto = getattr(transformers, checkpoint.auto_class(config))
        return auto.from_config(config, trust_remote_code=model.trust_remote_code)


def load_model_info(model: ModelConfig) -> ModelInfo:
    declared, revision = checkpoint.read_config(model)
    native = declared.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in declared and not native and not model.trust_remote_code:
        raise InputError(
            f"model.name: {model.name} runs Python code from its own repository. "
            "Read that code, then set model.trust_remote_code: true"
        )
    source = _source(model) | {"revision": revision}
    try:
        config = transformers.AutoConfig.from_pretrained(model.name, **source)
        checkpoint.refuse_untrainable_format(model.name, config)
        skeleton = _skeleton(model, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name, **source)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise InputError(f"model.name: {model.name} has no tokenizer files")
        set_template(tokenizer, model)
        added = vocabulary.add_tokens(tokenizer, model.tokens)
        chat = Chat(tokenizer)
        generation = checkpoint.generation_settings(model.model_copy(update={"revision": revision}), config)
        tokens = vocabulary.describe(skeleton, chat, model.tokens, added, checkpoint.stop_ids(generation))
        vocabulary.grow(skeleton, tokens.rows)
        facts = anatomy.describe(skeleton, revision).model_copy(update={"tokens": tokens})
    except InputError:
        raise
    except Exception as error:  # remote code and odd checkpoints can raise anything
        reason = f"{type(error).__name__}: {str(error).strip()[:400]}".partition("\n")[0]
        raise InputError(f"model.name: {model.name} does not load as a causal language model: {reason}") from error
    return ModelInfo(facts, chat, vocabulary_digest(chat.tokenizer), generation)


def _quantization(model: ModelConfig) -> Any:
    if model.quantization == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=model.int8_threshold)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=model.quantization,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[model.precision],
    )


def _refuse_random_weights(name: str, model: Any, missing: Iterable[str]) -> None:
    """Refuse a checkpoint that lacks weights of its language model, which `transformers` would fill in at random."""
    used = filter(None, (anatomy.blocks(model), model.get_input_embeddings(), model.get_output_embeddings()))
    paths = tuple(f"{anatomy.path_of(model, part)}." for part in used)
    lacking = sorted(key for key in missing if key.startswith(paths))
    if lacking:
        raise TrialError(
            "bad_model",
            f"{name} lacks {len(lacking)} of the weights of {type(model).__name__}, such as {lacking[0]}",
            "Set `model.name` to a whole checkpoint of a language model, with its output layer.",
        )


def load_weights(
    model: ModelConfig, facts: ModelFacts, devices: Sequence[torch.device], layers: Sequence[int] = ()
) -> Any:
    """Return the frozen base, with `layers` blocks on each device, or else whole on the first.

    It stays in evaluation mode, which turns all of its own dropout off.
    """
    config = transformers.AutoConfig.from_pretrained(model.name, **_source(model))
    of_blocks = split.block_devices(devices, layers)
    if of_blocks:
        device_map = split.device_map(_skeleton(model, copy.deepcopy(config)), of_blocks)
    else:
        device_map = {"": devices[0]}
    checkpoint.follow_precision(config, DTYPES[model.precision])
    options = _source(model) | {"config": config, "dtype": DTYPES[model.precision], "device_map": device_map}
    if model.quantization != "none" and not (facts.quantized or facts.expanded):
        options["quantization_config"] = _quantization(model)
    auto = getattr(transformers, facts.auto_class)
    loaded, report = auto.from_pretrained(model.name, output_loading_info=True, **options)
    _refuse_random_weights(model.name, loaded, report["missing_keys"])
    if of_blocks:
        split.connect(loaded, of_blocks)
    if facts.quantized in ("int8", "nf4", "fp4") or facts.expanded:
        checkpoint.cast_unquantized(loaded, DTYPES[model.precision])
    vocabulary.grow(loaded, facts.tokens.rows)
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


def weight_checksums(model: torch.nn.Module) -> dict[str, int]:
    """Return the sum of each weight's bits. The sums wrap around in the weight's own width, so nothing is copied."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    checksums = {}
    for name, parameter in model.named_parameters():
        bits = parameter.data.view(integers[parameter.element_size()])
        checksums[name] = int(bits.sum(dtype=bits.dtype))
    return checksums
