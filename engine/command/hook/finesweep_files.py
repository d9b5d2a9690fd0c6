"""Keeps a Python program from changing the user's files, and reports the ones that it reads.

Weights, and whatever would replace a file of the user's, go to a copy in the trial's folder. Reading the path then
gives that copy, so the program notices nothing. Other new files, and caches, are written where the program says.
"""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator  # noqa: UP035  (it runs on Python 3.8)

from finesweep_events import WATCH, emit, orders
from finesweep_places import Places, holds_weights, is_called_by_a_cache, is_installed, is_weights_file, is_within

_DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".gz", ".zst")
_SYSTEM_FOLDERS = ("/etc", "/usr/share", "/usr/lib", "/var/lib", "/run", "/dev", os.path.dirname(__file__))
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_MOST_FILES_REPORTED = 250
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _State(threading.local):
    is_busy = False


_state = _State()
_places = Places(orders()["folder"], [orders()["own_folder"], WATCH], orders()["run_started"], orders()["made"])
_COPIES = os.path.realpath(orders()["copies"])
_reported: dict[str, set[str]] = {"code": set(), "data": set(), "made": set()}


@contextmanager
def _unwrapped() -> Iterator[None]:
    """Show this thread the files as they really are."""
    before = _state.is_busy
    _state.is_busy = True
    try:
        yield
    finally:
        _state.is_busy = before


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def _entry(path: Any) -> str:
    """Return the absolute path, with every link resolved but the last."""
    folder, name = os.path.split(os.fsdecode(path).rstrip(os.sep) or os.sep)
    if name in (os.curdir, os.pardir):
        return os.path.realpath(os.path.join(folder, name))
    return os.path.join(os.path.realpath(folder), name)


def _copy_of(entry: str) -> str:
    if is_within(entry, _places.folder):
        return os.path.normpath(os.path.join(_COPIES, "here", os.path.relpath(entry, _places.folder)))
    return os.path.join(_COPIES, "elsewhere", entry.lstrip(os.sep))


def _made_copy_of(entry: str) -> str:
    copy = _copy_of(entry)
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    return copy


def for_reading(path: Any) -> Any:
    """Return the trial's copy of this path, if it has one."""
    with _unwrapped():
        if not _is_path(path) or not os.path.isdir(_COPIES):
            return path
        entry = _entry(path)
        copy = _copy_of(entry)
        if os.path.isfile(copy) or (os.path.isdir(copy) and not os.path.exists(entry)):
            return copy
    return path


def is_own(path: Any) -> bool:
    """Return whether this trial wrote what is there."""
    return _places.is_own(os.path.realpath(for_reading(path)))


def model_folder(path: Any) -> Any:
    """Return where a model that is saved to this folder goes."""
    with _unwrapped():
        if not _is_path(path) or _places.is_own(os.path.realpath(path)):
            return path
        return _made_copy_of(os.path.realpath(os.fsdecode(path)))


def for_writing(path: Any, is_weights: bool = False, keeps_content: bool = False) -> Any:
    """Return where a write to this file goes."""
    if not _is_path(path):
        return path
    with _unwrapped():
        entry = _entry(path)
        if not _needs_copy(entry, is_weights):
            _note_making(entry)
            return path
        copy = _made_copy_of(entry)
        if keeps_content and os.path.isfile(entry) and not os.path.exists(copy):
            shutil.copyfile(entry, copy)
        return copy


def _note_making(entry: str) -> None:
    """Name a new file, such as a log, so that the sweep's later runs do not take it for one of the user's."""
    is_new = not os.path.lexists(entry)
    _places.made.add(entry)
    reported = _reported["made"]
    if is_new and len(reported) < _MOST_FILES_REPORTED and not (_places.is_own(entry) or _places.is_cache(entry)):
        reported.add(entry)
        emit("made", path=entry)


def _needs_copy(entry: str, is_weights: bool) -> bool:
    target = os.path.realpath(entry)
    if os.path.lexists(_copy_of(entry)):
        return True
    if _places.is_own(target) or _places.is_cache(target) or is_called_by_a_cache():
        return False
    if os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target)):  # such as /dev/null
        return False
    if is_weights or _places.is_users(target):
        return True
    folder, name = os.path.split(entry)
    if is_weights_file(name) and not _places.is_temporary(target):
        return True
    return _is_saved_model(folder)


def _is_saved_model(folder: str) -> bool:
    """Return whether a new file in this folder belongs with what the trial has saved there."""
    copy = _copy_of(folder)
    if not os.path.isdir(copy):
        return False
    return not os.path.isdir(folder) or any(os.path.exists(os.path.join(copy, name)) for name in _MODEL_CONFIGS)


def report_reading(path: Any, kind: str = "data") -> None:
    """Name a file of the user's that the program reads. A resumed sweep checks that it is unchanged."""
    reported = _reported[kind]
    if not _is_path(path) or len(reported) >= _MOST_FILES_REPORTED or is_installed(os.fsdecode(path)):
        return
    with _unwrapped(), suppress(OSError):
        entry = _entry(path)
        if entry in reported or not os.path.isfile(entry) or _places.is_own(entry) or _places.is_cache(entry):
            return
        is_system = any(is_within(entry, folder) for folder in _SYSTEM_FOLDERS) and not is_within(entry, _places.folder)
        is_edited_script = kind == "code" and not _places.is_temporary(entry)
        if not is_system and (is_edited_script or _places.is_users(entry)):
            reported.add(entry)
            emit("read", path=entry)


def _refuse_if_users(entry: str, action: str) -> None:
    if _places.is_own(entry) or _places.is_cache(entry) or is_called_by_a_cache() or not _places.is_users(entry):
        return
    emit("destroys", action=action, path=entry)
    raise PermissionError(errno.EPERM, "a trial may not remove or move a file of yours", entry)


def _open(original: Any, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    if set(mode) & set("wax+"):
        return original(for_writing(file, keeps_content="w" not in mode), mode, *arguments, **options)
    report_reading(file)
    return original(for_reading(file), mode, *arguments, **options)


def _open_descriptor(original: Any, path: Any, flags: int, *arguments: Any, **options: Any) -> int:
    if flags & _WRITING_FLAGS and not os.path.isdir(path):  # O_TMPFILE opens a nameless file by its folder
        return original(for_writing(path, keeps_content=not flags & os.O_TRUNC), flags, *arguments, **options)
    return original(for_reading(path), flags, *arguments, **options)


def _read(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
    return original(for_reading(path), *arguments, **options)


def _stat(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
    # `datasets` only looks at a file that it has cached.
    if isinstance(path, str) and path.endswith(_DATA_SUFFIXES) and "datasets" in sys.modules:
        report_reading(path)
    return original(for_reading(path), *arguments, **options)


def _set_times(original: Any, path: Any, *arguments: Any, **options: Any) -> None:
    """Set a file's times unless it is the user's, since its old time is how we know that it is theirs."""
    path = for_reading(path)
    with _unwrapped():
        is_users = _is_path(path) and os.path.isfile(path) and _needs_copy(_entry(path), is_weights=False)
    if not is_users:
        original(path, *arguments, **options)


def _truncate(original: Any, path: Any, length: int) -> None:
    original(for_writing(path, keeps_content=True), length)


def _make_folder(original: Any, path: Any, *arguments: Any, **options: Any) -> None:
    with _unwrapped():
        entry = _entry(path)
        if not os.path.exists(entry) and (os.path.isdir(_copy_of(entry)) or _is_saved_model(os.path.dirname(entry))):
            path = _copy_of(entry)
    original(path, *arguments, **options)


def _copied_folder(path: Any) -> str | None:
    with _unwrapped():
        if not _is_path(path) or isinstance(path, bytes) or not os.path.isdir(_COPIES):
            return None
        copy = _copy_of(os.path.realpath(path))
        return copy if os.path.isdir(copy) else None


def _list(original: Any, path: Any = ".") -> list[Any]:
    if not _copied_folder(path):
        return original(path)
    return [entry.name for entry in os.scandir(path)]


class _Entries:
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        """Do nothing, since nothing is held open."""

    __enter__ = __iter__
    __exit__ = close


def _scan(original: Any, path: Any = ".") -> Any:
    copy = _copied_folder(path)
    if not copy:
        return original(path)
    entries = {}
    with suppress(FileNotFoundError):
        entries = {entry.name: entry for entry in original(path)}
    for entry in original(copy):
        if entry.name not in entries or entry.is_file():
            entries[entry.name] = entry
    return _Entries(list(entries.values()))


def _remove(original: Any, path: Any, *arguments: Any, **options: Any) -> None:
    with _unwrapped():
        entry = _entry(path)
        copy = _copy_of(entry)
        if os.path.lexists(copy):
            original(copy, *arguments, **options)
            if not os.path.lexists(entry) or _places.is_users(entry):
                return
        _refuse_if_users(entry, "deletes")
        original(path, *arguments, **options)


def _rename(original: Any, src: Any, dst: Any, **options: Any) -> None:
    with _unwrapped():
        entry = _entry(src)
        copy = _copy_of(entry)
        if os.path.lexists(copy):
            _move(copy, dst if _places.is_own(_entry(dst)) else _made_copy_of(_entry(dst)))
            if not os.path.isdir(entry) or _places.is_users(entry):
                return
        _refuse_if_users(entry, "moves")
        target = for_writing(dst, is_weights=_places.is_own(entry) and holds_weights(entry))
        if target is dst and not (os.path.isdir(dst) and _places.is_own(_entry(dst))):
            original(src, dst, **options)
        else:
            _move(entry, target)


def _move(source: str, target: Any) -> None:
    """Move to another file system if need be, and into a folder that already holds a part."""
    if os.path.isdir(source) and os.path.isdir(target):
        for name in os.listdir(source):
            _move(os.path.join(source, name), os.path.join(target, name))
        os.rmdir(source)
    else:
        shutil.move(source, target)


def _copy_folder(original: Any, src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
    with _unwrapped():
        source = _entry(for_reading(src))
        is_model = _places.is_own(source) and holds_weights(source)
    original(src, model_folder(dst) if is_model else dst, *arguments, **options)
    return dst


def _copy_metadata(original: Any, src: Any, dst: Any, **options: Any) -> None:
    original(for_reading(src), for_reading(dst), **options)


class _Wrapped:
    """A built-in function with a wrapper. Unlike a Python function, it is not bound when a class holds it."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._wrapper = wrapper

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        is_relative = options and any(options.get(name) is not None for name in ("dir_fd", "src_dir_fd", "dst_dir_fd"))
        if _state.is_busy or is_relative:
            return self._original(*arguments, **options)
        return self._wrapper(self._original, *arguments, **options)

    def __reduce__(self) -> Any:
        return self._original.__name__


_WRAPPERS: dict[Any, dict[str, Callable[..., Any]]] = {
    builtins: {"open": _open},
    os: {
        "open": _open_descriptor,
        "stat": _stat,
        **dict.fromkeys(("lstat", "access", "chmod"), _read),
        "utime": _set_times,
        "truncate": _truncate,
        "mkdir": _make_folder,
        "listdir": _list,
        "scandir": _scan,
        **dict.fromkeys(("remove", "unlink", "rmdir"), _remove),
        **dict.fromkeys(("rename", "replace"), _rename),
    },
    shutil: {"rmtree": _remove, "copytree": _copy_folder, "copystat": _copy_metadata},
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec" and not _state.is_busy:
        report_reading(getattr(arguments[0], "co_filename", None), "code")


def install() -> None:
    for module, wrappers in _WRAPPERS.items():
        for name, wrapper in wrappers.items():
            original = getattr(module, name)
            wrapped = _Wrapped(original, wrapper)
            wrapped.__module__ = module.__name__  # where pickle finds it
            setattr(module, name, wrapped)
            for supporters in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in supporters:
                    supporters.add(wrapped)
    io.open = builtins.open
    sys.addaudithook(_audit)
