"""Python objects in the place of files and names: a table as a source of data, and a function as an objective.

A table is saved as a file that is named after its content. So the same table gives the same sweep, which can be
resumed and exported after the program that held the table has ended.
"""

import functools
import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ParamSpec, TypeVar

from engine.errors import InputError
from engine.files import file_digest
from orchestrator.base.hosting import name_for

P = ParamSpec("P")
R = TypeVar("R")

_SETTINGS = ("spec", "path", "overrides")
_FILES = ("data", "file")
_SOURCE_KEY = re.compile(r"data\.(train|eval|test|retain|mix\.[^.]+)(\.path)?")
_SOURCE_OPTIONS = {"path", "header", "sheet", "hub", "config", "split", "revision", "columns", "roles"}
_SOURCE_OPTIONS |= {"prompt", "response", "system"}
_BATCH_ROWS = 1000


def takes_objects(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function of the API take tables and functions. Tables are saved in the `data` folder of its store."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        bound = signature.bind(*arguments, **options)
        given = bound.arguments
        with TemporaryDirectory() as scratch:
            # A file that one command reads need not last, unless `init` writes its name into a spec.
            folder = Path(given.get("store", "mlruns")).expanduser() / "data"
            files = Path(given["out"]).expanduser().parent if function.__name__ == "init" else Path(scratch)
            for name, value in given.items():
                if name in _SETTINGS and isinstance(value, Mapping):
                    given[name] = _as_written(value, "", folder)
                elif name in _FILES and _is_table(value):
                    given[name] = _saved(value, files)
            return function(*bound.args, **bound.kwargs)

    return call


def _as_written(value: Any, key: str, folder: Path) -> Any:
    if _SOURCE_KEY.fullmatch(key) and _is_table(value):
        return _saved(value, folder)
    if key in ("search.objective", "search.objective.name") and callable(value):
        return name_for(value)
    if isinstance(value, Mapping):
        return {name: _as_written(item, f"{key}.{name}" if key else name, folder) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(item, key, folder) for item in value]
    if _is_table(value) or _is_instance(value, "datasets", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        raise InputError(f"{key}: a {type(value).__name__} cannot stand here. A source takes one table, or one split")
    return value


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """Check a value's class without importing its library. One that is not imported yet has made no objects."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def _is_table(value: Any) -> bool:
    if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
        return not all(item.keys() & {"path", "hub"} and item.keys() <= _SOURCE_OPTIONS for item in value)
    return _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "datasets", "Dataset")


def _saved(table: Any, folder: Path) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            if _is_instance(table, "datasets", "Dataset"):
                file = _write_dataset(table, Path(scratch, "table.parquet"))
            else:
                rows = _rows_of(table) if _is_instance(table, "pandas", "DataFrame") else table
                file = _write_rows(rows, Path(scratch, "table.jsonl"))
            return str(file.replace(folder / f"table-{file_digest(file)[:16]}{file.suffix}").resolve())
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"cannot save the table in {folder}: {error.strerror}") from None


def _write_dataset(dataset: Any, path: Path) -> Path:
    """Write a `datasets.Dataset` as Parquet, which keeps the names of its classes."""
    import pyarrow.parquet

    schema = dataset.features.arrow_schema
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in dataset.with_format("arrow").iter(_BATCH_ROWS):
            writer.write_table(batch.cast(schema))
    return path


def _rows_of(frame: Any) -> Iterator[dict[str, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    columns = [str(column) for column in frame.columns]
    if len(set(columns)) < len(columns):
        raise InputError(f"two columns of the DataFrame have the same name: {', '.join(columns)}")
    return (dict(zip(columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def _write_rows(rows: Iterable[Mapping[str, Any]], path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for number, row in enumerate(rows, 1):
            try:
                file.write(json.dumps(dict(row), default=_as_json) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(f"row {number} of the table: {error}") from None
    return path


def _as_json(value: Any) -> Any:
    """Return a value of numpy or pandas, or a date, as one that JSON has."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return math.nan
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat") or type(value).__name__ in ("Decimal", "UUID"):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is not text, a number, a list or a dict")
