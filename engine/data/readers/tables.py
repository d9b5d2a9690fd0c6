"""CSV and TSV as people save them: any usual delimiter, a title above the header, blank rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import Literal

from engine.data.readers.records import MAX_RECORD_CHARS, TOO_LARGE, Record, Tally, fold, listed
from engine.data.readers.table_rows import ERROR_VALUES, are_rows, example_names, looks_like_data, repeated_header
from engine.data.readers.text_files import read_lines, without_last_empty
from engine.errors import InputError
from engine.units import counted

DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_SAMPLE_LINE_CHARS = 2**14
_MOST_TITLE_ROWS = 20
_FEWEST_ROWS = 3
_WIDEST_GAP = 3
_QUOTE_ADVICE = 'A cell that starts with " must end with one, and any " inside it must be doubled'
_SWALLOWED = 'with a quoted cell whose lines look like rows of their own; if they are, double the quote (") there'
_QUOTED_QUOTE = re.compile(r'"[^"]*+(""[^"]*+)++"')

IsHeader = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_line: int
    """The index of the header's line, counted from 0."""
    spaced: bool = False
    """A space follows each delimiter, and is no part of the cell."""


def read_table(
    path: Path,
    encoding: str,
    delimiter: str,
    is_header: IsHeader,
    tally: Tally,
    given: Sequence[str] | None = None,
    every_row: bool = False,
) -> Iterator[Record]:
    """Return the records of a CSV or TSV file.

    `delimiter` is the likeliest one. `is_header` tells whether a row names the columns that are needed. `given` names
    the columns of a table that has no header. With `every_row`, a blank row or a repeated header is a record too, so
    that answers line up with the file.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    sample = list(islice(_whole_lines(path, encoding, _SAMPLE_LINE_CHARS), _SAMPLE_LINES))
    delimiters = delimiter + DELIMITERS.replace(delimiter, "")
    if given:
        layout = _fit_width(sample, delimiters, len(given))
    else:
        layout = _find_layout(sample, delimiters, is_header)
    for number, line in enumerate(sample[: layout.header_line], 1):
        if line.strip(f'{DELIMITERS}" \n') and not re.match(r'"?sep=', line):
            tally.skip("above the header", f"{path}, line {number}")

    rows = _rows(path, encoding, layout, _quoting(path, encoding, layout, tally), tally)
    below = [cells for line, cells in _sample_rows(sample, layout.delimiter).items() if line > layout.header_line]
    return table_records(rows, below, layout.delimiter, is_header, tally, given, every_row)


def table_records(
    rows: Iterator[tuple[str, list[str]]],
    below: list[list[str]],
    delimiter: str | None,
    is_header: IsHeader,
    tally: Tally,
    given: Sequence[str] | None,
    every_row: bool,
) -> Iterator[Record]:
    """Turn the rows of a table or a sheet into records.

    `rows` begin with the header, and each comes with its place in the file. `below` is a sample of the rows under the
    header. A sheet has no `delimiter`, and its rows leave out their last empty cells.
    """
    rows = without_last_empty(rows) if every_row else (row for row in rows if _filled(row[1]))
    where, header = ("`header`", list(given)) if given else next(rows, ("", []))
    if not (given or is_header(header)):
        below = [cells + [""] * (len(header) - len(cells)) for cells in below] if delimiter is None else below
        if header and looks_like_data(header, below):
            raise InputError(
                f"{where}: the table seems to have no header, as its first row reads like data ({listed(header)}). "
                f"Add a row of names, or give them with --header {example_names(len(header))} (in a spec, `header` on "
                "the source). If that row is the header, name its columns in --prompt and --response."
            )
    names = _column_names(header, where)
    # Only the named columns are visited, since one stray cell can make a sheet 16,384 wide.
    named = _places(names)
    # Unnamed columns at the end are real if the rows have them too. Otherwise a cell there has slipped.
    is_even = 2 * sum(len(cells) == len(header) for cells in below) > len(below)
    for where, cells in rows:
        if not _filled(cells):
            yield Record(where, dict.fromkeys(named.values(), ""), "the row is empty")
            continue
        if delimiter is None:
            values = {name: cells[at] if at < len(cells) else "" for at, name in named.items()}
        else:
            values = {name: ERROR_VALUES.get(cells[at], cells[at]) for at, name in named.items() if at < len(cells)}
        again = repeated_header(cells, header)
        if again:
            if every_row:
                # In a table of one column, it may as well be a prompt.
                yield Record(where, values, "the row repeats the header" if len(names) > 1 else None)
            else:
                tally.skip("repeats the header", where)
            names = _column_names(again, where)
            named = _places(names)
            header = again
            continue
        fits = delimiter is None or (is_even and len(cells) == len(header))
        if not fits and (len(cells) < len(names) or _filled(cells[len(names) :])):
            problem = (
                f"the row has {counted(len(cells), 'cell')}, but the header has {len(names)} ({listed(names)}). "
                f"A cell that holds {delimiter!r} or a line break needs double quotes."
            )
            yield Record(where, values, problem)
            continue
        for at in compress(range(len(cells)), cells):
            if at not in named and cells[at].strip() and not cells[at].strip().isdigit():  # Numbers are an index.
                tally.unread(f"the unnamed column {at + 1}", where)
        yield Record(where, values)


def _places(names: list[str]) -> dict[int, str]:
    return {at: name for at, name in enumerate(names) if name}


def _column_names(header: list[str], where: str) -> list[str]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(map(fold, names)).items():
        if name and count > 1:
            raise InputError(f"{where}: the header has a duplicate column, {name!r}. Rename or remove one.")
    return names


def _whole_lines(path: Path, encoding: str, keep: int = MAX_RECORD_CHARS) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        yield line[:keep]


def _record_lines(path: Path, encoding: str, layout: _Layout, kept: list[str]) -> Iterator[str]:
    """Yield the lines from the header on. They gather in `kept`, which the caller empties after each record."""
    size = 0
    for number, line in islice(enumerate(_whole_lines(path, encoding), 1), layout.header_line, None):
        size = len(line) + (size if kept else 0)
        if size > MAX_RECORD_CHARS:
            raise InputError(f"{path}, line {number - len(kept)}: {TOO_LARGE}, or a quote is never closed")
        kept.append(line)
        yield line


def _rows(
    path: Path, encoding: str, layout: _Layout, quoting: Literal[0, 3], tally: Tally
) -> Iterator[tuple[str, list[str]]]:
    """Yield the header and the rows below it, each with the line on which it starts."""
    start = layout.header_line + 1
    lines: list[str] = []
    source = _record_lines(path, encoding, layout, lines)
    reader = csv.reader(
        source, delimiter=layout.delimiter, skipinitialspace=layout.spaced, quoting=quoting, strict=True
    )
    try:
        for cells in reader:
            if are_rows(lines, layout.delimiter, len(cells)):
                tally.note(_SWALLOWED, f"{path}, line {start}")
            yield f"{path}, line {start}", cells
            start += len(lines)
            lines.clear()
    except csv.Error as error:
        closes_early = len(lines) == 1 and "expected after" in str(error)
        cause = "text follows a closing quote" if closes_early else "a quote is never closed"
        raise InputError(f"{path}, line {start}: {cause}. {_QUOTE_ADVICE}.") from None


def _quoting(path: Path, encoding: str, layout: _Layout, tally: Tally) -> Literal[0, 3]:
    """Return the `csv` quoting mode. Spreadsheets quote TSV cells, and most scripts do not.

    A cell such as `"Yes," she said` shows that the file is unquoted. So does a quote that would swallow whole rows,
    closed or not, in a file with no other sign of quoting.
    """
    if layout.delimiter != "\t":
        return csv.QUOTE_MINIMAL
    lines: list[str] = []
    source = _record_lines(path, encoding, layout, lines)
    bare = swallows = quotes = False
    width = 0
    try:
        for cells in csv.reader(source, delimiter="\t", strict=True):
            width = width or len(cells)
            if are_rows(lines, "\t", width):
                swallows = True
            else:
                quotes |= len(lines) > 1 or any(
                    _QUOTED_QUOTE.fullmatch(cell) for cell in lines[0].rstrip("\n").split("\t")
                )
            lines.clear()
    except (csv.Error, InputError) as error:  # a quote that is never closed can make a record too large
        are_whole_rows = all(line.count("\t") == width - 1 for line in lines if line.strip())
        bare = len(lines) == 1 and "expected after" in str(error)
        bare |= width > 1 and bool(lines) and are_whole_rows and not quotes
        swallows = False
    if not bare and (quotes or not swallows):
        return csv.QUOTE_MINIMAL
    tally.remark(f"{path} does not quote its cells, so its quotation marks are read as text")
    return csv.QUOTE_NONE


def _fit_width(sample: list[str], delimiters: str, width: int) -> _Layout:
    def fitting(delimiter: str) -> int:
        return sum(len(cells) == width for cells in _sample_rows(sample, delimiter).values())

    # With one column, the likeliest delimiter stays, so that a row that it splits is reported.
    delimiter = max(delimiters, key=fitting) if width > 1 else delimiters[0]
    return _Layout(delimiter, min(_sample_rows(sample, delimiter), default=0))


def _filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in filter(None, cells) if not cell.isspace())


def _sample_rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """Return the rows that are not blank, by the index of their first line. Errors are left to the real reading."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {}
    start = 0
    with suppress(csv.Error):
        for cells in reader:
            if _filled(cells) and not re.match(r"sep=.?$", cells[0]):
                rows[start] = cells
            start = reader.line_num
    return rows


def _find_layout(sample: list[str], delimiters: str, is_header: IsHeader) -> _Layout:
    tables = {delimiter: _sample_rows(sample, delimiter) for delimiter in delimiters}
    found = {delimiter: line for delimiter, rows in tables.items() if (line := _named(rows, is_header)) is not None}
    if not found:
        found = {delimiter: line for delimiter, rows in tables.items() if (line := _first_wide(rows)) is not None}
    if not found:
        return _Layout(delimiters[0], min(tables[delimiters[0]], default=0))

    def fit(delimiter: str) -> tuple[bool, float, int]:
        header, *rows = (cells for line, cells in tables[delimiter].items() if line >= found[delimiter])
        # With one column, the likeliest delimiter stays, so that a row that it splits is reported.
        even = 0.0
        if len(header) > 1:
            even = sum(len(cells) == len(header) for cells in rows) / (len(rows) + 1)
        return len(header) > 1, round(even, 1), -found[delimiter]

    delimiter = max(found, key=fit)
    return _Layout(delimiter, found[delimiter], _is_spaced(sample[found[delimiter] :], delimiter))


def header_row(rows: dict[int, list[str]], is_header: IsHeader) -> int:
    """Return which of a sheet's first filled rows, given by their numbers, is its header."""
    found = _named(rows, is_header)
    if found is None:
        found = _first_wide({number: _without_strays(cells) for number, cells in rows.items()})
    return min(rows, default=0) if found is None else found


def _without_strays(cells: list[str]) -> list[str]:
    """Return a sheet's row up to the first wide gap, or a far-off cell would make a header look like a title."""
    filled = list(compress(range(len(cells)), cells))
    last = next((at for at, following in pairwise(filled) if following - at > _WIDEST_GAP), len(cells))
    return cells[: last + 1]


def is_tab_separated(start: bytes) -> bool:
    """Return whether a file that starts so is a table: its rows all have the same tabs, which are not indentation."""
    # Tabs and line ends are the same bytes in every encoding, once UTF-16's zeros are gone.
    lines = start.replace(b"\0", b"").decode("latin-1").replace("\r\n", "\n").split("\n")[:-1]
    for quoting in (csv.QUOTE_NONE, csv.QUOTE_MINIMAL):
        with suppress(csv.Error):
            rows = [row for row in csv.reader(lines, delimiter="\t", quoting=quoting) if _filled(row)][:_SAMPLE_LINES]
            widths = {len(row) for row in rows[: max(len(rows) - 1, _FEWEST_ROWS)]}  # the last may be cut short
            if len(rows) >= _FEWEST_ROWS and len(widths) == 1 and widths != {1} and all(row[0] for row in rows[1:]):
                return True
    return False


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Return whether the header, and every cell that is not quoted or empty, has a space after the delimiter."""
    unquoted = re.sub(r'"[^"]*("|$)', '"', "".join(lines))
    following = set(re.findall(f"(?<={re.escape(delimiter)}).", unquoted))
    return f"{delimiter} " in lines[0] and following <= {" ", '"', delimiter}


def _named(rows: dict[int, list[str]], is_header: IsHeader) -> int | None:
    """Return the first row that names the columns that are needed."""
    below_a_wide_row = False
    for line, cells in islice(rows.items(), _MOST_TITLE_ROWS):
        # Inside a table, one cell that happens to say "text" does not make a header.
        if is_header(cells) and not (below_a_wide_row and any(is_header([cell]) for cell in cells)):
            return line
        below_a_wide_row |= _filled(cells) > 1
    return None


def _first_wide(rows: dict[int, list[str]]) -> int | None:
    """Return the first row of several cells that is not a title.

    A title is set apart by a blank row, or is narrower than the other rows.
    """
    wide = [line for line, cells in islice(rows.items(), _MOST_TITLE_ROWS) if _filled(cells) > 1]
    widths = Counter(map(len, rows.values()))
    return next((line for line in wide if line + 1 in rows and widths[len(rows[line])] > 1), min(wide, default=None))
