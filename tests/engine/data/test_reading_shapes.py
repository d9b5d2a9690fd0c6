import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import DataConfig, FileSource
from engine.data.conversation import Conversation
from engine.data.readers.records import Tally
from engine.data.rows import Columns, Template
from engine.data.shapes import recognise
from engine.data.sources import read_sources, source_records
from engine.errors import InputError
from tests.support import SHARED, needs_shared


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(": ", 1), strict=True)) for turn in turns]


QA = chat("user: q", "assistant: a")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1, "y": [2.5, "3"]}}}
TOOL = {"name": "add", "parameters": {"type": "object", "maxProperties": 2}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, columns=None, roles=None, tally=None, **settings):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        source = FileSource(path=str(path), columns=columns or {}, roles=roles or {})
        return list(read_sources(DataConfig(train=source, **settings), tally=tally))

    return read


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        ({"messages": QA, "prompt": "other"}, "messages"),
        ({"messages": json.dumps(QA)}, "messages"),
        ({"messages": [QA[0], {"role": "Assistant", "content": [{"type": "text", "text": "a"}]}]}, "messages"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, "sharegpt"),
        ({"instruction": "q", "input": None, "output": "a", "text": "other"}, "alpaca"),
        ({"instruction": "", "input": "q", "output": "a", "history": ""}, "alpaca"),
        ({"prompt": "q", "completion": "a"}, "prompt/completion"),
        ({"prompt": QA[:1], "completion": QA[1:]}, "prompt/completion"),
        ({" Question": "q", "ANSWER": "a"}, "question/answer"),
    ],
)
def test_known_shapes(read, row, shape):
    assert recognise(row) == shape
    assert read(row) == [Conversation(QA)]


def test_alpaca_in_full(read):
    [record] = read({"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["h", "g"]]})
    assert record.messages == chat("system: s", "user: h", "assistant: g", "user: q\ni", "assistant: a")


def test_turns_alternate_after_history_with_an_empty_prompt(read):
    [record] = read({"instruction": "", "output": "a", "history": [["h", "g"]]})
    assert record.messages == chat("user: h", "assistant: g", "user: ", "assistant: a")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"Weight": 0.0}, {"train": False}, {"loss": False}])
def test_a_turn_with_no_weight_is_context(read, mark):
    wrong, right = QA[1] | mark, QA[1] | {"weight": 1}
    [record] = read({"messages": [QA[0], wrong, QA[0], right, QA[0], wrong]}, {"messages": [QA[0], wrong]})
    assert record.messages == [QA[0], QA[1] | {"weight": 0}, *QA]
    assert record.answers == [3]


def test_text_is_a_document(read):
    document = [Conversation(chat("assistant:  t\n"), plain="document")]
    assert read({"text": " t\n"}) == read({"body": " t\n"}, response="{body}") == document
    assert read({"b": " t\n", "question": "q", "answer": "a"}, columns={"text": "b"}) == document


def test_sharegpt_and_openai_tool_calls_agree(read):
    turns = [("human", "q"), ("function_call", json.dumps(CALL["function"])), ("observation", "4"), ("gpt", "a")]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([TOOL])}
    call = {"function": {"name": "add", "arguments": json.dumps(CALL["function"]["arguments"])}}
    messages = [QA[0], {"role": "assistant", "tool_calls": [call]}, *chat("tool: 4"), QA[1]]
    tools = [{"type": "function", "function": TOOL}]
    expected = [QA[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}, *chat("tool: 4"), QA[1]]
    assert read(sharegpt, {"messages": messages, "tools": tools}) == [Conversation(expected, tools)] * 2


def test_call_ids_are_kept(read):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", **CALL}]}
    messages = [QA[0], call, {"role": "tool", "content": "4", "tool_call_id": "c1"}, QA[1]]
    assert read({"messages": messages}) == [Conversation(messages)]


def test_columns_and_roles(read):
    assert read({"input": "q", "target": "a"}, columns={"instruction": "input", "output": "target"})[0].messages == QA
    row = {"instruction": "q", "input": "hidden", "output": "a", "system": "hidden"}
    assert read(row, columns={"input": "", "system": ""})[0].messages == QA
    row = {"log": [{"who": "Customer", "said": "q"}, {"who": "agent", "said": "a"}]}
    columns = {"conversations": "log", "from": "who", "value": "said"}
    assert read(row, columns=columns, roles={"customer": "user", "agent": "assistant"})[0].messages == QA


def test_a_mapping_that_matches_nothing_is_shown(read):
    tally = Tally()
    read({"instruction": "q", "context": "c", "output": "a"}, columns={"input": "contxt"}, tally=tally)
    assert "'contxt', which no record" in tally.notices()[0]


def test_the_system_setting_fills_gaps(read):
    rows = {"messages": QA}, {"messages": chat("system: own") + QA}, {"question": "q", "answer": "a", "system": "own"}
    assert [record.messages[0]["content"] for record in read(*rows, system="set")] == ["set", "own", "own"]
    assert read(rows[2], system="Be {system}")[0].messages == chat("system: Be own") + QA


def test_templates(read):
    row = {"问题 1": "{a.b}", "a.b": 7, "0": "zero", "question": "unused", "answer": "unused"}
    [record] = read(row, prompt="{{{问题 1}}} {0}", response="{A.B}", system="{{}}")
    assert record.messages == chat("system: {}", "user: {{a.b}} zero", "assistant: 7")
    [record] = read({"question": "q", "answer": "a"}, prompt="Solve {question}")
    assert record.messages == chat("user: Solve q", "assistant: a")


@given(st.text("ab{}.![0:中 "), st.text("ab.![0:中 ").map("x{}".format), st.text(), st.text("ab{}"))
def test_a_template_substitutes_and_does_nothing_else(before, name, cell, after):
    escaped = [text.replace("{", "{{").replace("}", "}}") for text in (before, after)]
    template = Template.parse(f"{escaped[0]}{{{name}}}{escaped[1]}", "data.prompt")
    assert template.fill(template.cells({name: cell}, Columns([name], {}))) == before + cell + after


def test_rows_with_no_answer_are_counted(read, tmp_path):
    tally = Tally()
    rows = [{"messages": QA + chat("user: thanks")}, {"messages": QA[:1]}, {"question": "q", "answer": None}, {}]
    records = read(*rows, {"text": " "}, {"messages": QA[1:]}, tally=tally)
    assert [record.messages for record in records] == [QA, QA[1:]]
    assert tally.skipped == {"no answer to train on": 4}
    assert [notice.replace(str(tmp_path / "rows.jsonl"), "F") for notice in tally.notices()] == [
        "Skipped 4 rows: no answer to train on (first at F, line 2)",
        "Kept 1 row: without the turns after the last answer (first at F, line 1)",
        "Kept 1 row: an answer with no prompt (first at F, line 6)",
    ]
    assert len(read({"a": ""}, {"a": "1"}, prompt="q", response="It is {a}")) == 1


def calling(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]}


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"mr": "q", "ref": "a"}, {}, "line 1: the columns ('mr', 'ref') fit no known shape"),
        ({"mr": "q", "ref": "a"}, {"prompt": "{mr}", "response": "{reff}"}, "are 'mr', 'ref'. Did you mean 'ref'?"),
        ({"mr": "q"}, {"prompt": "{mr.__class__}", "response": "a"}, "needs the column 'mr.__class__'"),
        ({"mr": "q"}, {"prompt": "{mr}"}, "data.prompt needs data.response"),
        ({"mr": "q"}, {"response": "{mr"}, "data.response: the '{' at character 1"),
        ({"mr": "q"}, {"columns": {"txet": "mr"}}, "Did you mean 'text'?"),
        ({"body": "q"}, {"columns": {"text": "bdy"}}, "Did you mean 'body'?"),
        ({"messages": QA}, {"roles": {"agent": "asistant"}}, "Did you mean 'assistant'?"),
        ({"messages": chat("agent: a")}, {}, "line 1: the role 'agent' is unknown"),
        ({"messages": [{"role": "user", "contnet": "q"}]}, {}, "a turn has no 'content'"),
        ({"messages": ["q", "a"]}, {}, "must be a list of objects"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, {}, "only text"),
        ({"question": "q", "answer": "a", "history": ["q", "a"]}, {}, "[prompt, response] pairs"),
        (calling("{x: 1}"), {}, "arguments must be JSON"),
        (calling('{"x": 1e999}'), {}, "not finite"),
        (calling('{"x": "\\udc00"}'), {}, "lone surrogate"),
    ],
)
def test_errors(read, row, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(row, **settings)


@needs_shared
@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("gsm8k/train.jsonl", "question/answer", 1500),
        ("gsm8k/test.jsonl", "question/answer", 300),
        ("e2e_nlg/train.csv", None, 3019),
        ("e2e_nlg/dev.csv", None, 478),
        ("advertisegen/dev.json", None, 300),
        ("llamafactory/oaast_sft_zh.json", "alpaca", 500),
        ("llamafactory/glaive_toolcall_en_demo.json", "sharegpt", 300),
        ("openai_chat/drone_training.jsonl", "messages", 103),
        ("openai_chat/toy_chat_fine_tuning.jsonl", "messages", 5),
        ("tinyshakespeare/input.txt", "text", 222),
    ],
)
def test_public_data_reads_as_it_is(name, shape, count):
    path = SHARED / "data" / name
    columns = list(
        {key: None for record in source_records(FileSource(path=str(path)), "utf-8") for key in record.values}
    ) or ["text"]
    assert recognise(columns) == shape
    templates = {} if shape else {"prompt": f"{{{columns[0]}}}", "response": f"{{{columns[1]}}}"}
    records = list(read_sources(DataConfig(train=str(path), **templates)))
    assert len(records) == count
    assert {record.messages[-1]["role"] for record in records} == {"assistant"}
