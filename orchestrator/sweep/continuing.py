"""What the `peft` folder of `adapter.init_from` fixes, and what it demands of the spec."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.config import AdapterConfig, TrialConfig
from engine.errors import InputError
from engine.facts import ModelFacts
from orchestrator.spec.loading import load_spec

# With any other `init_lora_weights`, such as PiSSA's or OLoRA's, `peft` rewrites the base model as it loads an adapter.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def saved_settings(folder: Path) -> dict[str, Any]:
    try:
        saved = json.loads((folder / "adapter_config.json").read_bytes())
        if not any(folder.glob("adapter_model.*")):
            raise ValueError("it has no weights")
        if saved["peft_type"] == "PREFIX_TUNING":
            return {"adapter.method": "prefix", "adapter.prefix_len": saved["num_virtual_tokens"]}
        if saved["peft_type"] != "LORA" or saved.get("modules_to_save"):
            raise ValueError("only LoRA, DoRA and prefix adapters, with no modules_to_save, can be continued")
        if (start := saved.get("init_lora_weights", True)) not in _LEAVE_THE_BASE:
            raise ValueError(
                f"it was made with init_lora_weights={start!r}, and loading such an adapter can change the base "
                "model's weights. Save it as plain LoRA first, with `path_initial_model_for_weight_conversion` in "
                "peft's `save_pretrained`"
            )
        modules, experts = saved["target_modules"] or [], ["experts"] * bool(saved.get("target_parameters"))
        names = ["all"] if isinstance(modules, str) else sorted({name.rpartition(".")[2] for name in modules})
        return {
            "adapter.method": "dora" if saved.get("use_dora") else "lora",
            "adapter.targets": "all" if names + experts == ["all"] else names + experts,
            "adapter.rank": saved["r"],
            "adapter.alpha": saved["lora_alpha"],
            "adapter.rslora": saved.get("use_rslora", False),
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"adapter.init_from: {folder} is not an adapter that we can continue: {error}") from error


def refuse_other_tokens(adapter: AdapterConfig, facts: ModelFacts) -> None:
    """The folder knows its tokens only by number, so the spec has to name them."""
    if not adapter.init_from:
        return
    saved = json.loads(Path(adapter.init_from, "adapter_config.json").read_bytes()).get("trainable_token_indices") or []
    rows = sorted({row for part in (saved.values() if isinstance(saved, dict) else [saved]) for row in part})
    if rows != (asked := facts.tokens.trained_rows(adapter)):
        raise InputError(
            f"adapter.train_tokens: must be those of adapter.init_from, in their order. It has the token numbers "
            f"{rows}, and the spec's are {asked}. An export's spec.yaml lists them"
        )


def other_template(config: TrialConfig) -> str | None:
    """An export has its spec inside, and a trial's adapter has it beside it."""
    if not (folder := config.adapter.init_from):
        return None
    for file in (Path(folder, "spec.yaml"), Path(folder).with_name("spec.yaml")):
        with suppress(InputError):
            then, now = load_spec(file).model, config.model
            if (then.chat_template, then.template_options) != (now.chat_template, now.template_options):
                return (
                    f"adapter.init_from was trained with another model.chat_template or model.template_options, so "
                    f"it is now given text that it has not seen. {file} has its own"
                )
            break
    return None
