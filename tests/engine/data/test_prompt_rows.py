"""`predict` reads exactly one record for each row of its input, so that the answers line up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import DataConfig
from engine.data.conversation import Conversation
from engine.data.sources import read_prompts

BROKEN = ["{broken", "[1]", '{"q":', '{"q": "x"} junk', "null", '"text"', '{"q": null}']


def prompts(path, text):
    path.write_text(text, encoding="utf-8")
    found = read_prompts(DataConfig(train=str(path), prompt="{q}", response="{a}"), str(path))
    return [asked.messages[-1]["content"] if isinstance(asked, Conversation) else None for _, asked in found]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'q\none\n\n""\nq\ntwo\n\n\n', ["one", None, None, "q", "two"]),
        ("a.csv", "id,q\n1,one\n,\n\nid,q\n2\n3,two\n,\n", ["one", None, None, None, None, "two", None]),
        ("a.tsv", "id\tq\n\t\n1\tone\n", [None, "one"]),
        ("a.txt", "\none\n \ntwo\n\n", [None, "one", None, "two"]),
        ("a.jsonl", '[\n{"q": "one"},\n{"q": "two"}\n]\n', ["one", "two"]),
        ("a.jsonl", '{\n "q": "one"\n}\n{\n "q": "two"\n}\n', ["one", "two"]),
        ("a.json", '{"data": [\n{"q": "one"},\n{"q": "two"}\n]}\n', ["one", "two"]),
        ("a.json", '{\n"version": 1,\n"data": [\n{"q": "one"},\n{"q": "two"}\n]}', ["one", "two"]),
        ("a.json", '{\n "q": "one"\n}\n{"q": "two"}', ["one", "two"]),
        ("a.json", '{"data": [{"q": "one"}, {"q": "two"}]}\n', ["one", "two"]),
    ],
)
def test_blank_rows_and_repeated_headers_keep_their_place(tmp_path, name, text, expected):
    assert prompts(tmp_path / name, text) == expected


@given(st.lists(st.sampled_from([None, *BROKEN]), max_size=8))
def test_each_line_of_json_is_one_row_however_it_is_broken(tmp_path_factory, lines):
    lines = [*lines, None]
    text = "".join((line or f'{{"q": "row {at}"}}') + "\n" for at, line in enumerate(lines))
    expected = [None if line else f"row {at}" for at, line in enumerate(lines)]
    assert prompts(tmp_path_factory.getbasetemp() / "rows.jsonl", text) == expected
