"""Turns terminal output into plain lines that each say one thing."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TextIO

_CHUNK_CHARS = 1 << 16
# Colour codes, also as a notebook's JSON spells them, or with the escape character lost in a paste.
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\ufffd|␛)\[[\d;?]{0,30}[A-Za-z]|\[\d[\d;]{0,20}m(?!\w*[\]<])|\x08")
_PREFIX = re.compile(
    r"^(?:\d{4}-\d\d-\d\d[T ][\d:.,]+Z? |\[(?:rank|default)\d+\]: ?|\(\w+ pid=[^)]{1,60}\) |\S{1,40}: (?=\[rank)|> )+"
)
_BAR_END = r"(?:it/s|s/it|examples/s|B/s)(?:, [^\]]{0,300})?\]"
# A paste loses line ends, and whatever follows a progress bar is printed on the bar's line.
_AFTER = re.compile(rf"{_BAR_END}|most recent call last\):|\}},? ?(?=\{{)|(?:\"log_history\": ?\[)")
_BEFORE = re.compile(
    r"Traceback \(most recent|During handling of the|The above exception was|(?<=\s)File \\?\"[^\"]{1,300}\", line"
)
_FLAT_EXCEPTION = re.compile(r"\s(?=[\w.]{0,120}(?:Error|Exception)(?::\s|$)|KeyboardInterrupt$)")
# A notebook names the exception above its traceback too, without the message.
_NOTEBOOK_TITLE = re.compile(r"\b\w{1,60} {2,80}(?=Traceback \(most)")
_MEMORY_TITLE = re.compile(r"(?:OutOfMemory|ResourceExhausted)Error:? {0,80}Traceback")
TITLE_ONLY = "a notebook's traceback of running out of device memory"
_SIGNS_OF_PARTS = ("[", "]", "}", "\r", "\b", "File ", "Traceback", "last):", "During handling", "above exception")
_FRAME_START = re.compile(r'\s*File \\?"')


def read_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    """Yield each line's number and parts.

    A huge line comes in pieces, cut between bars or records where it has them.
    """
    number = 1
    rest = ""
    while chunk := stream.readline(_CHUNK_CHARS):
        text = rest + chunk
        rest = ""
        if len(chunk) == _CHUNK_CHARS and not chunk.endswith("\n"):
            tail = len(text) - 4096
            cut = text.rfind("\r", tail) + 1 or text.rfind("}", tail) + 1
            if cut:
                text, rest = text[:cut], text[cut:]
            else:
                rest = text[tail:]  # The pieces overlap, so that no message is cut in two.
        for part in split_line(text):
            yield number, part
        number += chunk.endswith("\n")
    for part in split_line(rest):
        yield number, part


def split_line(line: str) -> Iterator[str]:
    """Yield the separate statements in a line, without colours and launchers' prefixes."""
    line = line.rstrip()
    # Most lines are one plain statement: colours, bars and records all have a bracket, and tracebacks have these words.
    if not any(sign in line for sign in _SIGNS_OF_PARTS):
        line = _PREFIX.sub("", line)
        if line:
            yield line
        return
    line = _COLOUR.sub("", line)
    # A traceback inside JSON has its line ends escaped. Elsewhere `\n` may be part of a Windows path.
    for piece in re.split(r"\r|(?<!\\)\\n", line) if "last):\\n" in line else line.split("\r"):
        piece = _PREFIX.sub("", piece)
        if "Traceback (most" in piece:
            if _MEMORY_TITLE.match(piece):  # the paste may end before the message
                yield TITLE_ONLY
            piece = _NOTEBOOK_TITLE.sub("", piece)
        cuts = {found.end() for found in _AFTER.finditer(piece)}
        if "File " in piece or "Traceback" in piece or "above exception" in piece:
            cuts |= {found.start() for found in _BEFORE.finditer(piece)}
        for start, end in pairwise([0, *sorted(cuts), len(piece)]):
            part = piece[start:end]
            parts = _FLAT_EXCEPTION.split(part, maxsplit=1) if _FRAME_START.match(part) else [part]
            yield from (text for text in parts if text.strip())
