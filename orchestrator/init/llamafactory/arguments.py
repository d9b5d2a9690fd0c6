"""Reads LLaMA-Factory's arguments from a YAML file or a script, and keeps account of what became of each."""

import os
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from engine.errors import InputError
from orchestrator.init.llamafactory.keys import MODEL_KEYS, NOT_TRAINING, RENAMED
from orchestrator.init.script import UNKNOWN, Command, commands_of
from orchestrator.runners.command.programs import LLAMA_FACTORY, program_of_config
from orchestrator.spec.document import Node, parse, read_text
from orchestrator.spec.problems import Place, Problems
from orchestrator.spec.settings import Schema
from orchestrator.spec.values import INVALID, read_setting, read_value

_YAML = (".yaml", ".yml", ".json")
# A flag whose dashes an editor has changed must not pass for the value of the flag before it.
_FLAG = re.compile(r"--|[-–—][a-z]")
_PROCESSES = re.compile(r"--(?:nproc[-_]per[-_]node|num_gpus|num_processes)[= ](\d{1,4})\b")


@dataclass
class Arguments:
    path: Path
    problems: Problems = field(default_factory=Problems)
    nodes: dict[str, Node] = field(default_factory=dict)
    """By their current names."""
    spelled: dict[str, str] = field(default_factory=dict)
    program: str = ""
    processes: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    mapped: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, written: str, node: Node) -> None:
        name = RENAMED.get(written, written)
        self.nodes[name] = node
        self.spelled[name] = written

    def given(self, name: str) -> bool:
        return name in self.nodes and not self.nodes[name].is_null and self.nodes[name].value != "None"

    def get(self, name: str, schema: Schema, default: Any = None) -> Any:
        if not self.given(name) or not self._is_known(name):
            return default
        value = read_value(schema, self.nodes[name], self.problems, self.spelled[name])
        return default if value is INVALID else value

    def names(self, name: str) -> list[str]:
        """Return a list, which is usually written as text with commas."""
        text: Schema = {"type": "string"}
        value = self.get(name, {"anyOf": [text, {"type": "array", "items": text}]}, [])
        return [item.strip() for item in (value.split(",") if isinstance(value, str) else value) if item.strip()]

    def copy(self, name: str, key: str) -> None:
        if self.given(name) and self._is_known(name):
            self.set(key, read_setting(key, self.nodes[name], self.problems, self.spelled[name]), name)

    def set(self, key: str, value: Any, *names: str) -> None:
        self.settings[key] = value
        self.mapped |= {name: key for name in names if self.given(name)}

    def drop(self, name: str, reason: str) -> None:
        if self.given(name):
            self.dropped[name] = reason

    def refuse(self, name: str, reason: str) -> None:
        place = self.nodes[name].place if name in self.nodes else Place(str(self.path))
        self.problems.add(place, self.spelled.get(name, name), reason)

    def find(self, relative: str) -> Path | None:
        """Find a path from where LLaMA-Factory ran: a folder above the file, or else the working folder."""
        roots = [*self.path.resolve().parents[:4], Path.cwd()]
        places = (root / os.path.expanduser(relative) for root in roots)
        return next((place for place in places if os.path.exists(place)), None)

    def _is_known(self, name: str) -> bool:
        known = UNKNOWN not in self.nodes[name].value
        if known:
            return known
        self.refuse(name, "its value comes from a command or a variable that the script does not set; write it out")
        return False


def read_arguments(path: Path) -> Arguments:
    arguments = Arguments(path)
    text = re.sub(r"\r\n?", "\n", read_text(path))
    by_content = path.suffix.lower() != ".sh" and re.search(rf"^({'|'.join(MODEL_KEYS)}):", text, re.MULTILINE)
    if path.suffix.lower() in _YAML or by_content:
        _from_yaml(path, arguments)
    else:
        _from_command(_training_command(text, path), text, arguments)
    return arguments


def _from_yaml(path: Path, arguments: Arguments) -> None:
    root = parse(read_text(path), Place(str(path), 1), arguments.problems)
    if not isinstance(root.value, dict):
        raise InputError(f"{path}: not a LLaMA-Factory training config, which is a mapping of keys to values")
    program = program_of_config(root.value)
    if program and program is not LLAMA_FACTORY and not {"dataset", "train_file"} & root.value.keys():
        raise InputError(
            f"{path}: this is a config of {program.name}, and not of LLaMA-Factory. To sweep that program as it is, "
            "give the line that you run today to `finesweep init --command`"
        )
    if {"peft_config", "train_dataset"} & root.value.keys():
        raise InputError(
            f"{path}: this is the nested v1 format (peft_config, train_dataset); only the flat one is read"
        )
    for name, node in root.value.items():
        arguments.add(name, node)


def _start(words: list[str]) -> int:
    """Return where the launcher's own words end."""
    for index, word in enumerate(words):
        if word.endswith(".py") or (word == "train" and index and re.search("llamafactory|lmf", words[index - 1])):
            return index + 1
    return next((index for index, word in enumerate(words) if word.startswith("--")), len(words))


def _training_command(text: str, path: Path) -> Command:
    def has(command: Command, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word, re.DOTALL) for word in command.words[_start(command.words) :])

    commands = commands_of(text, str(path))
    found = [c for c in commands if has(c, r"--do[-_]train(=[Tt]rue)?") or _config_of(c)]
    for command in [] if found else commands:
        for program, word in pairwise(command.words):
            if word in NOT_TRAINING and re.search("llamafactory|lmf", program):
                raise InputError(f"{path}, line {command.line}: {NOT_TRAINING[word]}")
    found = found or [c for c in commands if has(c, r"--(dataset|stage|train_file)(=.*)?")]
    if not found:
        raise InputError(f"{path}: found no training command, such as `llamafactory-cli train ...`, in it")
    if len(found) > 1:
        lines = ", ".join(str(command.line) for command in found[:10])
        raise InputError(f"{path}: has training commands at lines {lines}; put the one to import in a file of its own")
    return found[0]


def _config_of(command: Command) -> str | None:
    first = command.words[_start(command.words) :][:1]
    if first and first[0].endswith(_YAML) and not first[0].startswith("-"):
        return first[0]
    return None


def _from_command(command: Command, text: str, arguments: Arguments) -> None:
    start = _start(command.words)
    launcher = command.words[:start]
    words = [word for word in command.words[start:] if word]
    arguments.program = PurePosixPath("".join(launcher[-1:])).name
    arguments.processes = _processes(" ".join(launcher), command.variables)
    config = _config_of(command)
    if config:
        found = arguments.find(config)
        if not found:
            raise InputError(f"{arguments.path}, line {command.line}: cannot find {config.replace(UNKNOWN, '$...')}")
        _from_yaml(found, arguments)
        words = words[1:]
    lines = list(enumerate(text.split("\n"), 1))[command.line - 1 :]
    first_line = {word: number for number, line in reversed(lines) for word in line.replace("=", " ").split()}
    words.reverse()
    while words:
        word = words.pop()
        flag, equals, value = word.partition("=")
        place = Place(str(arguments.path), first_line.get(flag, command.line))
        if not re.match(r"--|\w+=", word):
            arguments.problems.add(place, word.replace(UNKNOWN, "$..."), "neither a --flag nor a flag's value")
            continue
        values = [value] if equals else []
        while not equals and words and not _FLAG.match(words[-1]):
            values.append(words.pop())
        arguments.add(flag.removeprefix("--").replace("-", "_"), Node(",".join(values) if values else "true", place))


def _processes(launcher: str, variables: dict[str, str]) -> int | None:
    """Return how many GPUs shared each step, where the command shows it."""
    match = _PROCESSES.search(f"{launcher} --nproc_per_node={variables.get('NPROC_PER_NODE')}")
    if match:
        return int(match[1]) or None
    devices = variables.get("CUDA_VISIBLE_DEVICES", "")
    if re.fullmatch(r"\d+(,\d+)*", devices):
        if re.search("llamafactory|lmf|deepspeed|accelerate", launcher):
            return devices.count(",") + 1
        return 1
    return None
