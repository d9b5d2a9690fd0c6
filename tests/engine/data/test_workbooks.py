from datetime import date, datetime, time

import openpyxl
import pytest

from engine.config import DataConfig, FileSource
from engine.data.readers.number_formats import as_shown
from engine.data.readers.records import Tally
from engine.data.sources import read_prompts, read_sources, source_records
from engine.errors import InputError

ROWS = [["question", "answer"], ["a, b\nc", 3], ["007", True], ["NA", 0.1 + 0.2]]
TEXTS = [["a, b\nc", "3"], ["007", "TRUE"], ["NA", "0.3"]]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


def texts(source, tally=None):
    conversations = read_sources(DataConfig(train=source), tally=tally)
    return [[turn["content"] for turn in conversation.messages] for conversation in conversations]


def test_a_title_blank_rows_short_rows_and_empty_sheets_change_nothing(tmp_path):
    rows = [["Tickets"], [], *ROWS[:2], [], ["no answer"], *ROWS[2:]]
    tally = Tally()
    assert texts(workbook(tmp_path / "a.xlsx", Empty=[], March=rows), tally) == TEXTS
    assert tally.skipped == {"above the header": 1, "no answer to train on": 1}
    assert "sheet 'March', row 6" in tally.notices()[1]


def test_one_of_several_sheets_has_to_be_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Notes=[["See March"]], March=ROWS)
    assert texts(FileSource(path=path, sheet="march")) == TEXTS
    with pytest.raises(InputError, match=r"several sheets \('Notes', 'March'\).*--sheet"):
        texts(path)
    with pytest.raises(InputError, match="Did you mean 'March'"):
        texts(FileSource(path=path, sheet="Marsh"))


def test_a_formula_with_no_result_is_not_an_empty_cell(tmp_path):
    with pytest.raises(InputError, match="B3 has never been calculated"):
        texts(workbook(tmp_path / "a.xlsx", One=[*ROWS[:2], ["sum", "=1+1"]]))


def test_every_row_to_answer_keeps_its_place(tmp_path):
    path = workbook(tmp_path / "a.xlsx", One=[["question"], ["a"], [], ["b"]])
    rows = [record.values for record, _ in read_prompts(DataConfig(train=path), path)]
    assert rows == [{"question": "a"}, {"question": ""}, {"question": "b"}]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (7, "000", "007"),
        (1.1, "0.00", "1.10"),
        (2.675, "0.00", "2.68"),
        (0.155, "0%", "16%"),
        (1234567.5, "#,##0", "1,234,568"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (-5, "#,##0.00\\ [$€-407]", "-5.00 €"),
        (123456789012345, "General", "123456789012345"),
        (date(2024, 3, 5), "dd/mm/yyyy", "05/03/2024"),
        (datetime(2024, 3, 5, 14, 7), "yyyy-mm-dd h:mm:ss", "2024-03-05 14:07:00"),
        (datetime(2024, 3, 5), "d\\-mmm\\-yy", "5-Mar-24"),
        (datetime(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (time(14, 7), "h:mm AM/PM", "2:07 PM"),
    ],
)
def test_a_cell_reads_as_the_sheet_shows_it(value, number_format, shown):
    assert as_shown(value, number_format) == shown


@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_a_row_is_skipped_if_an_error_of_the_spreadsheet_would_be_trained_on(tmp_path, suffix):
    rows = [
        ["question", "answer", "thumbs", "cost"],
        ["a", "#N/A", "up", ""],
        ["#REF!", "b", "up", ""],
        ["What is #N/A?", "An error", "up", "#DIV/0!"],
        ["c", "d", "#VALUE!", ""],
        ["e", "f", "down", ""],
    ]
    path = tmp_path / f"a.{suffix}"
    if suffix == "xlsx":
        workbook(path, One=rows)
    else:
        path.write_text("\n".join(map(",".join, rows)))
    tally = Tally()
    assert texts(str(path), tally) == [["What is #N/A?", "An error"]]
    assert sum(tally.skipped.values()) == 4
    assert "the column 'answer' has the spreadsheet error #N/A" in tally.notices()[0]
    prompts = [str(found) for _, found in read_prompts(DataConfig(train=str(path)), str(path))]
    assert ["spreadsheet error #REF!" in found for found in prompts] == [False, True, False, False, False]


def test_a_cell_of_text_that_spells_an_error_is_text(tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", One=[ROWS[0], ["What does VLOOKUP give?", "#N/A"]]))
    book.active["B2"].data_type = "s"
    book.save(tmp_path / "a.xlsx")
    assert texts(str(tmp_path / "a.xlsx")) == [["What does VLOOKUP give?", "#N/A"]]


@pytest.mark.parametrize("stray", ["XFD1", "XFD3", "Z1"])
def test_a_stray_cell_changes_no_other(tmp_path, stray):
    book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", One=[["left", "right"], *TEXTS]))
    book.active[stray] = "x"
    book.save(tmp_path / "a.xlsx")
    records = source_records(FileSource(path=str(tmp_path / "a.xlsx")), "utf-8")
    assert [[record.values["left"], record.values["right"]] for record in records] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.xlsx", b"text,label\nLamp,ok\n", "Rename it to a.csv"),
        ("a.xls", "text\tlabel\nLamp\tok\n".encode("utf-16"), "Rename it to a.csv"),
        ("a.parquet", b'{"text": "Lamp"}\n', "Rename it to a.jsonl"),
        ("a.xlsx", b"<html><table></table></html>", "HTML"),
    ],
)
def test_text_under_another_name_is_called_that(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=advice):
        texts(str(tmp_path / name))


def test_an_exported_sheet_may_end_in_unnamed_columns(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question,answer,,\na,b,0,\nc,d,1,see me\n")
    tally = Tally()
    assert texts(str(path), tally) == [["a", "b"], ["c", "d"]]
    assert "Kept 1 row: without the unnamed column 4" in tally.notices()[0]
    for slipped in ("question,answer,\na,b,\nc, or,d,\ne,f,\n", "question,answer,\na,b\nc, or,d\ne,f\n"):
        path.write_text(slipped)
        with pytest.raises(InputError, match=r"line 3.*needs double quotes"):
            texts(str(path))
