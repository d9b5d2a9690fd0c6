"""Whose a path is: the trial's, a cache's or the user's."""

from __future__ import annotations

import os
import re
import sys

_WEIGHTS = re.compile(
    r"(?i).*\.(safetensors|pt|pth|ckpt|gguf|onnx|h5|keras|joblib|msgpack|distcp)"
    r"|.*(model|weight|adapter|checkpoint|ckpt|lora).*\.(bin|pkl|pickle|npz|npy|tar|zip)"
)
_CACHE_NAME = re.compile(r"(?i)(.*[._-])?cache|__pycache__|last_run_prepared|.*\.lock")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR")
# These libraries write downloads, compiled code or records of their own, to wherever they are told.
_CACHE_KEEPERS = re.compile(
    r"(huggingface_hub\.(file_download|_snapshot_download|_local_folder|utils)|torch\.(hub|_inductor|_dynamo)"
    r"|torch\.utils\.cpp_extension|unsloth_zoo\.compiler|filelock|modelscope|triton|wandb|mlflow)(\..*)?"
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_weights_file(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def holds_weights(path: str) -> bool:
    names = (name for _, _, files in os.walk(path) for name in files)
    return is_weights_file(os.path.basename(path)) or any(map(is_weights_file, names))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or is_within(path, _STANDARD_LIBRARY)


def is_called_by_a_cache() -> bool:
    """Return whether a library that keeps a cache is making this call.

    Only the nearest caller outside the standard library counts, since a whole script may run under `wandb.agent`.
    """
    frame = sys._getframe().f_back
    while frame:
        module = frame.f_globals.get("__name__") or ""
        file = frame.f_code.co_filename
        is_standard = file.startswith("<frozen") or (is_within(file, _STANDARD_LIBRARY) and "-packages" not in file)
        if not is_standard and not module.startswith("finesweep_"):
            return bool(_CACHE_KEEPERS.fullmatch(module))
        frame = frame.f_back
    return False


class Places:
    """Tells whose a path is. Its methods take paths whose links have been resolved."""

    def __init__(self, folder: str, own: list[str], run_started: float, made: list[str]) -> None:
        """`folder` is where the command runs, and `own` are the trial's folders."""
        self.folder = os.path.realpath(folder)
        self._own = [os.path.realpath(path) for path in own]
        self._run_started = run_started
        self.made = set(made)
        """The files that this process or an earlier trial has made. They may look older than the run."""
        caches = ["/proc", "/sys", sys.prefix, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        self._caches = [path for path in map(os.path.realpath, caches) if not is_within(self.folder, path)]
        temporary = ["/tmp", "/var/tmp", "/dev/shm", os.environ.get("TMPDIR") or "/tmp"]
        self._temporary = [os.path.realpath(path) for path in temporary]
        self._hidden_at_home = os.path.join(os.path.realpath(os.path.expanduser("~")), ".")

    def is_own(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self._own)

    def is_cache(self, path: str) -> bool:
        if any(is_within(path, cache) for cache in self._caches):
            return True
        shared = os.path.commonpath([path, self.folder])  # the user's project may itself lie in such a folder
        if path.startswith(self._hidden_at_home) and not shared.startswith(self._hidden_at_home):
            return True
        return any(map(_CACHE_NAME.fullmatch, path[len(shared) :].split(os.sep)))

    def is_temporary(self, path: str) -> bool:
        folders = [folder for folder in self._temporary if is_within(path, folder)]
        if is_within(path, self.folder):
            return any(not is_within(self.folder, folder) for folder in folders)
        return bool(folders)

    def is_users(self, path: str) -> bool:
        """Return whether this is a file, or a folder with a file, that no trial has made."""
        if os.path.isdir(path) and not os.path.islink(path):
            return any(self.is_users(os.path.join(path, name)) for name in os.listdir(path))
        if not (os.path.isfile(path) or os.path.islink(path)) or path in self.made:
            return False
        if is_weights_file(os.path.basename(path)) and not self.is_temporary(path):
            return True  # a trial's weights are never written here
        return os.lstat(path).st_mtime < self._run_started
