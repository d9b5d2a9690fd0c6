"""Whether the files and variables that a command's trials ran with are still the same."""

import ast
import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from engine.command.hook.finesweep_places import is_weights_file
from engine.command.rendering import config_values, words_of
from engine.config import CommandConfig, TrialConfig
from engine.files import file_digest, quick_digest, write_whole
from orchestrator.spec.secrets import is_secret
from orchestrator.store.trial_files import TrialFiles

_MOST_BYTES_READ_WHOLE = 2**29
# A value that is short enough to guess should not be quick to guess from its digest.
_HASH_ROUNDS = 20_000
_CREDENTIALS_FILE = re.compile(r"(?i)\.env(\..*)?|\.netrc|(.*[._-])?(token|secrets?|credentials|api_?key)(\..*)?")
# These say where and how fast a program runs, and not what it learns.
_INCIDENTAL_VARIABLE = re.compile(
    r"(?i)(NCCL|GLOO|WANDB|MLFLOW|TQDM|TORCH_DISTRIBUTED|MASTER)_.*|.*_(THREADS|PROXY|OFFLINE|VERBOSITY|HOME|ALLOC_CONF)"
    r"|.*CACHE.*|(LD_LIBRARY_)?PATH|TMPDIR|TOKENIZERS_PARALLELISM|CUDA_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING|HF_ENDPOINT"
)


def _digest(path: Path) -> str | None:
    """Return the file's digest, or None if it has gone. The program then fails, or makes it again."""
    try:
        found = path.stat()
        return _digest_of_version(path, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    except OSError:
        return None


@lru_cache(maxsize=4096)
def _digest_of_version(path: Path, size: int, *times: int) -> str:
    if is_weights_file(path.name) or size > _MOST_BYTES_READ_WHOLE:
        return quick_digest(path).hex()
    if path.suffix == ".py":  # comments and formatting do not count
        with suppress(SyntaxError, ValueError, RecursionError):
            return hashlib.sha256(ast.unparse(ast.parse(path.read_bytes())).encode()).hexdigest()
    return file_digest(path)


@lru_cache(maxsize=4096)
def _value_digest(value: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), salt.encode(), _HASH_ROUNDS).hex()[:16]


def _variables(command: CommandConfig, salt: str) -> dict[str, str]:
    return {
        name: _value_digest(value, salt)
        for name, value in command.env.items()
        if not is_secret(name) and not _INCIDENTAL_VARIABLE.fullmatch(name)
    }


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield from (value, value.partition("=")[2])


def named_files(config: TrialConfig, before: float) -> list[Path]:
    """Return the files that the command names and that are older than this time. A newer one may be an output."""
    command = config.command
    program, *words = words_of(command)
    if Path(program).parent.name != "bin":
        words.append(program)
    found = []
    for text in filter(None, _texts_in([words, config.args, command.env, config_values(command.config)])):
        path = Path(command.folder or "", text)
        with suppress(OSError, ValueError):  # most texts are no path
            if path.is_file() and path.stat().st_mtime < before:
                found.append(path.resolve())
    return found


class RecordedInputs(BaseModel):
    """What one trial ran with."""

    files: dict[str, str] = {}
    """Digests, by the path from the command's folder if the file lies in it."""
    variables: dict[str, str] = {}
    """Salted digests of the values of `command.env`. A secret has none, since it may be renewed."""
    made: list[str] = []
    """The files that it made outside its own folder, which are no inputs."""
    salt: str = Field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def begin(cls, command: CommandConfig) -> Self:
        inputs = cls()
        inputs.variables = _variables(command, inputs.salt)
        return inputs

    @classmethod
    def read(cls, files: TrialFiles) -> Self | None:
        if not files.inputs.exists():
            return None
        return cls.model_validate_json(files.inputs.read_bytes())

    def write(self, files: TrialFiles) -> None:
        write_whole(files.inputs, self.model_dump_json())

    def add(self, paths: Iterable[Path], command: CommandConfig) -> None:
        folder = Path(command.folder or "").resolve()
        own_config = command.config and Path(command.config).resolve()  # it has a digest that ignores comments
        for path in paths:
            name = str(path.relative_to(folder) if path.is_relative_to(folder) else path)
            if name in self.files or path == own_config or _CREDENTIALS_FILE.fullmatch(path.name):
                continue
            digest = _digest(path)
            if digest:
                self.files[name] = digest

    def changes(self, command: CommandConfig) -> list[str]:
        """Return what differs today."""
        folder = Path(command.folder or "").resolve()
        changed = [name for name, digest in self.files.items() if _digest(folder / name) not in (digest, None)]
        now = _variables(command, self.salt)
        names = [name for name in self.variables | now if self.variables.get(name) != now.get(name)]
        return [*changed, *(f"{name} in command.env" for name in names)]


def made_by(trials: Iterable[TrialFiles]) -> list[str]:
    recorded = filter(None, map(RecordedInputs.read, trials))
    return sorted({path for inputs in recorded for path in inputs.made if os.path.lexists(path)})
