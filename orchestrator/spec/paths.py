"""Makes the paths in settings absolute, so that a trial means the same from any folder."""

import glob
import os
from pathlib import Path
from typing import Any


def absolute(key: str, value: Any, folder: Path) -> Any:
    """The JSON value of a setting, with any paths in it read relative to `folder`."""
    if key == "data.train" or (key == "data.eval" and value != "none"):
        return _sources(value, folder)
    if isinstance(value, str) and (key == "adapter.init_from" or (key == "model.name" and _is_path(value, folder))):
        return _joined(folder, value)
    return value


def _joined(folder: Path | str, path: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _is_path(name: str, folder: Path) -> bool:
    written_as_one = name.startswith((".", "~", "/")) or name.endswith("/") or name.count("/") > 1
    return written_as_one or os.path.isdir(os.path.join(folder, name))


def _sources(source: Any, folder: Path) -> Any:
    if isinstance(source, list | tuple):
        return [_sources(item, folder) for item in source]
    if isinstance(source, dict) and "path" in source:
        return source | {"path": _sources(source["path"], folder)}
    if not isinstance(source, str):
        return source
    # In a glob, brackets in the folder's own name must not count as a pattern.
    is_glob = glob.escape(source) != source and not os.path.exists(_joined(folder, source))
    return _joined(glob.escape(str(folder)) if is_glob else folder, source)
