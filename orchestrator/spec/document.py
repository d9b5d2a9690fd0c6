"""YAML as a tree of text with line numbers. What a piece of text means is up to the setting that it is for."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from engine.errors import InputError
from orchestrator.spec.problems import Place, Problems, shortened

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000
_LOOKALIKE = "U+{:04X} only looks like a space or a colon; type a plain one"
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}

_NUMBERS = re.compile(r"\[\s*([-+\d.eE,\s]+)\]")
_GLUED = re.compile(r"(?<![\d.eE])(?<![eE][-+])(\d+),(\d+)")
_TEXT_KEYS = ("prompt", "response", "system", "pattern", "criteria")


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    place: Place
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL")

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return "an empty value" if self.is_null else repr(shortened(self.value))
        return ("a " if self.value else "an empty ") + ("list" if isinstance(self.value, list) else "mapping")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB for a file of settings")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def parse(text: str, origin: Place, problems: Problems) -> Node:
    """Parse YAML into a tree, or raise `InputError`. Lines are numbered if `origin` has a line."""
    builder = _Builder(text, origin, problems)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        line, message = _syntax_error(error, text)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        message = f"the character U+{error.character:04X} is not allowed; save the file as plain UTF-8 text"
    except (ValueError, OverflowError):
        line = 0
        message = "an escape in double quotes names no character"
    except _Refused as error:
        line, message = error.args
    problems.add(builder.place(line), "", message)
    problems.raise_any()
    raise AssertionError("unreachable")


def node_of(value: Any, place: Place) -> Node:
    """Return a Python value as if it had been written in YAML."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return Node({str(key): node_of(item, place) for key, item in value.items()}, place)
    if isinstance(value, list | tuple):
        return Node([node_of(item, place) for item in value], place)
    return Node("" if value is None else str(value), place, quoted=isinstance(value, str | os.PathLike))


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    # PyYAML's own message quotes the line, which may hold a password.
    mark = error.problem_mark
    if error.context_mark and any(word in str(error.context) for word in ("quoted", "simple key", "flow")):
        mark = error.context_mark
    number = mark.line if mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    if "'\\t'" in str(error.problem):
        return number, "YAML does not allow a tab here; use spaces"
    # The parser notices these only a line or more later.
    odd = re.search(r"^ *(?:[\w.]+:?)?([\xa0\u3000：])", text, re.MULTILINE)
    if odd:
        return text.count("\n", 0, odd.start()), _LOOKALIKE.format(ord(odd[1]))
    if line.startswith("```"):
        return number, "this is a Markdown fence, not YAML; remove the ``` lines"
    key, _, value = line.strip().partition(": ")
    if key.rpartition(".")[2] in ("prompt", "response", "system", "pattern"):
        if not value.lstrip().startswith(('"', "'")):
            return number, f'{key}: put the text in quotes, as in {key}: "{shortened(value.strip())}"'
        if "escape" in str(error.problem):
            return number, f"{key}: a backslash is an escape in double quotes; use single quotes"
    context = f" {error.context}" if error.context else ""
    return number, f"not valid YAML: {error.problem}{context}; check the indentation, brackets and quotes"


class _Refused(Exception):
    """A line, counted from 0, and the reason."""


class _Builder:
    """Builds from events, so that a file past a limit is refused before the rest of it is parsed."""

    def __init__(self, text: str, origin: Place, problems: Problems) -> None:
        self.text = text
        self.origin = origin
        self.problems = problems
        self.events: Iterator[Any] = yaml.parse(text, Loader=yaml.SafeLoader)
        self.read_to = 0
        self.anchors: dict[str, Node] = {}
        self.values = self.characters = 0

    def place(self, line: int) -> Place:
        if self.origin.line:
            return Place(self.origin.source, line + 1)
        return self.origin

    def document(self) -> Node:
        root = Node("", self.origin)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                node = self.node(event, 1)
                if not (root.is_null or node.is_null):
                    raise _Refused(node.place.line - 1, "a second YAML document starts here; a file holds one")
                root = root if node.is_null else node
        return root

    def node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line
        start = event.start_mark.index
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _Refused(line, "* refers to no finished anchor; if it is text, such as a glob, put it in quotes")
            self.count(self.anchors[event.anchor], depth, line)
            return self.anchors[str(event.anchor)]
        if event.tag is not None and event.tag not in _STANDARD_TAGS:
            raise _Refused(line, "YAML tags are not read; if the ! is text, put it in quotes")
        quoted = bool(getattr(event, "style", None)) or str(event.tag).endswith(":str")
        node = Node(getattr(event, "value", ""), self.place(line), quoted)
        self.count(node, depth, line)
        if isinstance(event, yaml.SequenceStartEvent):
            node = Node(list(self.children(depth + 1)), node.place)
            slip = comma_in_number(self.text[start : self.read_to])
            if slip:
                self.problems.notice(node.place, slip)
        elif isinstance(event, yaml.MappingStartEvent):
            node = Node(self.mapping(depth + 1), node.place)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def children(self, depth: int) -> Iterator[Node]:
        for event in self.events:
            self.read_to = event.end_mark.index
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield self.node(event, depth)

    def mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        children = self.children(depth)
        for key in children:
            value = next(children)
            if not isinstance(key.value, str):
                self.problems.add(key.place, "", "a key must be a name; put text that holds braces in quotes")
            elif key.value.startswith(("\xa0", "\u3000")):
                self.problems.add(key.place, "", _LOOKALIKE.format(ord(key.value[0])))
            elif key.value == "<<" and not key.quoted:
                for part in value.value if isinstance(value.value, list) else [value]:
                    if isinstance(part.value, dict):
                        merged = part.value | merged
                    else:
                        self.problems.add(key.place, "<<", f"can merge only a mapping, not {part}")
            elif key.value in own:
                self.problems.add(key.place, key.value, f"given twice; the first is at {own[key.value].place}")
            else:
                own[key.value] = replace(value, place=key.place)
                if isinstance(value.value, str) and not value.quoted:
                    rest = self.text[self.read_to : self.read_to + 200].partition("\n")[0]
                    slip = text_cut_by_comment(key.value, value.value, rest)
                    if slip:
                        self.problems.notice(key.place, f"{key.value}: {slip}")
        return merged | own

    def count(self, node: Node, depth: int, line: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise _Refused(line, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or {MAX_BYTES // 1024} KiB of text"
            raise _Refused(line, f"past the limit of {limit}, counting each use of an alias")
        if isinstance(node.value, str):
            self.characters += len(node.value)
        else:
            for child in node.value.values() if isinstance(node.value, dict) else node.value:
                self.count(child, depth + 1, line)


def comma_in_number(written: str) -> str | None:
    """Return a notice if a list seems to have a decimal or thousands comma.

    `[8,16,32]` only lacks spaces, but `[0,05]`, `[1,500]` and `[1,5, 2,5]` get the notice.
    """
    inside = _NUMBERS.fullmatch(written.strip())
    if not inside:
        return None
    items = re.split(r",\s+", inside[1].strip())
    for item in items:
        glued = _GLUED.findall(item)
        grouped = re.fullmatch(r"\d(,\d{3})+|0,\d+|\d+,\d+[eE][-+]?\d+", item)
        if glued and (len(items) > 1 or grouped or re.search(r",0\d", item)):
            values = [value.strip() for value in inside[1].split(",") if value.strip()]
            return (
                f"a comma separates values, so this is read as {len(values)} of them: {shortened(', '.join(values))}. "
                "Write a decimal point as a dot, and thousands with no comma"
            )
    return None


def text_cut_by_comment(key: str, value: str, rest_of_line: str) -> str | None:
    """Return a notice for an unquoted value. A comment that is set apart by several spaces is taken to be meant."""
    comment = re.match(r"( *)#(.*)", rest_of_line)
    if not comment:
        return None
    gap, words = comment.groups()
    is_text = key.rpartition(".")[2] in _TEXT_KEYS
    runs_on = len(gap) == 1 and (is_text or words[:1].isdigit())
    if not (runs_on or (is_text and "{" in words and not words.startswith(" "))):
        return None
    return f"a # starts a comment, so this is read as {shortened(value)!r}. If the rest belongs to it, put it in quotes"
