"""Reads `--set KEY=VALUE`."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import InputError
from orchestrator.spec.dimensions import dotted
from orchestrator.spec.document import Node, node_of, parse
from orchestrator.spec.problems import COMMAND_LINE, Problems
from orchestrator.spec.settings import FIELDS, alternatives, schema_of

Overrides = Sequence[str] | Mapping[str, Any]


def override_nodes(overrides: Overrides, problems: Problems) -> dict[str, Node]:
    """Parse `--set` into nodes by dotted key. The last of a repeated key wins."""
    if isinstance(overrides, Mapping):
        return dotted(node_of(overrides, COMMAND_LINE), problems)
    nodes: dict[str, Node] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        key = key.strip()
        if not (key and equals):
            problems.add(COMMAND_LINE, override, "write KEY=VALUE, such as adapter.rank=16")
        elif (node := _value(key, text, problems)) is not None:
            nodes |= dotted(Node({key: node}, COMMAND_LINE), problems)
    return nodes


def _value(key: str, text: str, problems: Problems) -> Node | None:
    # The shell has taken the quotes, so `data.prompt=Q: {question}` has to be read as the text that it is.
    only_text = key in FIELDS and all(form["type"] in ("string", "null") for form in alternatives(schema_of(key)))
    bare = text.strip()
    in_quotes = len(bare) > 1 and bare[0] == bare[-1] and bare[0] in "\"'"
    if not in_quotes and (only_text or bare.startswith("{output}") or not bare.startswith(("[", "{"))):
        return Node(text if key in ("data.prompt", "data.response", "data.system") else bare, COMMAND_LINE)
    found = Problems()
    try:
        node = parse(bare, COMMAND_LINE, found)
        found.raise_any()
    except InputError as error:
        problems.add(COMMAND_LINE, key, str(error).replace(f"{COMMAND_LINE}: ", ""))
        return None
    problems.notices += found.notices
    return node
