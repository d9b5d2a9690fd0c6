"""Pinning each Hub data set to a commit, so that a later change to it does not change a sweep."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from engine.config import DataConfig, HubSource, TrialConfig

Config = TypeVar("Config", bound=TrialConfig)

_SOURCE_FIELDS = ("train", "eval", "test", "retain", "mix")
_TIMEOUT_SECONDS = 15


def _key(source: HubSource) -> str:
    return f"{source.hub}@{source.revision or 'main'}"


def _changed(value: Any, change: Callable[[HubSource], HubSource]) -> Any:
    if isinstance(value, tuple):
        return tuple(_changed(item, change) for item in value)
    if isinstance(value, dict):
        return {name: _changed(item, change) for name, item in value.items()}
    return change(value) if isinstance(value, HubSource) else value


def _with_sources(data: DataConfig, change: Callable[[HubSource], HubSource]) -> DataConfig:
    return data.model_copy(update={name: _changed(getattr(data, name), change) for name in _SOURCE_FIELDS})


def pinned(config: Config, commits: Mapping[str, str]) -> Config:
    def pin(source: HubSource) -> HubSource:
        return source.model_copy(update={"revision": commits.get(_key(source), source.revision)})

    return config.model_copy(update={"data": _with_sources(config.data, pin)})


def find_commits(data: DataConfig, known: Mapping[str, str], notify: Callable[[str], None]) -> dict[str, str]:
    """Return `known`, and today's commit of each data set that is not in it."""
    commits = dict(known)

    def look_up(source: HubSource) -> HubSource:
        is_commit = re.fullmatch("[0-9a-f]{40}", source.revision or "")
        if not (is_commit or _key(source) in commits or os.path.isdir(source.hub)):
            commit = _commit_of(source)
            if commit:
                commits[_key(source)] = commit
            else:
                notify(f"The data set {source.hub} is not pinned to a commit, since the Hub did not name one")
        return source

    _with_sources(data, look_up)
    return commits


def _commit_of(source: HubSource) -> str | None:
    import huggingface_hub

    try:
        return huggingface_hub.HfApi().dataset_info(source.hub, revision=source.revision, timeout=_TIMEOUT_SECONDS).sha
    except Exception:  # offline, or a wrong name, which loading the data set reports
        return None
