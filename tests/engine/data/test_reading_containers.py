import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import DataConfig, FileSource, HubSource
from engine.data.readers.records import MAX_RECORD_CHARS, Tally
from engine.data.sources import read_sources, source_records
from engine.errors import InputError

PAIRS = [["a, b; c", "NA"], ["007", 'café "1.10"\n{x}']]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
BODY = '"a, b; c",NA\n007,"café ""1.10""\n{x}"\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
TEXTS = st.text(st.sampled_from('ab é中😀,;|\t\n"\\{}[]\u2028'), min_size=1).map("x{}".format)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def texts(source, tally=None, **settings):
    config = DataConfig(train=source if isinstance(source, tuple | HubSource) else str(source), **settings)
    return [[message["content"] for message in record.messages] for record in read_sources(config, tally=tally)]


SAME_DATA = {
    "plain.csv": "question,answer\n" + BODY,
    "windows.CSV": ("\ufeffquestion,answer\n" + BODY).replace("\n", "\r\n"),
    "header.csv": " Question , ANSWER\u00a0\n" + BODY,
    "blank.csv": "\n,\nquestion,answer\n\n" + BODY + " , \n\n",
    "title.csv": "Export, March\n\nquestion,answer\n" + BODY,
    "joined.csv": "question,answer\nquestion,answer\n" + BODY,
    "semicolons.csv": 'sep=;\nquestion;answer;\n"a, b; c";NA;\n007;"café ""1.10""\n{x}";\n',
    "spaced.csv": 'question, answer\n"a, b; c", NA\n007, "café ""1.10""\n{x}"\n',
    "spaced-commas.csv": 'question, answer, n\n"a, b; c", NA, "1,5"\n007,"café ""1.10""\n{x}", 2\n',
    "indexed.csv": ',question,answer\n0,"a, b; c",NA\n1,007,"café ""1.10""\n{x}"\n',
    "tabs.tsv": 'question\tanswer\na, b; c\tNA\n007\t"café ""1.10""\n{x}"\n',
    "tabs.txt": 'question\tanswer\na, b; c\tNA\n007\t"café ""1.10""\n{x}"\n',
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "odd [1].jsonl": LINES,
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_files_as_people_save_them_read_alike(tmp_path, name):
    assert texts(write(tmp_path / name, SAME_DATA[name])) == PAIRS


def test_parquet_and_arrow(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for name, writer in (("b.arrow", pyarrow.ipc.new_file), ("c.arrow", pyarrow.ipc.new_stream)):
        with writer(str(tmp_path / name), table.schema) as file:
            file.write_table(table)
    assert texts(tmp_path) == PAIRS * 3


def test_hub_data_set_from_a_local_folder(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "set" / "train.parquet")
    assert texts(HubSource(hub=str(tmp_path / "set"))) == PAIRS
    assert texts(HubSource(hub=str(tmp_path / "set"), split="train[1:]")) == PAIRS[1:]
    with pytest.raises(InputError, match=r"cannot load the data set .*dev"):
        texts(HubSource(hub=str(tmp_path / "set"), split="dev"))


@pytest.mark.parametrize(
    "number", ["1.10", "1e5", "-0", "0.0000001", "9" * 5000, "true", '{"a": [1.50, null]}'], ids=len
)
def test_json_values_arrive_as_written(tmp_path, number):
    assert texts(write(tmp_path / "a.jsonl", f'{{"question": "q", "answer": {number}}}')) == [["q", number]]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "gb18030"])
def test_other_encodings_need_the_setting(tmp_path, encoding):
    path = write(tmp_path / "a.csv", ("question,answer\n" + BODY).encode(encoding))
    assert texts(path, encoding=encoding) == PAIRS
    with pytest.raises(InputError, match=r"not utf-8 text.*data\.encoding"):
        texts(path)


@pytest.mark.parametrize("encoding", ["utf-9", "base64"])
def test_unknown_encoding(tmp_path, encoding):
    with pytest.raises(InputError, match=r"data\.encoding"):
        texts(write(tmp_path / "a.jsonl", LINES), encoding=encoding)


BROKEN = {
    "long.csv": ("question,answer\n" + BODY + "a,b,c\n", "line 5: the row has 3 cells, but the header has 2"),
    "short.csv": ("question,answer\na\n", "line 2: the row has 1 cell,"),
    "one.csv": ("text\nfine\na, b\n", "line 3: the row has 2 cells"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "line 1: the header has a duplicate column, 'answer'"),
    "open.csv": ('question,answer\na,"b\nc,d\n', "line 2: a quote is never closed"),
    "stray.csv": ('question,answer\na,"b" c\n', "line 2: text follows a closing quote"),
    "cell.csv": ("kind,body\ntext,hello\ncode,pass\n", "line 2: the columns ('kind', 'body') fit no known shape"),
    "header.csv": ("question,answer\n", "no records"),
    "empty.json": ("", "no records"),
    "blank.txt": (" \n", "no records"),
    "late.csv": (b"question,answer\n" + b"a,b\n" * 5000 + b"caf\xe9,b\n", "line 5002: this is not utf-8"),
    "wide.csv": ("question,answer\n".encode("utf-16-le"), "line 1: a NUL character"),
    "book.xlsx": ("", "cannot be read as an Excel workbook"),
    "book.xls": ("", "spreadsheet"),
    "renamed.csv": (b"PK\x03\x04", "spreadsheet"),
    "notes.doc": ("a", "must end in one of"),
    "bad.parquet": ("PAR1", "cannot be read as Parquet"),
    "bad.jsonl.gz": (LINES, "cannot be read"),
    "syntax.jsonl": (LINES * 2000 + "{'question': 1}\n" + LINES, "line 4001: invalid JSON"),
    "cut.jsonl": (LINES + '{"question": "a', "line 3: invalid JSON: Unterminated string"),
    "unclosed.jsonl": ('{"question": "a"\n' + LINES, "in the record that starts on line 1"),
    "cut.json": (json.dumps(ROWS)[:-1], "line 1: the file ends before"),
    "strings.json": ('[\n"a"]', "line 2: expected a JSON object"),
    "key.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
    "case.jsonl": ('{"Text": "a", "TEXT": "b"}', "line 1: the column 'text' could be any of"),
    "half.jsonl": (LINES + '{"text": "\\ud83d"}', "line 3: the text has a lone surrogate"),
    "deep.jsonl": ('{"text": ' + "[" * 70 + "]" * 70 + "}", "line 1: the record is nested deeper"),
    "deeper.jsonl": ('{"text": ' + "[" * 100_000, "line 1: the record is nested deeper"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_name_the_file_line_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{re.escape(name)}.*{re.escape(message)}"):
        texts(write(tmp_path / name, content))


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '\n{"text": "%s"}'), ("a.csv", 'text\n"%s"')])
def test_record_size_limit(tmp_path, name, form):
    fits = "a" * (MAX_RECORD_CHARS - 20)
    assert texts(write(tmp_path / name, form % fits)) == [[fits]]
    with pytest.raises(InputError, match="line 2: the record is larger than the limit of 16 MiB"):
        texts(write(tmp_path / name, form % (fits + "a" * 40)))


def test_a_cell_keeps_its_leading_space(tmp_path):
    assert texts(write(tmp_path / "a.csv", "prompt,completion\na, b\n")) == [["a", " b"]]


def test_tsv_that_does_not_quote(tmp_path):
    path = write(tmp_path / "a.tsv", 'question\tanswer\n"a"\tb\nc\t"Yes," she said\n')
    assert texts(path) == [['"a"', "b"], ["c", '"Yes," she said']]


def test_rows_above_the_header_are_counted(tmp_path):
    tally = Tally()
    path = write(tmp_path / "a.csv", "Menu, by area\nMarch\n\nmr;ref;n\na, b;c, d;1\n")
    assert texts(path, tally, prompt="{mr}", response="{ref}") == [["a, b", "c, d"]]
    assert tally.notices() == [f"Skipped 2 rows: above the header (first at {path}, line 1)"]
    assert list(next(iter(source_records(FileSource(path=str(path)), "utf-8"))).values) == ["mr", "ref", "n"]


def test_folders_globs_and_lists(tmp_path):
    folder = tmp_path / "run [2]"
    for name in ("b.jsonl", "a.jsonl", ".hidden.jsonl", "dataset_info.json", "a.xlsx"):
        write(folder / name, json.dumps({"text": name}))
    tally = Tally()
    assert texts(folder, tally) == texts(folder / "*.jsonl") == [["a.jsonl"], ["b.jsonl"]]
    assert tally.notices() == [f"Not read from {folder}: 'a.xlsx', 'dataset_info.json'"]
    assert texts((str(folder / "b.jsonl"), str(folder / "a.jsonl"))) == [["b.jsonl"], ["a.jsonl"]]
    with pytest.raises(InputError, match=r"no such file or folder. Did you mean 'a.jsonl'"):
        texts(folder / "a.json")


@given(rows=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5), delimiter=st.sampled_from(",;\t|"))
def test_any_table_reads_back(tmp_path_factory, rows, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert texts(write(tmp_path_factory.getbasetemp() / "any.csv", content.getvalue())) == [list(row) for row in rows]


@given(
    rows=st.lists(TEXTS, min_size=1, max_size=5), short=st.integers(0, 80), as_list=st.booleans(), ascii=st.booleans()
)
def test_any_json_reads_back_across_a_block_boundary(tmp_path_factory, rows, short, as_list, ascii):
    records = [json.dumps({"n": -1.5e-7, "b": False, "text": text}, ensure_ascii=ascii) for text in rows]
    content = " " * (2**16 - short) + (f"[{','.join(records)}]" if as_list else "\n".join(records))
    assert texts(write(tmp_path_factory.getbasetemp() / "any.json", content)) == [[text] for text in rows]


@given(content=st.text('text,;"\t\n{}[]:\\1 ', max_size=40), suffix=st.sampled_from(["csv", "tsv", "json"]))
def test_any_content_is_read_or_refused(tmp_path_factory, content, suffix):
    for start in ("", "text\n", '{"text": '):
        try:
            assert texts(write(tmp_path_factory.getbasetemp() / f"noise.{suffix}", start + content))
        except InputError as error:
            assert "noise" in str(error)


@given(st.lists(st.tuples(st.integers(1, 5000), st.sampled_from(["", " ", "\n", "\n\n"])), min_size=1, max_size=12))
def test_passages_join_up_to_the_file(tmp_path_factory, pieces):
    content = "".join("字" * length + gap for length, gap in pieces)
    records = list(read_sources(DataConfig(train=str(write(tmp_path_factory.getbasetemp() / "any.txt", content)))))
    passages = [record.messages[0]["content"] for record in records]
    assert "".join(passages) == content
    assert max(map(len, passages)) <= 2500
    assert [record.plain for record in records] == ["passage"] * (len(records) - 1) + ["document"]


def test_passages_end_at_a_blank_line_or_else_a_line_end(tmp_path):
    line = "a" * 299 + "\n"
    passages = texts(write(tmp_path / "a.txt", line * 3 + "\n" + line * 10))
    assert passages == [[line * 3 + "\n"], [line * 6], [line * 4]]


def test_a_tsv_cell_may_open_a_quote_that_it_never_closes(tmp_path):
    rows = [['" We stay , he said .', "business"], ['A " lucky " goal .', "sport"], ['" So it goes', "sport"]]
    path = write(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    assert texts(path) == rows


def test_indented_text_is_no_table(tmp_path):
    code = "\tone()\n\ttwo()\n\tthree()\n\tfour()\n"
    assert texts(write(tmp_path / "a.txt", code)) == [[code]]


def test_parquet_gives_a_tool_call_only_its_own_arguments(tmp_path):
    def chat(name, arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        turns = [{"role": "user", "content": "Do it"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": turns, "tools": [tool]}

    rows = [chat("dim", {"level": "low"}), chat("play", {"genre": "jazz"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    padded, plain = (list(read_sources(DataConfig(train=str(tmp_path / name)))) for name in ("a.parquet", "a.jsonl"))
    assert padded == plain


def test_parquet_class_numbers_get_their_names(tmp_path):
    import datasets

    names = datasets.ClassLabel(names=["cold", "warm"])
    features = datasets.Features({"text": datasets.Value("string"), "label": names, "labels": datasets.List(names)})
    rows = {"text": ["a", "b", "c"], "label": [1, -1, 0], "labels": [[0, 1], [], [0]]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == [["a", "warm"], ["c", "cold"]]
    assert texts(tmp_path / "a.parquet", prompt="{text}", response="{labels}")[0] == ["a", '["cold", "warm"]']
