"""Names a setting as the log's own tool spells it, beside our key."""

import re

from engine.diagnose.settings import Settings, Tool

_COLUMNS: tuple[Tool, ...] = ("LLaMA-Factory", "Axolotl", "Trainer")
# Trainer's column includes what is given to TRL, peft and from_pretrained.
_SPELLINGS = {
    "execution.micro_batch_size": ("per_device_train_batch_size", "micro_batch_size", "per_device_train_batch_size"),
    "execution.checkpointing": (
        "disable_gradient_checkpointing: false",
        "gradient_checkpointing: true",
        "gradient_checkpointing=True",
    ),
    "data.cutoff_len": ("cutoff_len", "sequence_len", "max_length"),
    "model.name": ("model_name_or_path", "base_model", "model_name_or_path"),
    "model.trust_remote_code": ("trust_remote_code: true", "trust_remote_code: true", "trust_remote_code=True"),
    "model.precision: bf16": ("bf16: true", "bf16: true", "bf16=True"),
    "model.precision: fp16": ("fp16: true", "fp16: true", "fp16=True"),
    "model.quantization": ("quantization_bit", "load_in_4bit", "quantization_config"),
    "model.quantization: nf4": ("quantization_bit: 4", "adapter: qlora, load_in_4bit: true", "load_in_4bit=True"),
    "adapter.method": ("finetuning_type: lora", "adapter: lora", "peft_config"),
    "adapter.targets": ("lora_target", "lora_target_modules", "target_modules"),
    "adapter.init_from": ("adapter_name_or_path", "lora_model_dir", None),
    "optimizer.name": ("optim", "optimizer", "optim"),
    "optimizer.lr": ("learning_rate",) * 3,
    "optimizer.eps: 1e-4": ("adam_epsilon: 1.0e-4", "adam_epsilon: 1.0e-4", "adam_epsilon=1e-4"),
    "optimizer.warmup": ("warmup_steps",) * 3,
    "optimizer.max_grad_norm": ("max_grad_norm",) * 3,
    "limits.stall_time": ("ddp_timeout",) * 3,
    # These have no key of ours, because finesweep always does them.
    "fused loss": ("enable_liger_kernel: true", "liger_fused_linear_cross_entropy: true", "use_liger_kernel=True"),
    "fused attention": ("flash_attn: fa2", "flash_attention: true", 'attn_implementation="sdpa"'),
    "eval_batch_size": ("per_device_eval_batch_size", "eval_batch_size", "per_device_eval_batch_size"),
}
_OUR_KEY = re.compile(r"`(\w+\.\w+(?:: [^`]+)?)`(?: in a spec)?")


def _their_name(setting: str, settings: Settings) -> str | None:
    if (stated := settings.numbers.get(setting)) and stated.name:
        return stated.name
    if settings.tool and setting in _SPELLINGS:
        return _SPELLINGS[setting][_COLUMNS.index(settings.tool)]
    return None


def aside(setting: str, settings: Settings) -> str:
    """The tool's name in brackets, for a setting that we do not have."""
    name = _their_name(setting, settings)
    return f" (`{name}`)" if name else ""


def respell(advice: str, settings: Settings) -> str:
    """Puts the tool's name and the log's value before each of our keys."""

    def both(ours: re.Match[str]) -> str:
        name, value = _their_name(ours[1], settings), settings.value(ours[1])
        now = "" if value is None else f", now {value:.10g}"
        return f"`{name}`{now}; `{ours[1]}` in a spec" if name else ours[0]

    return _OUR_KEY.sub(both, advice)
