"""Splits a shell script into commands, as text. Nothing in it is run."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from engine.errors import InputError
from orchestrator.spec.document import MAX_BYTES, MAX_VALUES

# Marks a word whose value only a shell would know. No script holds it, since it ends a C string.
UNKNOWN = "\0"
_DOLLAR = "\1"
_SUBSTITUTION = r"\$\((?:[^()\n]|\([^()\n]{0,200}\)){0,500}\)\)?|`[^`\n]*`"
_SYNTAX = re.compile(
    r"(?P<single>'[^']*')"
    r'|(?P<double>"(?:\\.|[^"\\])*")'
    r"|(?P<array>(?<=\w=)\((?:[^()]|\([^()]{0,200}\)){0,20000}\))"
    r"|(?P<continued>\\[^\S\n]*\n)"
    r"|(?P<pasted_space>[\xa0\u3000])"
    r"|(?P<escaped>\\.)"
    r"|(?P<ignored>(?<!\S)#[^\n]*|(?<!\S)[\d&]?>>?&?[ \t]*[^\s;|&]+)"
    rf"|(?P<substitution>{_SUBSTITUTION})"
    r"|(?P<end>[\n;|&])",
    re.DOTALL,
)
_VARIABLE = re.compile(r"\$(?:(\w+|[@*])|\{(\w+|@)(?:\[[@*]\])?(?::?[-=]([^}]{0,500}))?\}|\{[^}]{0,500}\})")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_END = "\2"
_BETWEEN_ITEMS = "\3"
"""Parts the items of an array, and the arguments of a script."""
_QUOTED = "\4"
_OPENS_BLOCK = ("if", "for", "while", "until", "case")
_CLOSES_BLOCK = ("fi", "done", "esac")
_KEYWORDS = ("then", "else", "do")


@dataclass
class Command:
    line: int
    words: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    """Those of `variables` that the program gets. The others are only the shell's."""
    written: list[str] = field(default_factory=list)
    """Each of `words` before its variables were expanded."""
    block: tuple[str, int] | None = None
    """The keyword and the line of the condition or the loop that it stands in."""


def commands_of(text: str, source: str, env: Mapping[str, str] = {}, arguments: Sequence[str] = ()) -> list[Command]:
    """Split a script into its commands. `env` and `arguments` are what it is started with."""
    commands: list[Command] = []
    variables = _with_arguments(env, arguments)
    exported: set[str] = set()
    blocks: list[tuple[str, int]] = []
    line = 1
    size = 0
    count = 0
    for statement in _SYNTAX.sub(_simplified, text).split(_END):
        start = line
        line = line + statement.count("\n")
        try:
            words = shlex.split(statement)
        except ValueError as error:
            raise InputError(f"{source}, line {start}: cannot read this command: {str(error).lower()}") from None
        if words and words[0] in _KEYWORDS:
            del words[0]
        if not words:
            continue
        if words[0] in _OPENS_BLOCK:
            blocks.append((words[0], start))
        elif words[0] in _CLOSES_BLOCK and blocks:
            blocks.pop()
        count = count + len(words)
        if count > MAX_VALUES:
            raise InputError(f"{source}, line {start}: past the limit of {MAX_VALUES:,} words")
        command = Command(start, variables=dict(variables), exported=set(exported), block=next(iter(blocks), None))
        assigned = []
        for written in words:
            word = _expanded(written, command.variables).replace(_QUOTED, "")
            size = size + len(word)
            if size > MAX_BYTES:
                raise InputError(f"{source}, line {start}: its variables expand past {MAX_BYTES // 1024} KiB")
            if not command.words and (assignment := _ASSIGNMENT.fullmatch(word)):
                command.variables[assignment[1]] = assignment[2]
                assigned.append(assignment[1])
            elif words[0] == "export":
                exported.add(word)
            else:
                parts = _split(word, written)
                command.words += parts
                command.written += [written.replace(_QUOTED, "")] * len(parts)
        command.exported.update(assigned)
        if words[0] == "export":
            exported.update(assigned)
        if words[0] == "shift" and not blocks:
            arguments = arguments[int(words[1]) if words[1:] and words[1].isdecimal() else 1 :]
            variables = _with_arguments(variables, arguments)
        if words[0] == "cd":
            variables.pop("PWD", None)
        if not command.words:
            variables = command.variables
            if blocks:  # only a shell knows whether this line runs
                variables |= dict.fromkeys(assigned, UNKNOWN)
        elif commands and command.words[0].startswith("--"):
            # A pasted command has often lost a backslash, or has one of its lines commented out.
            commands[-1].words += command.words
            commands[-1].written += command.written
        else:
            commands.append(command)
    return commands


def _with_arguments(variables: Mapping[str, str], arguments: Sequence[str]) -> dict[str, str]:
    named = {name: value for name, value in variables.items() if not name.isdecimal()}
    numbered = {str(number): value for number, value in enumerate(arguments, 1)}
    return named | numbered | {"@": _BETWEEN_ITEMS.join(arguments)}


def _split(word: str, written: str) -> list[str]:
    """Split an expanded word as a shell would, since a variable may hold several words, or none."""
    if _BETWEEN_ITEMS in word or re.search(r"\$\{?@|\[@\]", written):
        return list(filter(None, word.split(_BETWEEN_ITEMS)))
    if _VARIABLE.fullmatch(written) or re.match(r"\s*--[\w-]+\s", word):
        return word.split()
    return [word]


def _array(text: str) -> str:
    """Return `(a b)` as one word."""
    try:
        items = shlex.split(_SYNTAX.sub(_simplified, text[1:-1]).replace(_END, " "))
    except ValueError:
        items = [UNKNOWN]
    return shlex.quote(_BETWEEN_ITEMS.join(items).replace("\n", " ")) + "\n" * text.count("\n")


def _simplified(match: re.Match[str]) -> str:
    """Leave only what shlex reads as a shell would. Every line break stays, so that lines can be counted."""
    text = match[0]
    if match.lastgroup == "array":
        return _array(text)
    if match.lastgroup == "double" and "$" in text:
        text = f'"{_QUOTED}{text[1:]}'
    return {
        "single": text.replace("$", _DOLLAR),
        "double": re.sub(_SUBSTITUTION, UNKNOWN, text.replace("\\$", _DOLLAR)).replace("\\\n", "\n"),
        "continued": "\n",
        "pasted_space": " ",
        "escaped": text.replace("$", _DOLLAR),
        "ignored": "",
        "substitution": UNKNOWN,
        "end": f"\n{_END}" if text == "\n" else _END,
    }[str(match.lastgroup)]


def _expanded(word: str, variables: dict[str, str]) -> str:
    room = MAX_BYTES

    def value(match: re.Match[str]) -> str:
        nonlocal room
        name = match[1] or match[2]
        default = match[3]
        text = variables.get(name) or default
        if text is None:
            if name in variables or name in ("@", "*"):
                text = ""
            else:
                text = "~" if name == "HOME" else UNKNOWN
        if room < 0:
            return ""  # The caller refuses a word this long.
        room -= len(text)
        return text

    return _VARIABLE.sub(value, word).replace(_DOLLAR, "$")
