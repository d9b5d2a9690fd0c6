"""What a checkpoint's config says: the class that it is, and how its weights are stored."""

import json
from pathlib import Path
from typing import Any

import torch

from engine.config import ModelConfig
from engine.errors import InputError
from engine.model import hub
from engine.model.libraries import transformers

# No gradient passes through their kernels, and `transformers` can expand their weights while it loads them.
EXPANDED_FORMATS = ("fp8", "mxfp4")
_ORIGINAL = "Set model.name to the original, unquantized checkpoint, and model.quantization: nf4 to keep it small"


def read_config(model: ModelConfig) -> tuple[dict[str, Any], str | None]:
    """Return `config.json` as it is written, and the commit that it is from."""
    try:
        file = hub.find_file(model, "config.json")
        if not file:
            raise InputError(f"model.name: {model.name} has no config.json. {_without_config(model)}")
        declared = json.loads(file.read_bytes())
        if not isinstance(declared, dict):
            raise ValueError("its config.json is not an object")
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: cannot read {model.name}: {_why_unreadable(model, error)}") from error
    return declared, None if Path(model.name).is_dir() else file.parent.name


def _without_config(model: ModelConfig) -> str:
    adapter = hub.find_optional_file(model, "adapter_config.json")
    if adapter:
        base = dict(json.loads(adapter.read_bytes())).get("base_model_name_or_path") or "its base model"
        return f"It is an adapter: set model.name to {base}, and adapter.init_from to a folder with the adapter"
    return f"GGUF files and a maker's own format cannot be trained, only the transformers format. {_ORIGINAL}"


def _why_unreadable(model: ModelConfig, error: Exception) -> str:
    if Path(model.name).is_dir():
        return "the folder has no valid config.json"
    if Path(model.name).is_file():
        return f"it is a file, and not a folder with a config.json. {_ORIGINAL}"
    if Path(model.name).is_absolute():
        return "there is no such folder"
    return hub.why_not_downloaded(model, error)


def auto_class(config: Any) -> str:
    """Return the auto class that loads the class in `architectures`, since servers use that one's layer names.

    For some multimodal checkpoints `AutoModelForCausalLM` gives the language model alone, under other names.
    """
    text, multimodal = (
        mapping[type(config)].__name__ if type(config) in mapping else None
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    )
    named = config.architectures or ()
    if multimodal and not config.is_encoder_decoder and (not text or (multimodal in named and text not in named)):
        return "AutoModelForImageTextToText"
    return "AutoModelForCausalLM"


def stored_quantization(config: Any) -> dict[str, Any]:
    """Return the settings themselves, so that a change to them is a change to `config`."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next(filter(None, found), {})


def stored_format(config: Any) -> str | None:
    settings = stored_quantization(config)
    if not settings:
        return None
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    if settings.get("load_in_8bit"):
        return "int8"
    return str(settings.get("quant_method", "an unnamed format"))


def stored_compute(config: Any) -> str | None:
    if config.dtype and stored_format(config):
        return str(config.dtype).removeprefix("torch.")
    return None


def refuse_untrainable_format(name: str, config: Any) -> None:
    """Refuse a format that needs another library, such as GPTQ or AWQ, unless `transformers` can train it here."""
    kind = stored_format(config)
    if kind in (None, "int8", "nf4", "fp4", *EXPANDED_FORMATS):
        return
    try:
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(
            dict(stored_quantization(config)), pre_quantized=True
        )
        quantizer.validate_environment(device_map=None, weights_only=True)
        reason = None if quantizer.is_trainable else "transformers cannot train on that format"
    except Exception as error:  # each format's library has errors of its own
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
    if reason:
        raise InputError(f"model.name: {name} is quantized with {kind}, and cannot train here: {reason}. {_ORIGINAL}")


def follow_precision(config: Any, dtype: torch.dtype) -> None:
    """Make a quantized checkpoint compute in `dtype`. Its own settings override those given to `from_pretrained`."""
    settings = stored_quantization(config)
    if settings.get("load_in_4bit"):
        settings["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    elif stored_format(config) in EXPANDED_FORMATS:
        settings["dequantize"] = True


def cast_unquantized(model: Any, dtype: torch.dtype) -> None:
    """Cast a quantized checkpoint's other weights, which `transformers` leaves in their stored type."""
    sensitive = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in model.named_parameters():
        state = getattr(parameter, "quant_state", None)
        if state:
            state.dtype = dtype
        elif parameter.is_floating_point() and not any(part in name for part in sensitive):
            parameter.data = parameter.data.to(dtype)


def generation_settings(model: ModelConfig, config: Any) -> dict[str, Any]:
    """Return the checkpoint's `generation_config.json`, or what `transformers` uses where there is none."""
    file = hub.find_optional_file(model, "generation_config.json")
    if file:
        return json.loads(file.read_bytes())
    return json.loads(transformers.GenerationConfig.from_model_config(config).to_json_string())


def stop_ids(settings: dict[str, Any]) -> list[int]:
    stops = settings.get("eos_token_id")
    if isinstance(stops, list):
        return stops
    return [] if stops is None else [stops]
