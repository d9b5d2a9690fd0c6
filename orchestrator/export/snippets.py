"""Python that loads an export with stock libraries, for its card and for MLflow."""

from pathlib import Path
from typing import Any

from engine.config import TrialConfig
from engine.data.rows import Template
from engine.protocol import Exported
from orchestrator.inference.adapter import AdapterChoice

_DTYPES = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}


def imports(merged: bool) -> str:
    modules = ["torch", "transformers"] if merged else ["peft", "torch", "transformers"]
    return "\n".join(f"import {module}" for module in modules)


def loading(config: TrialConfig, result: Exported, merged: bool) -> list[str]:
    """Return lines of Python that make `device`, `tokenizer` and `model` from `folder`."""
    model = config.model
    facts = result.facts
    remote = ", trust_remote_code=True" if model.trust_remote_code else ""
    options = f"dtype={_DTYPES[model.precision]}, device_map={{'': device}}{remote}"
    lines = [
        "device = torch.accelerator.current_accelerator(check_available=True) or 'cpu'",
        f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{remote})",
    ]
    if merged:
        return [*lines, f"model = transformers.{facts.auto_class}.from_pretrained(folder, {options})"]
    source = repr(model.name)
    if Path(model.name).is_absolute():  # a local path stands only where `peft` itself needs it
        lines.append("source = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path")
        source = "source"
    elif model.revision:
        source += f", revision={model.revision!r}"
    if facts.expanded or facts.quantized in ("nf4", "fp4"):
        key, value = ("dequantize", "True") if facts.expanded else ("bnb_4bit_compute_dtype", _DTYPES[model.precision])
        lines += [
            f"config = transformers.AutoConfig.from_pretrained({source}{remote})",
            f"config.quantization_config[{key!r}] = {value}",
        ]
        options += ", config=config"
    elif model.quantization != "none" and not facts.quantized:
        bits = f"load_in_8bit=True, llm_int8_threshold={model.int8_threshold}"
        if model.quantization != "int8":
            bits = (
                f"load_in_4bit=True, bnb_4bit_quant_type={model.quantization!r}, bnb_4bit_use_double_quant=True, "
                f"bnb_4bit_compute_dtype={_DTYPES[model.precision]}"
            )
        lines.append(f"bits = transformers.BitsAndBytesConfig({bits})")
        options += ", quantization_config=bits"
    lines.append(f"base = transformers.{facts.auto_class}.from_pretrained({source}, {options})")
    if facts.stored_compute and f"torch.{facts.stored_compute}" != (dtype := _DTYPES[model.precision]):
        lines += [
            "for weight in base.parameters():  # a quantized checkpoint keeps its stored type, whatever dtype says",
            "    if getattr(weight, 'quant_state', None):",
            f"        weight.quant_state.dtype = {dtype}",
            "    elif weight.is_floating_point():",
            f"        weight.data = weight.data.to({dtype})",
        ]
    if facts.vocabulary > facts.tokens.stored_rows:
        lines.append(f"base.resize_token_embeddings({facts.vocabulary})  # the adapter has the new rows")
    if result.quantization in ("nf4", "fp4"):
        lines += [
            "for layer in base.modules():  # some CPUs would repack the weights, and round differently",
            "    layer.support_avx512bf16_for_cpu = False",
        ]
    return [*lines, "model = peft.PeftModel.from_pretrained(base, folder).eval()"]


def templates(config: TrialConfig) -> dict[str, Template]:
    texts = config.data.prompt_templates
    given = {"system": (texts.get("system"), "data.system"), "user": (texts.get("prompt"), "data.prompt")}
    return {role: Template.parse(text, key) for role, (text, key) in given.items() if text}


def made_up_question(choice: AdapterChoice) -> list[dict[str, Any]]:
    """Return a chat in the trained format, with placeholders where the user's data would be."""
    turns = {"user": "Hello"} | {
        role: template.fill([f"(your {column})" for column in template.columns])
        for role, template in templates(choice.config).items()
    }
    if choice.system_prompt.text:
        turns["system"] = choice.system_prompt.text
    return [{"role": role, "content": turns[role]} for role in ("system", "user") if role in turns]


def _question(choice: AdapterChoice, result: Exported) -> list[dict[str, Any]]:
    first, *rest = messages = made_up_question(choice)
    if first["role"] == "system" and rest and not result.serving.takes_system:
        return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return messages


def example(choice: AdapterChoice, result: Exported, merged: bool) -> str:
    config = choice.config
    prompting = [
        f"messages = {_question(choice, result)!r}",
        "inputs = tokenizer.apply_chat_template(",
        "    messages, add_generation_prompt=True, return_dict=True, return_tensors='pt'",
        ")",
    ]
    options = f"max_new_tokens={config.generation.limit}, do_sample=False, repetition_penalty=1.0"
    return "\n".join(
        [
            f"{imports(merged)}\n",
            "folder = '.'  # the folder of this file, or its Hub id",
            *loading(config, result, merged),
            "",
            *(["inputs = tokenizer('The', return_tensors='pt')"] if result.plain else prompting),
            f"greedy = dict({options}, eos_token_id={list(result.serving.stops) or None})",
            "output = model.generate(**inputs.to(device), **greedy)",
            "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
        ]
    )
