"""Fitting a report to where it is read, without a script."""

import re
from collections.abc import Sequence

from markupsafe import Markup, escape

SIGNATURE = "<!DOCTYPE html><!-- finesweep report -->"
"""How every report begins."""
WIDTHS = (360, 520, 720, 960, 1340, 1860, 9999)
"""In a window that is narrower than a table needs, each of its rows becomes a block of labelled values."""
_CHARACTER_PIXELS = 8
_CELL_PIXELS = 13
_MARGIN_PIXELS = 50
_SHORT = 10
_LONGEST_WORD = 20
_BREAKS = re.compile(r"(?<=[._/,])(?=\D)")


def _words(text: str) -> list[str]:
    return [word for part in _BREAKS.split(text) for word in part.split(" ")]


def fit(text: str) -> str:
    """Return a cell's class: kept `whole`, broken between its `words`, or broken `anywhere`."""
    if len(text) <= _SHORT:
        return "whole"
    if max(map(len, _words(text))) <= _LONGEST_WORD:
        return "words"
    return "anywhere"


def width_needed(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    pixels = _MARGIN_PIXELS
    for header, *cells in zip(headers, *rows, strict=True):
        words = _words(header) + [word for cell in cells for word in ([cell] if fit(cell) == "whole" else _words(cell))]
        pixels += _CELL_PIXELS + _CHARACTER_PIXELS * min(max(map(len, words)), _LONGEST_WORD)
    return next((width for width in WIDTHS if pixels <= width), WIDTHS[-1])


def breakable(text: str) -> Markup:
    return Markup("<wbr>").join(map(escape, _BREAKS.split(text)))


def without_links(page: str) -> str:
    """Remove the page's links, since MLflow shows it in a frame in which none can be followed.

    Users' text is escaped, so the pattern matches only our own.
    """
    return re.sub(r'<nav>.*?</nav>|(?<=<a) href="#[^"]*"', "", page, flags=re.DOTALL)
