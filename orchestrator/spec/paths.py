"""Paths in settings: absolute in a trial, so that it means the same from any folder, and relative in a file."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from engine.config import is_template_text


def absolute(key: str, value: Any, folder: Path) -> Any:
    """Return the JSON value of a setting, with any paths in it read relative to `folder`."""
    return _with_paths(key, value, folder, partial(_joined, folder))


def without_folders(key: str, value: Any, folder: Path) -> Any:
    """Return the JSON value of a setting as a published file in `folder` may write it: with no name of a local folder.

    A path in `folder`, or in one above it, still leads to its file. Any other becomes `./PATH/TO/NAME`.
    """

    def shortened(path: str) -> str:
        parent = Path(os.path.realpath(os.path.dirname(path)))
        if folder.is_relative_to(parent):
            steps = Path(os.path.relpath(parent, folder)).as_posix()
        else:
            steps = "./PATH/TO"
        return f"{steps}/{os.path.basename(path)}"

    return _with_paths(key, value, folder, shortened)


def _with_paths(key: str, value: Any, folder: Path, change: Callable[[str], str]) -> Any:
    if key in ("data.train", "data.test", "data.retain") or (key == "data.eval" and value != "none"):
        return _sources(value, change)
    if key == "data.mix":
        return {name: _sources(source, change) for name, source in value.items()}
    always = key in ("adapter.init_from", "search.modules", "command.config", "command.folder")
    if isinstance(value, str) and (always or (key == "model.name" and _is_path(value, folder))):
        return change(value)
    if key == "model.chat_template" and isinstance(value, str) and not is_template_text(value):
        is_file = value.endswith((".jinja", ".j2")) or os.path.isfile(os.path.join(folder, value))
        return change(value) if is_file or _is_path(value, folder) else value
    return value


def keeping_options(value: Any, before: Any) -> Any:
    """Give a new path for a data file, or each of a list, the columns and roles that the old one was read with."""
    if isinstance(before, dict) and "path" in before:
        if isinstance(value, list):
            return [keeping_options(item, before) for item in value]
        if isinstance(value, str) and value != "none":
            return before | {"path": value}
    return value


def _joined(folder: Path, path: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _is_path(name: str, folder: Path) -> bool:
    written_as_one = name.startswith((".", "~", "/")) or name.endswith("/") or name.count("/") > 1
    return written_as_one or os.path.isdir(os.path.join(folder, name))


def _sources(source: Any, change: Callable[[str], str]) -> Any:
    if isinstance(source, list | tuple):
        return [_sources(item, change) for item in source]
    if isinstance(source, dict) and "path" in source:
        return source | {"path": _sources(source["path"], change)}
    return change(source) if isinstance(source, str) else source


def relative(path: Path, folder: Path) -> str:
    """Return how a spec in `folder` should write this path: relative if the two are near, so they can move as one."""
    path = Path(os.path.realpath(os.path.expanduser(path.parent)), path.name)
    written = Path(os.path.relpath(path, folder.resolve()))
    if written.parts.count("..") > min(2, len(folder.resolve().parts) - 2):
        return str(path)
    # The dot tells a folder from a Hub id.
    if written.parts[:1] == ("..",):
        return written.as_posix()
    return f"./{written.as_posix()}"
