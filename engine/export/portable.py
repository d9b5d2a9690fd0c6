"""Adds what other programs look for, and `transformers` 5 no longer writes, to a saved model's files.

`transformers` 4, Ollama and llama.cpp do not miss these keys: they take their own defaults, and answer wrongly.
"""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.config import ModelConfig
from engine.model.libraries import transformers

# Version 4 lacks the first, and rebuilds the others differently. Its generic class takes tokenizer.json as it is.
_UNPORTABLE_CLASSES = ("TokenizersBackend", "LlamaTokenizer", "CodeLlamaTokenizer")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# What a merge changes, so the base's own would be wrong.
_NOT_INHERITED = ("quantization_config", "torch_dtype", "_name_or_path")
_NATIVE = transformers.CONFIG_MAPPING
_OLD_LAYER_TYPES = {"granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"}}
_OLD_ROPE_NAMES = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _base_file(model: ModelConfig, name: str) -> Path | None:
    options = {"revision": model.revision, "_raise_exceptions_for_missing_entries": False}
    found = transformers.utils.cached_file(model.name, name, **options, _raise_exceptions_for_connection_errors=False)
    return Path(found) if found else None


def _copy_from_base(model: ModelConfig, name: str, folder: Path) -> None:
    if not (folder / name).exists():
        found = _base_file(model, name)
        if found:
            shutil.copyfile(found, folder / name)


def fold_rslora(folder: Path) -> None:
    """Fold rsLoRA's scale into alpha, since llama.cpp and older vLLM scale every adapter by alpha / rank."""
    with _edited(folder / "adapter_config.json") as settings:
        # With ranks that differ by layer no one alpha is right, and only `peft` reads those anyway.
        if settings.get("use_rslora") and not settings.get("rank_pattern") and not settings.get("alpha_pattern"):
            settings.update(use_rslora=False, lora_alpha=settings["lora_alpha"] * math.sqrt(settings["r"]))


def _old_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    keys = {}
    if "full_attention" in rope:
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        if local:
            keys["rope_local_base_freq"] = local
        rope = rope["full_attention"] or {}
    if "rope_theta" not in rope:
        return {}
    names = _OLD_ROPE_NAMES.get(config.get("model_type", ""), {})
    own = ("rope_theta", "partial_rotary_factor")
    keys |= {names.get(key, key): rope[key] for key in own if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in own}
    if config.get("model_type") == "phi3" and "long_factor" in scaling:  # version 4 takes exactly these
        scaling = {"type": "longrope"} | {key: scaling[key] for key in ("short_factor", "long_factor")}
    if scaling in ({}, {"rope_type": "default"}):
        return keys
    return keys | {"rope_scaling": scaling}


def _with_old_keys(config: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    inherited = {key: value for key, value in original.items() if key not in _NOT_INHERITED}
    parts = {
        key: _with_old_keys(part, original.get(key) or {})
        for key, part in config.items()
        if key.endswith("_config") and isinstance(part, dict)
    }
    if "text_config" in parts and "tie_word_embeddings" in config:  # version 4 reads only the inner one
        parts["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    replaced = {"torch_dtype": config["dtype"]} if config.get("dtype") else {}
    names = _OLD_LAYER_TYPES.get(config.get("model_type", ""))
    if names and config.get("layer_types"):
        replaced["layer_types"] = [names.get(kind, kind) for kind in config["layer_types"]]
    known = _NATIVE[config["model_type"]] if config.get("model_type") in _NATIVE else None
    aliases = getattr(known, "attribute_map", {})
    renamed = {old: config[new] for old, new in aliases.items() if new in config and "expert" in old}
    return _old_rope_keys(config) | renamed | inherited | config | parts | replaced


def complete_model(folder: Path, model: ModelConfig) -> None:
    original = _base_file(model, "config.json")
    with _edited(folder / "config.json") as config:
        config.update(_with_old_keys(config, json.loads(original.read_bytes()) if original else {}))
    if "vision_config" in config or "audio_config" in config:
        for name in _PROCESSOR_FILES:
            _copy_from_base(model, name, folder)


def complete_tokenizer(folder: Path, tokenizer: Any, model: ModelConfig, prompts_start_with_bos: bool) -> None:
    # Ollama and llama.cpp read a SentencePiece vocabulary only from this file, and its additions from the next.
    _copy_from_base(model, "tokenizer.model", folder)
    if (folder / "tokenizer.model").exists():
        added = {token: at for token, at in tokenizer.get_added_vocab().items() if at >= tokenizer.vocab_size}
        (folder / "added_tokens.json").write_text(json.dumps(added, ensure_ascii=False), encoding="utf-8")
    with _edited(folder / "tokenizer_config.json") as config:
        if config["tokenizer_class"] in _UNPORTABLE_CLASSES:
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = tokenizer.model_input_names
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        named = config.pop("model_specific_special_tokens", None)
        if named:
            config["extra_special_tokens"] = named
        config["added_tokens_decoder"] = {
            str(at): token.__getstate__() for at, token in tokenizer.added_tokens_decoder.items()
        }
        # Ollama puts the token before every prompt if this is true, and `transformers` 4 drops it if it is false.
        adds = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        if prompts_start_with_bos or not adds:
            config["add_bos_token"] = adds
