"""A trial's words, environment and config file, made from `command` and `args`. No shell ever reads them."""

import copy
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from engine.command.launchers import confined
from engine.config import CommandConfig, TrialConfig
from engine.errors import InputError

_NAME = r"args(?:\.[^{}\s]+)?|config|output|devices|port|seed"
PLACEHOLDER = re.compile(rf"(?!(?<=\{{)\{{[^{{}}]*\}}\}})\{{({_NAME})\}}")
"""In a second pair of braces it is the user's own text: `{{output}}` becomes `{output}`."""
_PLACEHOLDER_OR_ESCAPE = re.compile(rf"{PLACEHOLDER.pattern}|\{{(\{{(?:{_NAME})\}})\}}")
OUTPUT = "output"
"""The name of the `{output}` folder."""
OUTPUT_ARGUMENT = "output_dir"
_MOST_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class Launch:
    words: list[str]
    env: dict[str, str]
    config_path: Path | None
    config_text: str | None
    fields: dict[str, Any]
    """The `args` that the hook sets, in the objects that the program makes."""


def words_of(command: CommandConfig) -> list[str]:
    if isinstance(command.run, str):
        return shlex.split(command.run.replace("\\\n", " "))
    return list(command.run or ())


def placeholders_of(command: CommandConfig) -> set[str]:
    return {name for text in (*words_of(command), *command.env.values()) for name in PLACEHOLDER.findall(text)}


def escaped(text: str) -> str:
    """Return what to write in a command, for the program to get this very text."""
    return re.sub(rf"\{{(?:{_NAME})\}}", r"{\g<0>}", text)


def hooked_args(command: CommandConfig, names: Iterable[str]) -> list[str]:
    """Return those of these `args` that no placeholder passes to the program."""
    used = placeholders_of(command)
    if used & {"args", "config"}:
        return []
    return [name for name in names if f"args.{name}" not in used]


def _passed_by_name(command: CommandConfig) -> set[str]:
    """Return the `args` that the line already has under their own names, as in `lr={args.lr}`."""
    pattern = r"(?:^| )(?:\+{0,2}(?=\S+=)|--?)([^\s=]+)[= ]\{args\.\1\}(?= |$)"
    return set(re.findall(pattern, " ".join(words_of(command))))


def read_config(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CONFIG_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"command.config: cannot read {path}: {getattr(error, 'strerror', 'not UTF-8 text')}"
        ) from None
    if len(text) > _MOST_CONFIG_BYTES:
        raise InputError(f"command.config: {path} is larger than the limit of 1 MiB")
    return text


def config_values(path: str | None) -> dict[str, Any]:
    """Return the top-level values of the program's own config, each as the text or the tree that it is written as."""
    if not path:
        return {}
    text = read_config(path)
    try:
        values = json.loads(text) if _is_json(path) else yaml.load(text, Loader=yaml.BaseLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a token
        line = mark.line + 1 if mark else getattr(error, "lineno", 1)
        raise InputError(f"command.config: {path}, line {line}: not valid YAML or JSON") from None
    if not isinstance(values, dict):
        raise InputError(f"command.config: {path} is not a mapping of keys to values")
    return values


def flat_values(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's values by dotted key. A mapping that an anchor repeats is read once."""
    flat: dict[str, Any] = {}
    seen = {id(tree)}
    pending = [("", tree)]
    for prefix, mapping in pending:
        for name, value in mapping.items():
            if not isinstance(value, dict):
                flat[f"{prefix}{name}"] = value
            elif id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{prefix}{name}.", value))
    return flat


def _is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def launch_of(config: TrialConfig, folder: Path, port: int | str) -> Launch:
    """Return the launch of a trial that keeps its output and its config in `folder`."""
    config_path = folder / f"config{Path(config.command.config or '').suffix}"
    return launch_at(config, output=folder / OUTPUT, config_path=config_path, port=port)


def launch_at(config: TrialConfig, *, output: Path, config_path: Path, port: int | str) -> Launch:
    command = config.command
    places: dict[str, Any] = {
        "output": str(output),
        "devices": config.devices,
        "port": port,
        "seed": config.seed,
    }
    args = {name: _placed(value, places) for name, value in config.args.items()}
    on_the_line = _passed_by_name(command)
    others = {name: value for name, value in args.items() if name not in on_the_line}
    config_text = None
    if command.config:
        places["config"] = str(config_path)
        in_file = flat_values(config_values(command.config))
        own_output = {OUTPUT_ARGUMENT: places["output"]} if OUTPUT_ARGUMENT in in_file else {}
        written = {name: value for name, value in args.items() if name in others or name in in_file}
        config_text = _config_with(command.config, own_output | written)
    values = places | {f"args.{name}": value for name, value in args.items()}

    def filled(text: str) -> str:
        return _PLACEHOLDER_OR_ESCAPE.sub(lambda found: found[2] or _text(values.get(found[1])), text)

    words: list[str] = []
    for word in words_of(command):
        whole = PLACEHOLDER.fullmatch(word)
        if word == "{args}":
            words += _flags(others, command.booleans)
        elif whole and isinstance(values.get(whole[1]), list):
            words += map(_text, values[whole[1]])
        else:
            words.append(filled(word))
    return Launch(
        words=confined(words, config.devices, port),
        env={name: filled(text) for name, text in command.env.items()},
        config_path=config_path if command.config else None,
        config_text=config_text,
        fields={name: args[name] for name in hooked_args(command, args)},
    )


def _placed(value: Any, places: Mapping[str, Any]) -> Any:
    """Fill in a placeholder that is the whole value, or starts a path. Braces in other text, such as a prompt, stay."""
    if not isinstance(value, str):
        return value
    if value.startswith("{output}/"):
        return places["output"] + value.removeprefix("{output}")
    found = PLACEHOLDER.fullmatch(value)
    return places.get(found[1], value) if found else value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flags(args: Mapping[str, Any], booleans: str) -> Iterator[str]:
    merged = copy.deepcopy(dict(args))
    for name in args:
        head, *path = name.split(".")
        if path and isinstance(merged.get(head), dict):
            _set_in(merged[head], path, merged.pop(name), name)
    for name, value in merged.items():
        if value is None:
            continue
        if isinstance(value, bool) and booleans == "switches":
            if value:
                yield f"--{name}"
        elif isinstance(value, list):
            yield from (f"--{name}", *map(_text, value))
        elif _text(value).startswith("-"):  # as a word of its own, it would be read as another flag
            yield f"--{name}={_text(value)}"
        else:
            yield from (f"--{name}", _text(value))


def _no_place(name: str) -> InputError:
    return InputError(f"args.{name}: what that lies in is neither a mapping, nor a list with such an item")


def _set_in(tree: Any, path: Sequence[str], value: Any, name: str) -> None:
    first, *rest = path
    key: str | int = first
    if isinstance(tree, list) and first.isdecimal() and int(first) < len(tree):
        key = int(first)
    elif not isinstance(tree, dict):
        raise _no_place(name)
    elif rest and tree.get(first) is None:
        tree[first] = {}
    if rest:
        _set_in(tree[key], rest, value, name)
    else:
        tree[key] = value


def _config_with(path: str, args: Mapping[str, Any]) -> str:
    text = read_config(path)
    if _is_json(path):
        tree = json.loads(text)
        for name, value in args.items():
            _set_in(tree, name.split("."), copy.deepcopy(value), name)
        return json.dumps(tree, indent=2, ensure_ascii=False)
    # The file's other values keep their spelling, since programs disagree on what `1e-4` and `no` are.
    root: Any = yaml.compose(text, Loader=yaml.SafeLoader)
    for name, value in args.items():
        root = _node_with(root, name.split("."), _node_of(value), name)
    return yaml.serialize(root, allow_unicode=True, width=2**30)


def _node_of(value: Any) -> yaml.Node:
    if isinstance(value, str):
        return yaml.ScalarNode("tag:yaml.org,2002:str", value, style='"')
    if isinstance(value, list):
        return yaml.SequenceNode("tag:yaml.org,2002:seq", list(map(_node_of, value)))
    if isinstance(value, dict):
        return yaml.MappingNode("tag:yaml.org,2002:map", [(_node_of(k), _node_of(v)) for k, v in value.items()])
    return yaml.representer.SafeRepresenter().represent_data(value)


def _node_with(node: yaml.Node | None, path: Sequence[str], value: yaml.Node, name: str) -> yaml.Node:
    """Return a copy with this value set. The node itself may be shared through an anchor."""
    if not path:
        return value
    first, *rest = path
    if isinstance(node, yaml.SequenceNode) and first.isdecimal() and int(first) < len(node.value):
        items = list(node.value)
        items[int(first)] = _node_with(items[int(first)], rest, value, name)
        return yaml.SequenceNode(node.tag, items)
    if node is None or node.tag.endswith(":null"):
        node = _node_of({})
    if not isinstance(node, yaml.MappingNode):
        raise _no_place(name)
    old = next((item for key, item in node.value if key.value == first), None)
    others = [(key, item) for key, item in node.value if key.value != first]
    key = yaml.ScalarNode("tag:yaml.org,2002:str", first)
    return yaml.MappingNode(node.tag, [*others, (key, _node_with(old, rest, value, name))])
