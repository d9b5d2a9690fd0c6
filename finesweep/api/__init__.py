"""The functions of `finesweep`. Each returns what its command prints with `--json`, and `show=True` prints the rest.

They import what they need when they are called. So the command starts quickly, and a program that calls them loads
none of our libraries: `hosted` moves the work to a child process.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from orchestrator.spec.schema import Spec

SpecLike: TypeAlias = "Spec | str | Path | Mapping[str, Any]"
"""A loaded spec, its file, or the same as a dict."""
Settings = Mapping[str, Any] | Sequence[str]
"""Dotted keys and their values, or `KEY=VALUE` as for `--set`."""
FileOrTable: TypeAlias = Any
"""A path, or a pandas DataFrame, a `datasets.Dataset` or a list of dicts."""
