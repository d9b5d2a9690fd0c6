"""What each name on the command line of `compare` stands for, and the settings that load an outside model."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.config import ModelConfig, TrialConfig
from engine.data.readers.containers import CONTAINERS, suffix_of
from engine.errors import InputError
from orchestrator.results.between_sweeps import Kind, SweepTrial
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.loading import load_spec
from orchestrator.store.store import Store

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SPEC_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True, eq=False)
class OutsideModel:
    """A `peft` adapter or a whole model from anywhere."""

    name: str
    model: str | None
    """The whole model, or the base model that the adapter names."""
    adapter: Path | None = None
    revision: str | None = None

    @property
    def kind(self) -> Kind:
        return "adapter" if self.adapter else "model"


@dataclass(frozen=True, eq=False)
class AnswerFile:
    name: str
    path: Path
    kind: Kind = "answers"


Candidate = SweepTrial | OutsideModel | AnswerFile


def find_candidates(names: Sequence[str | Path], store: Store, tracking: str | None) -> list[Candidate]:
    if not names:
        raise InputError("name a sweep to compare")
    candidates = [_candidate(name, store, tracking) for name in names]
    if len({one.name for one in candidates}) < len(candidates):
        raise InputError("name each candidate once")
    return candidates


def _candidate(given: str | Path, store: Store, tracking: str | None) -> Candidate:
    """Return what a name stands for. A sweep's name wins over a file's or a folder's, and `./NAME` is never a sweep."""
    if not isinstance(given, str | Path):  # a loaded spec
        return SweepTrial(StoredSweep(given, store, tracking))
    name = str(given)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    stem, colon, number = name.rpartition(":")
    if name in store.names():
        return SweepTrial(StoredSweep(name, store, tracking))
    if colon and number.isdecimal() and not path.exists():
        return SweepTrial(StoredSweep(stem, store, tracking), int(number))
    if path.is_dir():
        if path.name == name:  # a tracking server may have a sweep of that name
            with suppress(InputError):
                return SweepTrial(StoredSweep(name, store, tracking))
        return _folder(name, path)
    if path.is_file() and suffix_of(path) in CONTAINERS and not _is_json_spec(path):
        return AnswerFile(name, path)
    if path.is_file() or name.endswith(_SPEC_SUFFIXES):
        return SweepTrial(StoredSweep(name, store, tracking))
    if _HUB_ID.fullmatch(name) and suffix_of(path) not in CONTAINERS:
        return _on_the_hub(name)
    if os.sep in name or (suffix_of(path) in CONTAINERS and not tracking):
        raise InputError(f"{name}: no such file or folder")
    return SweepTrial(StoredSweep(name, store, tracking))


def _is_json_spec(path: Path) -> bool:
    if path.suffix != ".json":
        return False
    try:
        load_spec(path)
    except InputError:
        return False
    return True


def _folder(name: str, path: Path) -> OutsideModel:
    if (path / ADAPTER_CONFIG).is_file():
        return _adapter(name, path)
    if (path / "config.json").is_file():
        return OutsideModel(name, str(path))
    raise InputError(f"{name} is neither a peft adapter nor a model: it has no {ADAPTER_CONFIG} and no config.json")


def _adapter(name: str, folder: Path) -> OutsideModel:
    if not any((folder / weights).is_file() for weights in ADAPTER_WEIGHTS):
        raise InputError(f"{name} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}")
    saved = adapter_settings(name, folder)
    base = saved.get("base_model_name_or_path") or None
    if base and os.path.isdir(base):
        base = os.path.abspath(base)
    elif base and not (_HUB_ID.fullmatch(base) or re.fullmatch(r"\w[\w.-]*", base)):  # a path on another machine
        base = None
    return OutsideModel(name, base, folder, saved.get("revision"))


def adapter_settings(name: str, folder: Path) -> dict[str, Any]:
    try:
        saved = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: its {ADAPTER_CONFIG} cannot be read: {error}") from None
    if not isinstance(saved, dict) or "peft_type" not in saved:
        raise InputError(f"{name}: its {ADAPTER_CONFIG} is not peft's, since it has no peft_type")
    return saved


def _on_the_hub(name: str) -> OutsideModel:
    """Download an adapter. A whole model is left to the worker."""
    from engine.model import hub

    model = ModelConfig(name=name)
    try:
        settings = hub.find_optional_file(model, ADAPTER_CONFIG)
        if not settings:
            hub.find_file(model, "config.json")
            return OutsideModel(name, name)
        any(hub.find_optional_file(model, weights) for weights in ADAPTER_WEIGHTS)
    except Exception as error:  # the Hub's client raises many kinds
        why = hub.why_not_downloaded(model, error).partition(" Or run")[0]
        raise InputError(f"{name} is no sweep or file, {why}") from None
    return _adapter(name, settings.parent)


def config_of(candidate: OutsideModel, like: TrialConfig, has_sweep: bool, changes: Mapping[str, Any]) -> TrialConfig:
    """Return the settings that load a candidate as it was saved, and ask it as `like` is asked.

    `like` is the first sweep's trial, whose model is taken where an adapter's own is not here. `changes` is `--set`.
    """
    name = candidate.model
    if candidate.adapter:
        name = changes.get("model.name") or name or (like.model.name if has_sweep else None)
    if not name:
        raise InputError(f"the base model of {candidate.name} is not here; name it with --set model.name=FOLDER")
    model: dict[str, Any] = {"name": name, "revision": candidate.revision if name == candidate.model else None}
    if name == like.model.name:  # its chat template is part of the prompt
        model = like.model.model_dump(exclude={"quantization"}) | {"revision": model["revision"] or like.model.revision}
    adapter: dict[str, Any] = {}
    if candidate.adapter:
        template = candidate.adapter / "chat_template.jinja"
        if template.is_file():
            model["chat_template"] = template.read_text(encoding="utf-8")
        tokens = adapter_settings(candidate.name, candidate.adapter).get("num_virtual_tokens")
        if tokens:
            adapter = {"method": "prefix", "prefix_len": tokens}
        with suppress(InputError):  # an export of ours says how it was trained, but cannot grant trust
            own = load_spec(candidate.adapter / "spec.yaml")
            model |= own.model.model_dump(exclude={"name", "revision", "trust_remote_code", "precision"})
            adapter["train_tokens"] = own.adapter.train_tokens
    config = TrialConfig.model_validate(
        {"model": model, "adapter": adapter, "data": like.data, "generation": like.generation}
    )
    own_changes = {key: value for key, value in changes.items() if key.startswith("model.") and key != "model.name"}
    return config.with_values(own_changes)
