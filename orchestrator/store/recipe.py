"""What trains a trial again with no finesweep. It holds no secret, and no value of `command.env`."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from engine.files import write_whole
from orchestrator.store.trial_files import TrialFiles

OUTPUT = "retrained"
"""Where the command writes, in the folder that it runs in."""
CONFIG = "\0config"
"""Stands for the config's path in a word."""
FIELDS_FOLDER = "winning_values"
_FILE = "recipe.json"


class Recipe(BaseModel):
    words: list[str]
    folder: str
    """Where the command runs."""
    env: dict[str, str | None] = {}
    """None stands for a value of the user's."""
    first_on_path: str | None = None
    """The `bin` folder of the program's own environment."""
    needs_output_folder: bool = False
    config_name: str | None = None
    config_text: str | None = None
    fields: dict[str, Any] = {}
    """What the hook set in the program's own objects."""
    left_out: list[str] = []
    """The names of the secrets."""

    @classmethod
    def read(cls, files: TrialFiles) -> Self | None:
        path = files.folder / _FILE
        if not path.exists():
            return None
        return cls.model_validate_json(path.read_bytes())

    def write(self, files: TrialFiles) -> None:
        write_whole(files.folder / _FILE, self.model_dump_json())

    @property
    def needs_export(self) -> bool:
        return bool(self.config_name or self.fields)

    def with_env(self, values: Mapping[str, str]) -> Self:
        env = {name: values.get(name) if value is None else value for name, value in self.env.items()}
        return self.model_copy(update={"env": env})

    def command_from(self, export: Path) -> str:
        """Return the command, for an export in this folder."""
        is_here = Path(self.folder).resolve() == Path.cwd().resolve()
        if is_here:
            return self.command(shlex.quote(str(export)))
        return f"cd {shlex.quote(self.folder)} && {self.command(shlex.quote(str(export.absolute())))}"

    def command(self, export: str) -> str:
        """Return the line for a shell. `export` is the export's folder, already quoted."""

        def quoted(word: str) -> str:
            before, found, after = word.partition(CONFIG)
            if not found:
                return shlex.quote(word)
            parts = [before and shlex.quote(before), export, shlex.quote(f"/{self.config_name}{after}")]
            return "".join(parts)

        env = {name: f'"${{{name}:?}}"' if value is None else quoted(value) for name, value in self.env.items()}
        if self.first_on_path:
            env["PATH"] = f'{shlex.quote(self.first_on_path)}:"$PATH"'
        if self.fields:
            env["PYTHONPATH"] = f'{export}/{FIELDS_FOLDER}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        line = " ".join([*(f"{name}={value}" for name, value in env.items()), *map(quoted, self.words)])
        if self.needs_output_folder:
            return f"mkdir -p {OUTPUT} && {line}"
        return line
