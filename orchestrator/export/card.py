"""An export's model card."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.config import TrialConfig
from engine.protocol import Exported
from orchestrator.export.notes import Note
from orchestrator.export.winner import Winner
from orchestrator.spec.writing import dump_yaml

SIGNATURE = "Exported by finesweep"
_DTYPES = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}
_KINDS = {"lora": "A LoRA adapter", "dora": "A DoRA adapter", "prefix": "A prefix (P-tuning v2)"}
_LEARNED = {"seed", "adapter", "optimizer", "train"}


def _fenced(text: str, language: str = "text") -> str:
    """The fence is longer than any in the text, so the text cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _yaml(tree: Any) -> str:
    return _fenced(dump_yaml(tree), "yaml")


def _loading(config: TrialConfig, merged: bool) -> list[str]:
    model = config.model
    remote = ", trust_remote_code=True" * model.trust_remote_code
    options = f"dtype={_DTYPES[model.precision]}, device_map={{'': device}}{remote}"
    lines = [f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{remote})"]
    if merged:
        return [*lines, f"model = transformers.AutoModelForCausalLM.from_pretrained(folder, {options})"]
    if model.quantization != "none":
        bits = f"load_in_8bit=True, llm_int8_threshold={model.int8_threshold}"
        if model.quantization != "int8":
            bits = (
                f"load_in_4bit=True, bnb_4bit_quant_type={model.quantization!r}, bnb_4bit_use_double_quant=True, "
                f"bnb_4bit_compute_dtype={_DTYPES[model.precision]}"
            )
        lines.append(f"bits = transformers.BitsAndBytesConfig({bits})")
        options += ", quantization_config=bits"
    revision = f", revision={model.revision!r}" * bool(model.revision)
    lines.append(f"base = transformers.AutoModelForCausalLM.from_pretrained({model.name!r}{revision}, {options})")
    if model.quantization in ("nf4", "fp4"):
        lines += [
            "for layer in base.modules():  # some CPUs would repack the weights, and round differently",
            "    layer.support_avx512bf16_for_cpu = False",
        ]
    return [*lines, "model = peft.PeftModel.from_pretrained(base, folder).eval()"]


def _code(config: TrialConfig, result: Exported, folder: Path) -> str:
    merged = result.merged_loss is not None
    turns = {"system": config.data.system, "user": config.data.prompt or "Hello"}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    prompting = [
        f"messages = {messages!r}",
        "inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors='pt')",
    ]
    return "\n".join(
        [
            *["import peft"] * (not merged),
            "import torch\nimport transformers\n",
            f"folder = {str(folder)!r}  # where this file is",
            "device = torch.accelerator.current_accelerator(check_available=True) or 'cpu'",
            *_loading(config, merged),
            "",
            *(["inputs = tokenizer('The', return_tensors='pt')"] if result.plain else prompting),
            "output = model.generate(**inputs.to(device), max_new_tokens=64, do_sample=False)",
            "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
        ]
    )


def model_card(name: str, winner: Winner, result: Exported, folder: Path, notes: Sequence[Note]) -> str:
    config, trial, merged = winner.config, winner.trial, result.merged_loss is not None
    header = {"library_name": "transformers" if merged else "peft", "pipeline_tag": "text-generation"}
    if not Path(config.model.name).is_absolute():  # the Hub accepts only its own ids here
        header["base_model"] = config.model.name
    templates = config.data.model_dump(include={"system", "prompt", "response"}, exclude_none=True)
    settings = config.model_dump(mode="json", include=_LEARNED, exclude_none=True)
    title = re.sub(r"[^\w .-]", "_", name)
    parts = [
        f"---\n{dump_yaml(header)}---",
        f"# {title}",
        f"{_KINDS[config.adapter.method]}{', merged into' if merged else ' for'} this base model. {SIGNATURE}.",
        _yaml(config.model.model_dump()),
        "## Scores",
        _yaml({key: round(value, 4) for key, value in trial.public_metrics().items() if value is not None}),
        *map(str, notes),
        "## Use",
        _fenced(_code(config, result, folder), "python"),
        "## Prompt format",
        *(["Each `{column}` stands for that column's text.", _yaml(templates)] if templates else []),
        "An example as the model saw it, perhaps shortened:",
        _fenced(result.example),
        "## Training",
        "`finesweep run spec.yaml` trains it again.",
        _yaml(settings | {"cutoff_len": config.data.cutoff_len, "data_digest": trial.data_digest}),
        "## Hardware",
        _yaml({"hardware": trial.hardware, "versions": trial.versions}),
    ]
    return "\n\n".join(parts) + "\n"
