"""What a model card says about vLLM."""

from pathlib import Path
from typing import Any

from engine.config import TrialConfig
from orchestrator.base.processes import HOST

# The only values that `--max-lora-rank` takes.
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LOCAL_BASE = "BASE_MODEL_FOLDER"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def obstacle(adapter: dict[str, Any]) -> str | None:
    """Return why vLLM cannot serve an adapter with these `peft` settings."""
    if adapter["peft_type"] != "LORA":
        return (
            "A prefix loads in neither vLLM, llama.cpp nor Ollama, and cannot be merged. Serve it with peft or MLflow."
        )
    reasons = {
        "vLLM and llama.cpp refuse a DoRA adapter": adapter.get("use_dora"),
        f"vLLM takes ranks up to {_RANKS[-1]}": adapter["r"] > _RANKS[-1],
        "vLLM does not load an adapter's trained tokens": adapter.get("trainable_token_indices"),
        "vLLM does not load an adapter's whole layers": adapter.get("modules_to_save"),
        "vLLM gives all layers one rank and alpha": adapter.get("rank_pattern") or adapter.get("alpha_pattern"),
    }
    return next((f"{reason}. Export with `--merged` instead." for reason, applies in reasons.items() if applies), None)


def command(name: str, config: TrialConfig, adapter: dict[str, Any] | None) -> list[str]:
    """Return the command to run in the export's folder."""
    model = config.model
    dtype = _DTYPES[config.model.precision]
    if adapter is not None and model.precision == "fp32":
        dtype = "bfloat16"
    base = _LOCAL_BASE if Path(model.name).is_absolute() else model.name
    common = ["--host", HOST, "--dtype", dtype]
    if model.trust_remote_code:
        common.append("--trust-remote-code")
    if adapter is None:
        return ["vllm", "serve", ".", "--served-model-name", name, *common]
    revision = ["--revision", model.revision] if model.revision else []
    rank = min(rank for rank in _RANKS if rank >= adapter["r"])
    return [
        *["vllm", "serve", base, *revision, *common],
        *["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"{name}=."],
        *["--chat-template", "./chat_template.jinja", "--generation-config", "."],
    ]


def remarks(name: str, config: TrialConfig, adapter: dict[str, Any] | None) -> list[str]:
    if adapter is None:
        return []
    cautions = {
        f"Ask for the model `{name}`: under the base's name, vLLM answers without the adapter.": True,
        f"Put the base model's folder in the place of `{_LOCAL_BASE}`.": Path(config.model.name).is_absolute(),
        "It was trained in fp32, and vLLM runs adapters only in half precision, which can change an answer. On a GPU "
        "older than Ampere, use `--dtype float16`.": config.model.precision == "fp32",
        "It was trained on a quantized base, and this command serves it on the original, which changes its answers. "
        "`--merged` keeps the weights that it was trained on.": config.model.quantization != "none",
        "vLLM takes adapters on experts for only some families; `--merged` works for all that it knows.": adapter.get(
            "target_parameters"
        ),
    }
    return [text for text, applies in cautions.items() if applies]
