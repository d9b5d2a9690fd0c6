"""What makes two trials, or two runs of a sweep, the same: settings and content, never paths."""

import hashlib
import json
import shlex
from pathlib import Path
from typing import Any

from engine.config import DEFAULTS, EXCLUSIVE, TrialConfig, mixed_name
from engine.errors import InputError
from engine.facts import ModelFacts
from engine.files import quick_digest
from orchestrator.spec.writing import as_text
from orchestrator.store.older_formats import reading_hint
from orchestrator.store.records import SweepInfo

FOLDER_KEYS = ("model.name", "adapter.init_from")
DATA_LOCATION_KEYS = ("data.train", "data.eval", "data.test", "data.retain", "data.mix", "data.encoding")
_INCIDENTAL_KEYS = (
    "model.trust_remote_code",
    "command.config",
    "command.folder",
    "command.env",
    "command.check_effect",
    "command.check_comparable",
)
_MODEL_FILES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py", ".tiktoken")
# Format 1 hashed these whatever their values. Any other setting counts only away from its default, so that adding
# one leaves every stored digest as it is.
_ALWAYS_COUNTED = {
    "": "seed",
    "model": "name revision precision quantization int8_threshold",
    "data": "prompt response system cutoff_len eval_cutoff_len max_train_examples max_eval_examples seed",
    "adapter": "method targets rank alpha alpha_ratio dropout rslora prefix_len init_from precision",
    "optimizer": "name lr eps beta1 beta2 weight_decay max_grad_norm loraplus_ratio schedule warmup step_size gamma",
    "train": "steps epochs batch_size eval_every",
    "generation": "examples max_new_tokens",
}
_FP32_TOLERANCE = 1e-3
# In half precision or int8, another kernel or GPU rounds differently.
_ROUNDED_TOLERANCE = 0.02


def may_change(key: str) -> bool:
    """Return whether this setting does not decide what is learned."""
    return key.startswith(("execution.", "limits.")) or key in (*DATA_LOCATION_KEYS, *_INCIDENTAL_KEYS)


def data_locations(config: TrialConfig) -> dict[str, Any]:
    return {key: value for key, value in config.flat().items() if key in DATA_LOCATION_KEYS}


def content_of(name: str | None) -> str | None:
    """Return what identifies a model or an adapter: a Hub id itself, or a digest of a folder's content."""
    if not name or not Path(name).is_absolute() or not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for file in sorted(Path(name).iterdir()):
        if file.suffix in _MODEL_FILES and file.is_file():
            digest.update(file.name.encode() + quick_digest(file))
    return f"a folder with digest {digest.hexdigest()[:16]}"


def _counts(key: str, value: Any) -> bool:
    if key.startswith("args."):
        return True
    if mixed_name(key):
        return bool(value)
    section, _, name = key.rpartition(".")
    return not may_change(key) and (name in _ALWAYS_COUNTED.get(section, "").split() or value != DEFAULTS[key])


def learned_settings(config: TrialConfig) -> dict[str, Any]:
    settings = {key: value for key, value in config.flat().items() if _counts(key, value)}
    # Where no setting of ours fixes the batch size, it grows with the devices.
    if config.devices > 1 and not config.has_effect("train.batch_size"):
        settings["execution.devices_per_trial"] = config.devices
    template = config.model.chat_template
    if template:
        settings["model.chat_template"] = f"a template with digest {hashlib.sha256(template.encode()).hexdigest()[:16]}"
    return settings | {key: content_of(settings[key]) for key in FOLDER_KEYS}


def config_digest(config: TrialConfig, data_digest: str) -> str:
    return hashlib.sha256(json.dumps([learned_settings(config), data_digest], sort_keys=True).encode()).hexdigest()[:16]


def refuse_changes(old: SweepInfo, new: SweepInfo) -> None:
    """Refuse what would make new trials incomparable. Each trial keeps its own settings, so swept keys may differ."""
    swept = {*old.swept, *new.swept}
    if "model.name" in swept and old.day == new.day:
        swept.add("model.template_date")  # only some of the models may print it
    if old.held_out_digest is None:
        swept.add("data.group_by")  # with nothing held out, it changes no trial
    swept |= {EXCLUSIVE[key] for key in swept & EXCLUSIVE.keys()}
    was = DEFAULTS | old.settings
    is_now = DEFAULTS | new.settings
    differences = [
        f"{key}: {as_text(was.get(key))} before, {as_text(is_now.get(key))} now"
        for key in was | is_now
        if key not in swept and was.get(key) != is_now.get(key)
    ]
    differences += [
        f"{name}: {before} before, {new.contents[name]} now"
        for name, before in old.contents.items()
        if new.contents.get(name, before) != before
    ]
    if old.objectives != new.objectives:
        before, now = (as_text([o.model_dump(exclude_none=True) for o in info.objectives]) for info in (old, new))
        differences.append(f"search.objective: {before} before, {now} now")
    if any(objective.metric.needs == "judge" for objective in old.objectives):
        differences += [
            f"judge.{key}: {as_text(getattr(old.judge, key))} before, {as_text(getattr(new.judge, key))} now"
            for key in ("model", "criteria")
            if getattr(old.judge, key) != getattr(new.judge, key)
        ]
    if old.data_digest != new.data_digest:
        changed = f"the data's content: digest {old.data_digest[:12]} before, {new.data_digest[:12]} now"
        differences.append(changed + reading_hint(old.made_in_format))
    elif old.held_out_digest != new.held_out_digest:
        differences.append("the held-out text, which would have to be cut differently for these tokenizers")
    if old.retain_digest and new.retain_digest not in (None, old.retain_digest):
        differences.append("the content of data.retain, on which the old trials' retain_loss was scored")
    if differences:
        raise incomparable(old, differences)


def incomparable(old: SweepInfo, differences: list[str]) -> InputError:
    guide = ""
    if old.swept:
        option = shlex.quote(f"search.learn_from={json.dumps([old.name], ensure_ascii=False)}")
        guide = f" Under another name, --set {option} starts the search from what this sweep found."
    return InputError(
        f"the sweep {old.name!r} exists, and new trials could not be compared with its old ones:\n"
        + "".join(f"  {difference}\n" for difference in differences)
        + "Give the spec another name (--set name=NEW), or pass --restart, which sets the old sweep aside."
        + guide
    )


def losses_agree(loss: float, expected: float, config: TrialConfig, facts: ModelFacts | None = None) -> bool:
    """Return whether two losses of one model differ by no more than rounding. With no `facts`, allow the most."""
    is_exact = facts and config.model.precision == "fp32" and facts.quantization(config) != "int8"
    tolerance = _FP32_TOLERANCE if is_exact else _ROUNDED_TOLERANCE
    return abs(loss - expected) <= tolerance * max(1, expected)
