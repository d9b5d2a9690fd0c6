"""Files whose columns mean more than a prompt and an answer, in each container that can hold them."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import DataConfig, FileSource
from engine.data.conversation import Conversation
from engine.data.readers.records import BadRecord, Tally
from engine.data.sources import read_prompts, read_sources
from engine.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text} | more


QA = [user("q"), bot("a")]
SYSTEM = {"role": "system", "content": "s"}


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":  # with the columns backwards, and in capitals
        with path.open("w", newline="") as file:
            writer, keys = csv.writer(file), list(reversed(rows[0]))
            writer.writerow(key.upper() for key in keys)
            for row in rows:
                writer.writerow(json.dumps(row[k]) if isinstance(row[k], list | dict) else row[k] for k in keys)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def read_file(path, columns=None, header=None, keep_bad=False, **settings):
    tally, source = Tally(), FileSource(path=str(path), columns=columns or {}, header=header)
    found = list(read_sources(DataConfig(train=source, **settings), tally=tally, keep_bad=keep_bad))
    return found, [notice.partition(" (first at")[0] for notice in tally.notices()]


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def read(request, tmp_path):
    return lambda *rows, **options: read_file(save(tmp_path / f"rows.{request.param}", list(rows)), **options)


@pytest.fixture
def read_json(tmp_path):
    return lambda *rows, **options: read_file(save(tmp_path / "rows.jsonl", list(rows)), **options)


@pytest.fixture
def read_text(tmp_path):
    def read_text(name, text, **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        found, notices = read_file(tmp_path / name, **options)
        return [[turn["content"] for turn in one.messages] for one in found], notices

    return read_text


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"question": "q", "chosen_response": "a", "rejected_response": "b", "prompt_id": "7"},
        {"prompt": [user("q")], "chosen": [bot("a")], "rejected": [bot("b")]},
        {"chosen": QA, "rejected": [user("q"), bot("b")]},
        {"prompt": "q", "chosen": QA, "rejected": [user("q"), bot("b")], "messages": QA},
        {"messages": QA, "chosen": "a", "rejected": "b"},
        {"messages": QA, "rejected_response": "b"},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": "b"},
        {"input": {"messages": [user("q")]}, "preferred_output": [bot("a")], "non_preferred_output": [bot("b")]},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
    ],
)
def test_pairs(read, row):
    found, [notice] = read(row, row)
    assert found == [Conversation(QA, rejected=bot("b"))] * 2
    assert notice.startswith("Kept 2 rows: pairs")


def test_a_response_template_makes_a_pair_only_for_a_preference_loss(read):
    row, templates = {"prompt": "q", "chosen": "a", "rejected": "b"}, {"prompt": "{prompt}", "response": "{chosen}."}
    plain = Conversation([user("q"), bot("a.")])
    assert read(row, **templates)[0] == [plain]
    assert read(row, keep_bad=True, **templates)[0] == [Conversation(plain.messages, rejected=bot("b."))]
    found, notices = read(row, keep_bad=True, prompt="{prompt}", response="{rejected}")
    assert (found[0].rejected, "suggests a bad answer" in notices[-1]) == (None, True)


def test_only_a_pairs_last_answer_is_trained(read):
    [pair], _ = read({"system": "s", "messages": [*QA, user("r")], "chosen": "c", "rejected": "d"})
    assert (pair.messages, pair.answers) == ([SYSTEM, *QA, user("r"), bot("c")], [4])


@pytest.mark.parametrize(
    ("rejected", "why"),
    [([], "no rejected answer"), (QA, "equals the chosen"), ([user("other"), bot("b")], "differs before")],
)
def test_what_is_no_pair_is_an_ordinary_example(read_json, rejected, why):
    found, [notice] = read_json({"chosen": QA, "rejected": rejected})
    assert found == [Conversation(QA)]
    assert why in notice


def test_an_empty_chosen_answer_does_not_train_the_greeting(read_json):
    rows = [{"messages": [*QA, user("r")], "chosen": chosen, "rejected": "d"} for chosen in ("", "c")]
    found, notices = read_json(*rows)
    assert [one.messages[-1] for one in found] == [bot("c")]
    assert notices[0] == "Skipped 1 row: no answer to train on"


def test_pairs_with_no_known_prompt(read):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert read(row)[0] == [Conversation([user("The sky is"), bot("blue.")], rejected=bot("black."))]
    with pytest.raises(InputError, match=r"the pair has no prompt"):
        read(row | {"title": "Sky"})
    assert read(row | {"title": "Sky"}, prompt="On {title}")[0][0].messages == [user("On Sky"), bot(row["chosen"])]


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("label", True, False), ("label", 1, 0), ("kto_tag", "Yes", "No"), ("thumbs", "👍", "👎")]
)
def test_thumbs(read, name, good, bad):
    rows = [{"prompt": "q", "completion": "a", name: good}, {"prompt": "q", "completion": "b", name: bad}]
    found, [notice] = read(*rows)
    assert found == [Conversation(QA)]
    assert notice.startswith("Skipped 1 row: marked as a bad answer")
    assert read(*rows, prompt="{prompt}", response="{completion}")[0] == found
    assert read(*rows, keep_bad=True)[0] == [*found, Conversation([user("q"), bot("b")], bad=True)]


@pytest.mark.parametrize(
    "rows",
    [
        [("a", 0), ("b", 1), ("c", 2)],
        [("no", 0), ("yes", 1), ("no", 0)],
        [("a", "positive"), ("b", "negative")],
    ],
)
def test_a_class_beside_the_answer_is_no_thumb(read, rows):
    found, [notice] = read(*({"input": f"q{n}", "output": a, "label": label} for n, (a, label) in enumerate(rows)))
    assert len(found) == len(rows)
    assert "'label', which is not read" in notice.lower()


def test_false_is_a_mark_among_other_words(read):
    found, _ = read(*({"prompt": "q", "completion": mark, "label": mark} for mark in ("TRUE", "FALSE", "unsure")))
    assert [one.messages[-1]["content"] for one in found] == ["TRUE", "unsure"]


def test_labelled_text(read):
    row = {"text": "q", "label": False}
    assert read({"text": "q", "label": "a"}) == ([Conversation(QA)], [])
    assert read(row)[0][0].messages[-1]["content"].lower() == "false"
    for asked in ({"response": "{text}"}, {"columns": {"text": "text"}}, {"columns": {"label": ""}}):
        assert read(row, **asked)[0] == [Conversation([bot("q")], plain="document")]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "q", "input": "p", "response": "a"},
        {"question": "q", "context": "p", "answer": "a"},
        {"prompt": [user("q")], "passage": "p", "completion": [bot("a")]},
        {"id": "1", "context": "p", "question": "q", "answers": {"text": ["a", "a"], "answer_start": [0, 0]}},
        {"context": "p", "question": "q", "answers": [{"text": "a", "answer_start": 0}]},
        {"context": "p", "question": "q", "answers": ["a"]},
    ],
)
def test_a_passage_joins_the_prompt(read, row):
    assert read(row) == ([Conversation([user("q\np"), bot("a")])], [])


def test_the_choices_of_a_quiz_are_not_its_answer(read):
    with pytest.raises(InputError, match="not clear which"):
        read({"question": "q", "answers": ["wrong", "right"], "correct": 1})


def test_each_column_that_is_not_read_gets_one_notice(read):
    rows = [
        {"row_id": "1", "question": "q", "answer": "a", "hint": hint, "blank": "", "copy": "q"}
        for hint in ("h", "", "i")
    ]
    for settings in ({}, {"prompt": "{question}", "response": "{answer}"}):
        [notice] = read(*rows, **settings)[1]
        assert notice.lower() == "kept 2 rows: without the column 'hint', which is not read"
    assert read(*rows, columns={"hint": ""})[1] == read(*rows, group_by="hint")[1] == []


def test_keys_that_are_data_do_not_flood_the_notices(read_json):
    assert len(read_json(*({"messages": QA, f"key {n} x": "v"} for n in range(100)))[1]) == 31


def test_a_turns_keys_and_placeholders_get_notices(read):
    [one], notices = read({"messages": [user("q"), bot("I am {{name}}.", citations=["c"])]})
    assert one.messages[-1] == bot("I am {{name}}.")
    assert ["placeholder" in notices[0], "'citations' of a turn" in notices[1]] == [True, True]


def parts(role, *content, key="content"):
    return {"role": role, key: list(content)}


@pytest.mark.parametrize(
    "row",
    [
        {
            "schemaVersion": "1",
            "system": [{"text": "s"}],
            "messages": [
                parts("user", {"text": "q"}),
                parts("assistant", {"reasoningContent": {"reasoningText": {"text": "r"}}}, {"text": "a"}),
            ],
        },
        {
            "systemInstruction": parts("system", {"text": "s"}, key="parts"),
            "contents": [
                parts("user", {"text": "q"}, key="parts"),
                parts("model", {"text": "r", "thought": True}, {"text": "a"}, key="parts"),
            ],
        },
        {
            "system_prompt": "s",
            "messages": [
                parts("user", {"type": "text", "value": "q"}),
                parts("assistant", {"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}),
            ],
        },
        {"messages": [SYSTEM, user("q"), bot("a", thinking="r")]},
    ],
)
def test_parts_and_reasoning(read, row):
    assert read(row) == ([Conversation([SYSTEM, user("q"), bot("a", reasoning_content="r")])], [])


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (
            {"toolUse": {"name": "f", "input": {"x": 1}}},
            {"toolResult": {"content": [{"json": {"y": 2}}]}},
            {"toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": {"type": "object"}}}}]}},
        ),
        (
            {"functionCall": {"name": "f", "args": {"x": 1}}},
            {"functionResponse": {"response": {"y": 2}}},
            {"tools": [{"functionDeclarations": [{"name": "f", "parameters": {"type": "object"}}]}]},
        ),
        (
            {"type": "tool_use", "name": "f", "input": {"x": 1}},
            {"type": "tool_result", "content": '{"y": 2}'},
            {"tools": [{"name": "f", "parameters": {"type": "object"}}]},
        ),
    ],
)
def test_tools_in_parts(read_json, call, result, tools):
    [one], notices = read_json({"messages": [QA[0], parts("assistant", call), parts("user", result), QA[1]]} | tools)
    called = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    assert one.messages == [QA[0], bot("", tool_calls=[called]), {"role": "tool", "content": '{"y": 2}'}, QA[1]]
    assert one.tools == [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    assert notices == []


@pytest.mark.parametrize("answer", [[{"text": "Oslo", "kind": "city"}], {"role": "cook", "content": "x"}, ["a", "b"]])
def test_an_answer_in_json_stays_json(read_json, answer):
    found, _ = read_json({"prompt": "q", "completion": answer}, {"messages": [user("q"), bot(answer)]})
    assert found == [Conversation([user("q"), bot(json.dumps(answer))])] * 2


def test_an_image_part_is_refused(read_json):
    with pytest.raises(InputError, match="only text"):
        read_json({"messages": [parts("user", {"text": "q"}, {"image": {"format": "png"}}), QA[1]]})


@pytest.mark.parametrize("again", ['\ufeff"prompt","response"\nc,d', "Prompt,Response\nc,d", "response,prompt\nd,c"])
def test_joined_tables(read_text, again):
    found = read_text("a.csv", f"prompt,response\na,b\n{again}\n")
    assert found == ([["a", "b"], ["c", "d"]], ["Skipped 1 row: repeats the header"])


def test_inch_marks(read_text):
    rows = 'prompt,response\nStart?,"Good morning\nHow wide?,It is 27"\n'
    found, _ = read_text("a.tsv", rows.replace(",", "\t"))
    assert found == [["Start?", '"Good morning'], ["How wide?", 'It is 27"']]
    assert "lines look like rows" in read_text("a.csv", rows)[1][0]
    code = "def f():\n\treturn 1"
    assert read_text("a.tsv", f'prompt\tresponse\nq\t"{code}"\n') == ([["q", code]], [])
    assert read_text("a.csv", 'prompt,response\nq,"Hello\nYours, Al"\n')[1] == []


@given(st.lists(st.lists(st.text('ab \n",;'), min_size=2, max_size=2), max_size=6), st.sampled_from(["csv", "tsv"]))
def test_a_table_that_a_spreadsheet_wrote_comes_back(tmp_path_factory, rows, suffix):
    rows = [[f"{cell}x" for cell in row] for row in [["q", "a"], *rows]]
    path = tmp_path_factory.getbasetemp() / f"written.{suffix}"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="," if suffix == "csv" else "\t").writerows([["prompt", "response"], *rows])
    assert [[turn["content"] for turn in one.messages] for one in read_file(path)[0]] == rows


@pytest.mark.parametrize(
    "table",
    [
        "Too cold.,bad\nLovely.,good\n",
        "cold;0\nfine;1\n",
        "Why?,So\nSay it.,No\nWho?,Me\n",
        "cold,bad\nok,good\nlate,bad\n",
    ],
)
def test_a_table_with_no_header(read_text, table):
    with pytest.raises(InputError, match=r"no header.*--header"):
        read_text("a.csv", table)
    found, notices = read_text("a.csv", table, header=("text", "label"))
    assert (found, notices) == ([line.replace(";", ",").split(",") for line in table.splitlines()], [])


def test_a_wrapped_list_past_the_limit_is_named(read_text):
    with pytest.raises(InputError, match=r"in a list under 'data'.*JSON Lines"):
        read_text("a.json", json.dumps({"version": 1, "data": [{"text": "x" * 2**20}] * 17}))


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("a.csv", 'question\n"a, b"\nc,d\ne\n', {}),
        ("a.csv", 'x,y\n"a, b",\n,\ne,\n', {"prompt": "{x}", "response": "{z}"}),
        ("a.jsonl", '{"prompt": "a, b", "completion": "old"}\n{"prompt": "c\n{"text": "e"}', {}),
        ("a.jsonl", '{"prompt": "a, b"}\n[1]\n{"text": "e"}', {}),
        ("a.jsonl", json.dumps({"messages": [user("a, b"), bot("old")]}) + '\n{"prompt": " "}\n{"query": "e"}', {}),
    ],
)
def test_prompts_come_row_by_row_and_a_bad_one_costs_no_other(tmp_path, name, text, settings):
    (tmp_path / name).write_text(text)
    first, bad, last = (found for _, found in read_prompts(DataConfig(train="?", **settings), str(tmp_path / name)))
    assert (first, last) == (Conversation([user("a, b")]), Conversation([user("e")]))
    assert isinstance(bad, BadRecord)


def test_a_bad_mark_that_is_not_read_is_pointed_out(read):
    rows = [{"q": "q", "a": "a", "label": good} for good in (True, False)]
    found, notices = read(*rows, prompt="{q}", response="{a}")
    assert len(found) == 2
    assert [notice for notice in notices if notice.startswith("Kept 1 row: as good answers") and "columns:" in notice]
    assert len(read(*rows, prompt="{q}", response="{a}", columns={"label": "label"})[0]) == 1


def test_a_word_for_no_mark_leaves_the_others_marks(read):
    assert len(read(*({"prompt": "q", "completion": "a", "thumbs": mark} for mark in ("up", "down", "none")))[0]) == 2


def test_a_list_for_an_answer_gets_a_notice(read_json):
    assert read_json({"instruction": "q", "output": ["a", "b"]})[1] == [
        "Kept 1 row: with a list of texts for an answer, all of which is trained as JSON"
    ]


def test_texts_with_no_labels_are_told_how_to_be_documents(read_json):
    with pytest.raises(InputError, match=r'columns: \{label: ""\}'):
        read_json({"text": "t", "label": None})
    assert read_json({"text": "t", "label": None}, columns={"label": ""})[0][0].plain == "document"
