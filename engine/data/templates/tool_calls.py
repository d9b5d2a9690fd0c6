"""Reading tool calls back from text, in each of the ways that chat templates write them."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

Call = dict[str, Any]
"""A function's `name` and its `arguments`."""
Reader = Callable[[str, Sequence[Call]], Iterator[Call]]
"""Takes the text from the first call on, and the reference's calls. It raises ValueError for a malformed call."""

_JSON = json.JSONDecoder()
_GEMMA_QUOTE = '<|"|>'
_KEYWORD = re.compile(r"\s*([^=,()\s][^=,()]*)=")
_UNESCAPED_STRING = re.compile(r"""(['"])(.*?)\1(?=, [^=,()'"]+=|\)\s*(?:, [\w.-]+\(|\]))""", re.DOTALL)


@dataclass(frozen=True)
class Dialect:
    start: str
    """A regular expression for where a turn's calls begin."""
    reader: Reader
    closing: str = ""
    """A regular expression for what has to follow the last `start`, where the template closes its calls."""

    def split(self, text: str, expected: Sequence[Call] = ()) -> tuple[str, list[Call] | None]:
        """Return the text before the calls, and the calls. These are None if one of them is malformed."""
        start = re.search(self.start, text)
        if not start:
            return text, []
        try:
            calls = list(self.reader(text[start.start() :], expected))
        except (ValueError, RecursionError):
            calls = []
        if not re.search(self.closing, re.split(self.start, text)[-1]):
            calls = []
        return text[: start.start()], calls or None


def _call(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and a mapping of arguments")
    return {"name": name.strip(), "arguments": arguments}


def _json_after(opening: str, text: str, closing: str = "") -> Iterator[tuple[re.Match[str], Any]]:
    """Yield each match of `opening` with the JSON value that follows it. A match inside such a value is only text."""
    pattern = re.compile(rf"(?:{opening})\s*")
    found = pattern.search(text)
    while found:
        value, end = _JSON.raw_decode(text, found.end())
        if not text[end:].lstrip().startswith(closing):
            raise ValueError("a call is not closed")
        yield found, value
        found = pattern.search(text, end)


def _objects(
    opening: str, arguments_key: str, text: str, expected: Sequence[Call], closing: str = ""
) -> Iterator[Call]:
    """Read calls that are JSON objects, each with its name."""
    for _, value in _json_after(opening, text, closing):
        for one in value if isinstance(value, list) else [value]:
            if not isinstance(one, dict):
                raise ValueError("a call is not an object")
            if one.keys() - {"name", arguments_key, "id", "type"}:
                raise ValueError("a call has its arguments under another key")
            yield _call(one.get("name"), one.get(arguments_key, {}))


def _named_objects(opening: str, text: str, expected: Sequence[Call]) -> Iterator[Call]:
    """Read calls whose name is the group of `opening`, and whose arguments follow as JSON."""
    for found, arguments in _json_after(opening, text):
        yield _call(found[1], arguments)


def _literal(text: str) -> Any:
    """Return a value that is written in JSON or in Python."""
    with suppress(ValueError):
        return json.loads(text)
    try:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from None


def _tagged(call: str, argument: str, text: str, expected: Sequence[Call]) -> Iterator[Call]:
    """Read calls that have a tag for each argument.

    These do not quote text, so 7 and "7" look alike. Such a value is read as the type that the reference has.
    """
    for name, body in re.findall(call, text, re.DOTALL):
        alike = [one["arguments"] for one in expected if one["name"] == name.strip()]
        arguments = {}
        for key, value in re.findall(argument, body, re.DOTALL):
            arguments[key] = value
            if not any(isinstance(theirs.get(key), str) for theirs in alike):
                with suppress(ValueError):
                    arguments[key] = _literal(value)
        yield _call(name, arguments)


def _unescaped_string(text: str, at: int, expected: Sequence[Call]) -> tuple[str, int] | None:
    """Return the text between quotes here. It may hold quotes itself, so only the reference can tell where it ends."""
    texts = (value for call in expected for value in call["arguments"].values() if isinstance(value, str))
    for value in sorted(texts, key=len, reverse=True):
        found = re.compile(rf"""(['"]){re.escape(value)}\1(?=[,)])""").match(text, at)
        if found:
            return value, found.end()
    string = _UNESCAPED_STRING.match(text, at)
    return (string[2], string.end()) if string else None


def _python_value(text: str, at: int) -> tuple[Any, int]:
    """Return the value that starts at this place, and where it ends."""
    for end in re.compile(r"[,)]").finditer(text, at):
        with suppress(ValueError):
            return _literal(text[at : end.start()]), end.start()
    raise ValueError("an argument does not end")


def _pythonic(escapes: bool, text: str, expected: Sequence[Call]) -> Iterator[Call]:
    """Read `name(key=value)`. Some templates put text between quotes as it is, with no escapes."""
    opening = re.compile(r"([\w.-]+)\(")
    found = opening.search(text)
    while found:
        at = found.end()
        arguments = {}
        while not text.startswith(")", at):
            keyword = _KEYWORD.match(text, at)
            if not keyword:
                raise ValueError("an argument has no name")
            string = None if escapes else _unescaped_string(text, keyword.end(), expected)
            arguments[keyword[1]], at = string or _python_value(text, keyword.end())
            if text.startswith(",", at):
                at += 1
        yield _call(found[1], arguments)
        found = opening.search(text, at)


def _gemma(text: str, expected: Sequence[Call]) -> Iterator[Call]:
    """Read JSON whose keys are bare, and whose quotation mark is a token."""
    for name, body in re.findall(r"<\|tool_call>call:([^{]+)(\{.*?\})<tool_call\|>", text, re.DOTALL):
        pieces = body.split(_GEMMA_QUOTE)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        for at in range(0, len(pieces), 2):
            with_nulls = re.sub(r"\bNone\b(?!:)", "null", pieces[at])
            pieces[at] = re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', with_nulls)
        yield _call(name, json.loads("".join(pieces)))


PLAIN = Dialect("<tool_call>", partial(_objects, "<tool_call>", "arguments", closing="</tool_call>"))
"""How `answer_text` writes calls, as do Hermes and Qwen."""

DIALECTS = (
    PLAIN,
    # Llama 3
    Dialect(r'^\s*(?:<\|python_tag\|>)?\{\s*"name":[^{]*"parameters"', partial(_objects, r"(?=\{)", "parameters")),
    # Inkling
    Dialect(r"<\|content_invoke_tool_json\|>", partial(_objects, r"<\|content_invoke_tool_json\|>", "args")),
    # Mistral, before and since its tokenizer has [ARGS]
    Dialect(r"\[TOOL_CALLS\]", partial(_objects, r"\[TOOL_CALLS\]", "arguments")),
    Dialect(r"\[TOOL_CALLS\]", partial(_named_objects, r"\[TOOL_CALLS\]([^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")),
    # gpt-oss
    Dialect(r"to=functions\.", partial(_named_objects, r"to=functions\.([^\s<]+)[^{]*?<\|message\|>")),
    # DeepSeek
    Dialect(
        "<｜DSML｜",
        partial(
            _tagged,
            r'<｜DSML｜ ?invoke name="([^"]+)">(.*?)</｜DSML｜ ?invoke>',
            r'<｜DSML｜ ?parameter name="([^"]+)" string="\w+">(.*?)</｜DSML｜ ?parameter>',
        ),
        r"</｜DSML｜ ?\w*calls>",
    ),
    # Muse
    Dialect(
        "<atem:function_calls>",
        partial(
            _tagged,
            r'<atem:invoke name="([^"]+)">(.*?)</atem:invoke>',
            r'<atem:parameter name="([^"]+)">(.*?)</atem:parameter>',
        ),
        r"</atem:invoke>\s*</atem:function_calls>",
    ),
    # Qwen3-Coder, Qwen3.5 and Nemotron
    Dialect(
        "<tool_call>",
        partial(_tagged, r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
        r"</function>\s*</tool_call>",
    ),
    # GLM and Laguna
    Dialect(
        "<tool_call>",
        partial(
            _tagged,
            r"<tool_call>([\w.-]+)(.*?)</tool_call>",
            r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
        ),
        "</tool_call>",
    ),
    # LFM2 and OLMo 3
    Dialect(
        r"<\|tool_call_start\|>|<function_calls>", partial(_pythonic, True), r"<\|tool_call_end\|>|</function_calls>"
    ),
    Dialect(r"<\|tool_call_start\|>", partial(_pythonic, False), r"<\|tool_call_end\|>"),
    # Gemma 4
    Dialect(r"<\|tool_call>", _gemma, r"<tool_call\|>"),
)
