"""Turns the entries of `dataset_info.json` into data sources."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from engine.errors import InputError
from orchestrator.init.llamafactory.arguments import Arguments
from orchestrator.spec.document import read_text
from orchestrator.spec.paths import relative
from orchestrator.spec.problems import nearest

INFO = "dataset_info.json"
_DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
# Our name for each of its columns.
_ALPACA = {"instruction": "prompt", "input": "query", "output": "response", "system": "system", "history": "history"}
_SHAREGPT = {"conversations": "messages", "system": "system", "tools": "tools"}
_TURN_KEYS = {"from": "role_tag", "value": "content_tag"}
# Each tag's role here, and the speakers that already have that role.
_ROLES = {
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "system_tag": ("system",),
    "observation_tag": ("tool", "observation"),
    "function_tag": ("function_call",),
}


class _Entry(BaseModel):
    file_name: str | None = None
    hf_hub_url: str | None = None
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    formatting: str = "alpaca"
    ranking: bool = False
    num_samples: int | None = None
    columns: dict[str, str | None] | None = None
    tags: dict[str, str | None] = {}


def sources_of(arguments: Arguments, name: str, stage: str, out: Path) -> Any:
    """Return the sources for `dataset` or `eval_dataset`, with paths relative to the folder `out`."""
    folder = arguments.get("dataset_dir", {"type": "string"}, "data")
    names = arguments.names(name)
    if folder == "ONLINE":
        info = Path()
        entries = {dataset: {"hf_hub_url": dataset} for dataset in names}
    elif found := arguments.find(os.path.join(folder, INFO)) or _beside(arguments):
        info = found
        entries = _read_info(found)
    else:
        arguments.refuse(name, f"cannot find {folder}/{INFO}; run this where LLaMA-Factory ran, or give --data FILE")
        return []
    sources = []
    for dataset in names:
        try:
            if dataset not in entries:
                match = nearest(dataset, entries)
                raise InputError(f"is not in {info}" + (f"; did you mean {match}?" if match else ""))
            entry = _Entry.model_validate(entries[dataset])
            source = _location(entry, info.parent, out, arguments.notes) | _options(entry, stage)
        except InputError as error:
            arguments.refuse(name, f"{dataset} {error}")
        except ValidationError as error:
            part = ".".join(map(str, error.errors()[0]["loc"])) or "entry"
            arguments.refuse(name, f"the {part} of {dataset} in {info} has the wrong type")
        else:
            sources.append(source["path"] if source.keys() == {"path"} else source)
            if entry.num_samples:
                arguments.notes.append(f"num_samples of {dataset} is dropped: data.max_train_examples is for all data.")
    return sources[0] if len(sources) == 1 else sources


def _beside(arguments: Arguments) -> Path | None:
    path = arguments.path.resolve().with_name(INFO)
    if path.is_file() and not arguments.given("dataset_dir"):
        return path
    return None


def _read_info(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: holds a number too long, or nesting too deep, to read") from None
    if not isinstance(entries, dict):
        raise InputError(f"{path}: must map the names of data sets to their entries")
    return entries


def _location(entry: _Entry, folder: Path, out: Path, notes: list[str]) -> dict[str, Any]:
    if entry.hf_hub_url:
        if entry.folder:
            raise InputError("is one folder of a Hub data set; download that folder, and give it as --data")
        source = {"hub": entry.hf_hub_url, "config": entry.subset, "split": entry.split}
        return {key: value for key, value in source.items() if value}
    if not entry.file_name:
        raise InputError("has neither a file_name nor an hf_hub_url; save it as a file, and give that as --data")
    path = folder / entry.file_name
    if not os.path.exists(path):
        notes.append(f"{path} does not exist yet.")
    return {"path": relative(path, out)}


def _judging(entry: _Entry, given: Mapping[str, str | None], stage: str) -> dict[str, str]:
    """Return the columns that say which answers are good."""
    if entry.ranking and stage != "dpo":
        raise InputError(f"holds preference data (ranking: true), which is for the stage dpo, not {stage}")
    if stage == "dpo":
        if not (entry.ranking and given.get("chosen") and given.get("rejected")):
            raise InputError("needs ranking: true, and chosen and rejected among its columns, for the stage dpo")
        return {name: given[name] or "" for name in ("chosen", "rejected")}
    if stage == "kto" and not given.get("kto_tag"):
        raise InputError("needs a kto_tag among its columns, for the stage kto")
    tag = given.get("kto_tag")
    return {"label": tag} if tag else {}


def _options(entry: _Entry, stage: str) -> dict[str, Any]:
    # Once an entry has columns, those that it leaves out are not read.
    given = _DEFAULT_COLUMNS if entry.columns is None else entry.columns
    judging = _judging(entry, given, stage)
    media = [kind for kind in ("images", "videos", "audios") if given.get(kind)]
    if media:
        raise InputError(f"holds {media[0]}, and finesweep trains on text only")
    if entry.formatting not in ("alpaca", "sharegpt", "openai"):
        raise InputError(f"has the formatting {entry.formatting!r}; only alpaca, sharegpt and openai are read")
    roles = {}
    if stage == "pt":
        # Naming the column, even as itself, makes it win over any other shape in the file.
        if str(entry.file_name).endswith(".txt"):
            return {}
        return {"columns": {"text": given.get("prompt") or "text"}}
    if entry.formatting == "alpaca":
        columns = {ours: given.get(theirs) or "" for ours, theirs in _ALPACA.items()}
    else:
        columns = {ours: given.get(theirs) or "" for ours, theirs in _SHAREGPT.items()}
        columns["conversations"] = columns["conversations"] or "conversations"
        columns |= {ours: entry.tags.get(theirs) or ours for ours, theirs in _TURN_KEYS.items()}
        speakers = {entry.tags.get(tag): known for tag, known in _ROLES.items()}
        roles = {speaker: known[0] for speaker, known in speakers.items() if speaker and speaker not in known}
    columns = {ours: theirs for ours, theirs in columns.items() if ours != theirs} | judging
    return {key: value for key, value in (("columns", columns), ("roles", roles)) if value}
