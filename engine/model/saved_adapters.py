"""Loading a saved adapter with stock `peft`, which by itself only warns about weights that fit nowhere."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from engine.failures.modes import TrialError
from engine.model import anatomy
from engine.model.libraries import peft

_PEFT = "base_model.model."
_TEXT_ONLY_BLOCKS = f"{_PEFT}model.layers."


def refit(folder: Path, blocks: str) -> None:
    """Rename the weights of an adapter that was trained on a multimodal checkpoint's language model alone.

    `blocks` is the path of the blocks in the class that the checkpoint names.
    """
    if "language_model" not in blocks:
        return
    weights = peft.load_peft_weights(str(folder), device="cpu")
    if not all(key.startswith(_TEXT_ONLY_BLOCKS) for key in weights):
        return
    renamed = {key.replace(_TEXT_ONLY_BLOCKS, f"{_PEFT}{blocks}.", 1): value.clone() for key, value in weights.items()}
    del weights
    save_file(renamed, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    layers = {key.removeprefix(_PEFT).partition(".lora_")[0] for key in renamed}
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    # Whole names, since short ones may match the vision tower's layers too. Stacked experts are not modules.
    settings["target_modules"] = sorted(name for name in layers if not name.endswith((".experts", ".base_layer")))
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def load_exactly(model: Any, folder: Path, whole: bool = True, **options: Any) -> Any:
    """Load an adapter, and raise unless every saved weight reaches the model.

    If `whole`, every adapted layer must also have been saved.
    """
    wrapped = peft.PeftModel.from_pretrained(model, folder, **options)
    saved = peft.load_peft_weights(str(folder), device="cpu")
    live = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)

    def arrived(key: str) -> bool:
        return key in live and torch.allclose(live[key].cpu().float(), saved[key].float(), rtol=0.01, atol=1e-4)

    faults = {
        "that this model does not use": [key for key in saved if not arrived(key)],
        "missing": list(live.keys() - saved.keys()) if whole else [],
    }
    found = [f"{len(keys)} weights {what}, such as {min(keys)}" for what, keys in faults.items() if keys]
    if found:
        if not wrapped.active_peft_config.is_prompt_learning:
            wrapped.unload()
        evidence = f"the adapter does not fit {type(model).__name__}: it has {' and '.join(found)}"
        raise TrialError("bad_config", evidence, "Set `model.name` to the model that the adapter was trained on.")
    return wrapped


def load_refitted(model: Any, folder: Path, whole: bool = True, **options: Any) -> Any:
    """Load a stored adapter, which may have the older names, as `load_exactly` does. The folder stays as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.glob("adapter_*"):
            shutil.copyfile(file, Path(scratch, file.name))
        refit(Path(scratch), anatomy.blocks_path(model))
        settings = options.get("config")
        if settings:
            settings.target_modules = getattr(peft.PeftConfig.from_pretrained(scratch), "target_modules", None)
        return load_exactly(model, Path(scratch), whole, **options)


def load_adapter(model: Any, folder: Path, whole: bool = True) -> Any:
    """Load an adapter with stock `peft`, which changes `model` for good."""
    return load_refitted(model, folder, whole).eval()
