"""A sheet of an Excel workbook, read a row at a time, with each cell as the sheet shows it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from engine.data.readers.number_formats import as_shown
from engine.data.readers.records import ErrorValue, Record, Tally, fold, listed, suggestion
from engine.data.readers.tables import IsHeader, header_row, table_records
from engine.errors import InputError

_SAMPLE_ROWS = 200


def read_workbook(
    path: Path, sheet: str | None, is_header: IsHeader, tally: Tally, given: Sequence[str] | None, every_row: bool
) -> Iterator[Record]:
    """Return the records of one sheet. The arguments after `sheet` are those of `read_table`."""
    rows = _rows(path, sheet)
    first = list(islice(rows, _SAMPLE_ROWS))
    filled = {at: cells for at, (_, cells) in enumerate(first) if cells}
    start = min(filled, default=0) if given else header_row(filled, is_header)
    for at in filled:
        if at < start:
            tally.skip("above the header", first[at][0])
    below = [cells for at, cells in filled.items() if at > start]
    return table_records(chain(first[start:], rows), below, None, is_header, tally, given, every_row)


def _rows(path: Path, name: str | None) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place, and its cells up to the last filled one."""
    try:
        with ExitStack() as opened:
            sheet = _chosen(path, _open(path, opened, values=False), name)
            results = None
            for number, cells in enumerate(_cells(sheet), 1):
                where = f"{path}, sheet {sheet.title!r}, row {number}"
                # A workbook is opened for either its formulas or their results, and most have no formulas.
                if results is None and any(cell.data_type == "f" for cell in cells):
                    results = islice(_cells(_open(path, opened, values=True)[sheet.title]), number - 1, None)
                yield where, _texts(cells, cells if results is None else next(results), where)
    except InputError:
        raise
    except Exception as error:  # a damaged archive or its XML can raise anything
        raise InputError(
            f"{path}: cannot be read as an Excel workbook ({error}). If it has a password, save a copy without one."
        ) from None


def _open(path: Path, opened: ExitStack, values: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
        book = openpyxl.load_workbook(path, read_only=True, data_only=values, keep_links=False)
    return opened.enter_context(closing(book))


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    """Yield the cells that the file has for each row, without those that openpyxl fills the gaps with."""
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    return ([cell for cell in cells if cell is not EMPTY_CELL] for cells in sheet.iter_rows())


def _chosen(path: Path, book: Any, name: str | None) -> Any:
    titles = [sheet.title for sheet in book.worksheets]
    if name is not None:
        for sheet in book.worksheets:
            if fold(sheet.title) == fold(name):
                return sheet
        raise InputError(f"{path}: there is no sheet {name!r}, only {listed(titles)}.{suggestion(name, titles)}")
    filled = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and _has_values(sheet)]
    if len(filled) > 1:
        raise InputError(
            f"{path}: it has several sheets ({listed(sheet.title for sheet in filled)}). Name one with --sheet, or "
            "in a spec with `sheet` on the source."
        )
    return (filled or book.worksheets)[0]


def _has_values(sheet: Any) -> bool:
    return any(cell.value is not None for cells in _cells(sheet) for cell in cells)


def _texts(cells: Sequence[Any], results: Sequence[Any], where: str) -> list[str]:
    texts = {}
    for cell, result in zip(cells, results, strict=True):
        if cell.data_type == "f" and result.value is None and result.data_type == "n":
            raise InputError(
                f"{where}: the formula in {cell.coordinate} has never been calculated. Open the workbook and save it. "
                "If the cell is meant to be text that starts with =, format it as text."
            )
        text = _text(result)
        if text:
            texts[cell.column] = text
    row = [""] * max(texts, default=0)
    for column, text in texts.items():
        row[column - 1] = text
    return row


def _text(cell: Any) -> str:
    if cell.data_type == "e":
        return ErrorValue(cell.value or "#N/A")
    if isinstance(cell.value, str):
        return str(unescape(cell.value)).replace("\r\n", "\n").replace("\r", "\n")
    return as_shown(cell.value, cell.number_format or "General")
