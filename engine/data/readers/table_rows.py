"""Tells a table's rows from its header, and from the lines of one cell."""

import re
from collections.abc import Sequence

from engine.data.readers.records import ErrorValue, fold

_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_STOPS = tuple(".!?。！？")
_SENTENCE_WORDS = 6
# In English, German, French and Spanish. A workbook marks its errors, and its CSV export has only their text.
_ERRORS = """
    #N/A #REF! #VALUE! #DIV/0! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #NV #BEZUG! #WERT! #ZAHL!
    #VALEUR! #NOM? #NOMBRE! #N/D #¡REF! #¡VALOR! #¡DIV/0! #¿NOMBRE? #¡NUM!"""
ERROR_VALUES: dict[str, str] = {text: ErrorValue(text) for text in _ERRORS.split()}


def looks_like_data(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Return whether a table's first row is like the rows below it."""
    numbers = [name.strip() for name in first] == list(map(str, range(len(first))))  # as pandas names columns
    rows = [row for row in below if len(row) == len(first) and not repeated_header(row, first)]
    return not numbers and any(
        _is_like(name.strip(), [row[at].strip() for row in rows]) for at, name in enumerate(first) if name.strip()
    )


def _is_like(name: str, cells: list[str]) -> bool:
    def many(cells_alike: int) -> bool:
        return 3 * cells_alike > len(cells)

    if _NUMBER.fullmatch(name):
        return many(sum(bool(_NUMBER.fullmatch(cell)) for cell in cells))
    if name.endswith(_STOPS) and many(sum(cell.endswith(name[-1]) for cell in cells)):
        return name[-1] != "." or " " in name  # not "No."
    # A form's header may be a long question. A word such as "text" may come once in a column of that name.
    sentence = len(name.split()) >= _SENTENCE_WORDS and not name.endswith(("?", ":", ")"))
    return sentence or (name in cells and (len(cells) < 10 or len(set(cells)) < 0.75 * len(cells)))


def example_names(width: int) -> str:
    return {1: "text", 2: "prompt,response"}.get(width, "NAME,NAME,...")


def repeated_header(cells: Sequence[str], header: Sequence[str]) -> list[str] | None:
    """Return the header's names in this row's order, if the row repeats the header, as where files were joined."""
    if cells == header:
        return list(header)
    if len(cells) != len(header) or len(cells[0]) > max(map(len, header)) + 8:
        return None
    if len(cells) == 1 and not cells[0].startswith("\ufeff"):
        return None
    # Behind a byte-order mark, the first cell's quotes were read as text.
    spelled = [fold(cells[0]).strip('"'), *map(fold, cells[1:])]
    names = {fold(name): name for name in header}
    if set(spelled) == names.keys():
        return [names[name] for name in spelled]
    return None


def are_rows(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Return whether the lines of one record would each be a whole row, if its quotes were text."""
    if len(lines) < 2 or width < 2:
        return False
    rows = [line.split(delimiter) for line in lines if line.strip()]
    # Indented code starts with a tab, and a comma in prose has a space after it.
    return len(rows) > 1 and all(
        len(row) == width and row[0].strip() and not any(cell.startswith(" ") for cell in row[1:]) for row in rows
    )
