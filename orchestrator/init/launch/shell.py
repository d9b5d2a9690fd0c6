"""Finds the training command in what the user has pasted: one line, a whole script, or `bash script.sh`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from engine.command.launchers import find_launcher, why_out_of_reach
from engine.errors import InputError
from orchestrator.init.script import UNKNOWN, Command, commands_of
from orchestrator.spec.document import MAX_BYTES

_WRAPPERS = ("nohup", "time", "exec", "env")
# What a line is copied with, from a terminal or a notebook.
_PROMPT = re.compile(r"(?m)^[ \t]*(\$ |!(?=[\w./]))")
_SHELLS = ("bash", "sh", "zsh")
# A trial needs none of these.
_INCIDENTAL = re.compile(
    r"set|shift|echo|printf|date|mkdir|tee|tail|grep|sleep|wait|exit|pwd|ls|which|hostname|nvidia-smi|unset|trap|true|"
    r"cd|if|elif|fi|for|while|until|done|case|esac|test|\[\[?"
)
_SETS_UP = ("source", ".", "module", "ulimit")
# Where a script has several commands, each of these narrows them down in turn.
_SIGNS_OF_TRAINING = (
    re.compile(r"[\s._-](lr|learning[_-]rate)[= ]"),
    re.compile(r"^(\S+ ){0,8}?(\S*[/._-])?(train|fine_?tune|sft|dpo|grpo|rlhf)([._-]\S*)?( |$)"),
)
_MOST_NESTED_SCRIPTS = 3


@dataclass
class Invocation:
    words: list[str]
    env: dict[str, str]
    folder: Path
    source: str
    """What to call the text in a message."""
    text: str
    line: int
    written: list[str]
    """Each of `words` before its variables were expanded."""
    notes: list[str] = field(default_factory=list)

    def unreadable(self, at: int) -> InputError:
        """Return the error for a word whose value only a shell would know."""
        written = self.written[at]
        variable = re.search(r"\$\{?\w+[^\s/]*", written)
        if variable and UNKNOWN not in written:
            sought = re.escape(variable[0])
            cause = f"{variable[0]} is a variable that the text does not set, or sets by a command or a condition"
        else:
            sought = r"\$\(|`"
            cause = "a $(command) gives this value"
        lines = list(enumerate(self.text.split("\n"), 1))[self.line - 1 :]
        line = next((number for number, text in lines if re.search(sought, text)), self.line)
        return InputError(f"{self.source}, line {line}: {cause}, and no shell will run it. Write the value out")


def find_invocation(text: str) -> Invocation:
    found = _read(text, "--command", Path.cwd(), arguments=(), env={})
    for _ in range(_MOST_NESTED_SCRIPTS):
        if Path(found.words[0]).name in _SHELLS and found.words[1:-1] in (["-c"], ["-lc"]):
            found = _read(found.words[-1], found.source, found.folder, arguments=(), env=found.env)
        at = _script_at(found.words)
        if at is None:
            break
        if UNKNOWN in found.words[at]:
            raise found.unreadable(at)
        name = found.words[at]
        inner = _read(_script_text(found.folder / name), name, found.folder, found.words[at + 1 :], found.env)
        inner.notes[:0] = [*found.notes, f"The command is read from {name}, which the sweep itself does not run."]
        found = inner
    return found


def _script_at(words: Sequence[str]) -> int | None:
    if words[0].endswith(".sh"):
        return 0
    if Path(words[0]).name in _SHELLS and "-c" not in words[:3]:
        return next((at for at, word in enumerate(words) if at and not word.startswith("-")), None)
    return None


def _script_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_BYTES)
    except OSError as error:
        raise InputError(f"--command: cannot read {path}: {error.strerror}") from None


def _read(text: str, source: str, folder: Path, arguments: Sequence[str], env: dict[str, str]) -> Invocation:
    text = _PROMPT.sub("", text.replace("\r\n", "\n"))
    commands = commands_of(text, source, env | {"PWD": str(folder)}, arguments)
    commands = [command for command in map(_unwrapped, commands) if command.words]
    training = _training_command(commands, source)
    found = Invocation(
        words=[os.path.expanduser(word) for word in training.words],
        env={name: value for name, value in training.variables.items() if name in training.exported or name in env},
        folder=folder,
        source=source,
        text=text,
        line=training.line,
        written=training.written,
    )
    is_before = True
    for command in commands:
        name = command.words[0]
        if command is training:
            is_before = False
        elif name == "cd" and is_before:
            found.folder = _entered(found.folder, command, source)
        elif name in _SETS_UP and is_before and command.words[-1].endswith("bin/activate"):
            _activate(found, command)
        elif not _INCIDENTAL.fullmatch(name):
            found.notes.append(f"`{name}` in line {command.line} is left out. If trials need it, run it first.")
    return found


def _unwrapped(command: Command) -> Command:
    """Take off `nohup`, `env NAME=VALUE` and their like."""
    while command.words and (command.words[0] in _WRAPPERS or re.match(r"[A-Za-z_]\w*=", command.words[0])):
        name, equals, value = command.words.pop(0).partition("=")
        del command.written[0]
        if equals:
            command.variables[name] = value
            command.exported.add(name)
    return command


def _training_command(commands: Sequence[Command], source: str) -> Command:
    def is_setup(words: Sequence[str]) -> bool:
        return bool(_INCIDENTAL.fullmatch(words[0])) or words[0] in _SETS_UP or words[1:2] == ["activate"]

    found = [command for command in commands if not is_setup(command.words)]
    for sign in _SIGNS_OF_TRAINING:
        found = [command for command in found if sign.search(" ".join(command.words))] or found
    found = [command for command in found if find_launcher(command.words)] or found
    if not found:
        raise InputError(f"{source}: found no training command in it")
    if len(found) > 1:
        lines = ", ".join(str(command.line) for command in found[:10])
        raise InputError(f"{source}, lines {lines}: any of these commands may be the one to sweep. Give only that one")
    (command,) = found
    if command.block:
        keyword, line = command.block
        raise InputError(
            f"{source}, line {line}: the training command stands inside this `{keyword}`, which only a shell can "
            "follow. Give the command as it runs once"
        )
    reason = why_out_of_reach(command.words)
    if reason:
        raise InputError(f"{source}, line {command.line}: {reason}")
    return command


def _entered(folder: Path, command: Command, source: str) -> Path:
    target = command.words[-1] if len(command.words) > 1 else "~"
    if UNKNOWN in target or command.block:
        raise InputError(f"{source}, line {command.line}: only a shell knows where this `cd` leads. Write it out")
    entered = Path(os.path.normpath(folder / os.path.expanduser(target)))
    if not entered.is_dir():
        raise InputError(f"{source}, line {command.line}: there is no folder {entered}")
    return entered


def _activate(found: Invocation, command: Command) -> None:
    """Replace an environment's activation by naming the program with its whole path there, or else add a note."""
    script = command.words[-1]
    program = found.folder / Path(os.path.expanduser(script.replace(UNKNOWN, "?"))).parent / found.words[0]
    if UNKNOWN not in found.words[0] and program.is_file():
        found.words[0] = str(program)
    else:
        found.notes.append(f"Line {command.line} activates an environment. Give the program's whole path in it.")
