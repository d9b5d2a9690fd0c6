"""What a `transformers.Trainer`, its optimizer and its model really got."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from typing import Any

from finesweep_events import orders

_LIBRARIES = ("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "deepspeed", "datasets")
_PROGRAMS = ("llamafactory", "axolotl", "swift", "unsloth")
# These differ from trial to trial, whatever is swept.
_VOLATILE = ("output_dir", "logging_dir", "run_name", "resume_from_checkpoint", "hub_model_id", "local_rank")
_IGNORED_LABEL = -100
_MOST_EXAMPLES_COUNTED = 256


def _stable(value: Any) -> str:
    def plain(item: Any) -> Any:
        return sorted(map(str, item)) if isinstance(item, set) else type(item).__name__

    return json.dumps(value, default=plain, sort_keys=True).replace(orders()["own_folder"], "{trial}")


def _learning_rates(trainer: Any) -> list[float]:
    """Return the optimizer's learning rates. A script may bring its own, unknown to the Trainer's arguments."""
    groups = getattr(trainer.optimizer, "param_groups", ())
    rates = {float(group["initial_lr"]) for group in groups if "initial_lr" in group}
    return sorted(rates or {float(group["lr"]) for group in groups if group.get("lr")} or [trainer.args.learning_rate])


def settings(trainer: Any) -> dict[str, str]:
    model = trainer.model
    found = dict(trainer.args.to_dict())
    found["learning_rate"] = _learning_rates(trainer)
    groups = getattr(trainer.optimizer, "param_groups", ())
    found["optimizer"] = [
        [group.get(name) for name in ("weight_decay", "betas", "eps", "momentum")] for group in groups
    ]
    for adapter in getattr(model, "peft_config", {}).values():
        found.update({f"peft.{name}": value for name, value in adapter.to_dict().items()})
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_dict"):
        found["model.config"] = repr(config.to_dict())
        found["model.attention"] = getattr(config, "_attn_implementation", None)
    parameters = list(model.parameters())
    found["model.types"] = {str(parameter.dtype) for parameter in parameters}
    found["model.trained"] = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    found["model.checkpointing"] = getattr(model, "is_gradient_checkpointing", None) is True
    found["steps"] = trainer.state.max_steps
    with suppress(TypeError):
        found["examples"] = len(trainer.train_dataset)
    return {name: _stable(value) for name, value in found.items() if name not in _VOLATILE}


def hyperparameters(trainer: Any) -> dict[str, float]:
    args = trainer.args
    rates = _learning_rates(trainer)
    found = {
        "learning_rate": args.learning_rate if args.learning_rate in rates else rates[0],
        "warmup_steps": args.get_warmup_steps(trainer.state.max_steps),
    }
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        found.update(lora_rank=getattr(adapter, "r", None), lora_alpha=getattr(adapter, "lora_alpha", None))
    return {name: value for name, value in found.items() if isinstance(value, (int, float))}


def held_out_tokens(trainer: Any) -> int:
    """Return how many tokens the first held-out examples have that a loss is taken on, or 0 if they do not show."""
    sets = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    count = 0
    for examples in sets:
        for at in range(min(len(examples), _MOST_EXAMPLES_COUNTED)):
            example = examples[at]
            for name in (name for name in example if name.endswith("input_ids")):
                labels = example.get(name.replace("input_ids", "labels"))
                mask = example.get(name.replace("input_ids", "attention_mask"))
                if hasattr(labels, "__len__") and getattr(labels, "ndim", None) != 0:
                    count += sum(1 for label in labels if label != _IGNORED_LABEL)
                else:
                    count += len(example[name]) if mask is None else int(sum(mask))
    return count


def training_example(trainer: Any) -> dict[str, str | None] | None:
    """Return the text of one example, which shows the program's prompt format."""
    examples = trainer.train_dataset
    if not hasattr(examples, "__len__"):  # reading a stream would use it up
        return None
    example = examples[0]
    name = next(name for name in ("input_ids", "prompt_ids", "prompt_input_ids", "chosen_input_ids") if name in example)
    tokens = [int(token) for token in example[name]]
    labels = example.get(name.replace("input_ids", "labels")) if "input_ids" in name else None
    if labels is not None:
        is_trained = [label != _IGNORED_LABEL for label in labels]
    else:
        is_trained = [bool(one) for one in example.get("completion_mask", example.get("assistant_masks", ()))]
    start = is_trained.index(True) if True in is_trained else 0
    tokenizer = trainer.processing_class or trainer.data_collator.tokenizer
    return {"text": tokenizer.decode(tokens), "prompt": tokenizer.decode(tokens[:start]) if start else None}


def scales_loss(trainer: Any) -> bool:
    """Return whether fp16 steps may overflow and be skipped. A launcher may turn fp16 on, unknown to the arguments."""
    accelerator = trainer.accelerator
    deepspeed = getattr(getattr(accelerator.state, "deepspeed_plugin", None), "deepspeed_config", None) or {}
    return bool(
        trainer.args.fp16
        or "fp16" in (accelerator.mixed_precision, os.environ.get("ACCELERATE_MIXED_PRECISION"))
        or getattr(accelerator, "scaler", None) is not None
        or deepspeed.get("fp16", {}).get("enabled") is True
    )


def versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in (*_LIBRARIES, *_PROGRAMS)}
    found = {name: str(getattr(module, "__version__", "")) for name, module in modules.items()}
    found["python"] = sys.version.split()[0]
    found["cuda"] = sys.modules["torch"].version.cuda
    return {name: version for name, version in found.items() if version}
