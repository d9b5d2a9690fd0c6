"""A command line with its config file: the values that they hold, and where a trial's own values go instead."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.command.launchers import Option, find_launcher
from engine.command.rendering import config_values, escaped, flat_values
from orchestrator.init.launch.shell import Invocation
from orchestrator.init.script import UNKNOWN

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_CONFIG_FLAG = re.compile(r"c|(train_|training_|yaml_)?(config|cfg|conf|yaml|recipe)(_file|_path)?")
_FLAG = re.compile(r"(?P<prefix>--?)(?P<name>[A-Za-z_][\w.-]*)(?:=(?P<value>.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2})(?P<name>[A-Za-z_][\w.-]*)=(?P<value>.*)", re.DOTALL)


@dataclass(frozen=True)
class Argument:
    prefix: str
    name: str
    """As the line spells it."""
    value: str
    words: range
    has_equals: bool


def _arguments(words: list[str], start: int) -> dict[str, Argument]:
    """Return the program's `--name value`, `--name=value` and `name=value`, by their names in snake case."""
    found = {}
    for at in range(start, len(words)):
        match = _FLAG.fullmatch(words[at]) or _OVERRIDE.fullmatch(words[at])
        if not match:
            continue
        value = match["value"]
        end = at + 1
        if value is None:
            value = "true"
            if end < len(words) and not (_FLAG.fullmatch(words[end]) or _OVERRIDE.fullmatch(words[end])):
                value = words[end]
                end += 1
        argument = Argument(match["prefix"], match["name"], value, range(at, end), match["value"] is not None)
        found[argument.name.replace("-", "_")] = argument
    return found


class Line:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self.words = invocation.words
        self.launcher = find_launcher(self.words)
        self._start = self.launcher.end if self.launcher else 1
        self.arguments = _arguments(self.words, self._start)
        self._replaced: dict[int, str] = {}
        """By position, what the spec has in the place of a word."""
        self._added: list[str] = []
        self.config: Path | None = None
        self._in_config: dict[str, Any] = {}
        self.takes_any_key = False
        """It is a known program, whose config takes every name that its line does."""
        self.keeps_order = False
        """No value may move to `{args}`."""

    def positional(self) -> list[str]:
        """Return the words that name the program, such as its script, its module and its subcommand."""
        named = {at for one in self.arguments.values() if len(one.name) > 1 for at in one.words}
        if "module" in self.arguments:
            named -= set(self.arguments["module"].words)
        options = self.launcher.options.values() if self.launcher else ()
        named |= {at for option in options for at in option.words}
        return [word for at, word in enumerate(self.words) if at not in named]

    def config_candidate(self) -> tuple[int, Path] | None:
        """Return where the line names the program's own config, and not DeepSpeed's or the launcher's."""
        candidates = [
            (one.words[-1], one.value) for name, one in self.arguments.items() if _CONFIG_FLAG.fullmatch(name)
        ]
        named = {at for one in self.arguments.values() for at in one.words}
        candidates += [(at, word) for at, word in enumerate(self.words) if at >= self._start and at not in named]
        for at, name in candidates:
            if name.lower().endswith(_CONFIG_SUFFIXES):
                if UNKNOWN in name:
                    raise self._invocation.unreadable(at)
                return at, self._invocation.folder / Path(name).expanduser()
        return None

    def use_config(self, at: int, path: Path) -> None:
        self._in_config = flat_values(config_values(str(path)))
        self.config = path
        flag = _FLAG.fullmatch(self.words[at]) or _OVERRIDE.fullmatch(self.words[at])
        self._replaced[at] = f"{flag['prefix']}{flag['name']}={{config}}" if flag else "{config}"

    def drop_config(self) -> None:
        """Leave the config to the program, unchanged."""
        self._replaced = {at: word for at, word in self._replaced.items() if "{config}" not in word}
        self._in_config = {}
        self.config = None

    def values(self) -> dict[str, str]:
        """Return what the program gets today, by dotted key. The line overrides the config."""
        in_config = {name: str(value) for name, value in self._in_config.items()}
        return in_config | {name: argument.value for name, argument in self.arguments.items()}

    def require_known(self, key: str) -> None:
        argument = self.arguments.get(key)
        if argument and UNKNOWN in argument.value:
            raise self._invocation.unreadable(argument.words[-1])

    def take_over(self, key: str) -> str:
        """Have the spec's `args` decide this value, passed in the line's own style. Return its key in the spec."""
        argument = self.arguments.get(key)
        if self.config and (key in self._in_config or self.takes_any_key):
            self.remove(argument)
            return f"args.{key}"
        if not argument:
            if "." in key:
                self._added.append(f"{key}={{args.{key}}}")
            elif "{args}" not in self._added:
                self._added.append("{args}")
            return f"args.{key}"
        self.remove(argument)
        if argument.prefix == "--" and not (argument.has_equals or self.config or self.keeps_order):
            if "{args}" not in self._added:
                self._added.append("{args}")
        else:
            separator = "=" if argument.has_equals else " "
            self._replaced[argument.words[0]] = f"{argument.prefix}{argument.name}{separator}{{args.{argument.name}}}"
        return f"args.{argument.name}"

    def remove(self, argument: Argument | Option | None) -> None:
        for at in argument.words if argument else ():
            self._replaced[at] = ""

    def replace(self, argument: Argument | Option, placeholder: str) -> None:
        self.remove(argument)
        flag = self.words[argument.words[0]].partition("=")[0]
        self._replaced[argument.words[0]] = f"{flag}={placeholder}"

    def text(self) -> str:
        """Return it as `command.run`."""
        words = []
        for at, word in enumerate(self.words):
            if at in self._replaced:
                words.append(self._replaced[at])
            elif UNKNOWN in word:
                raise self._invocation.unreadable(at)
            else:
                words.append(shlex.quote(escaped(word)))
        return " ".join(filter(None, [*words, *self._added]))
