"""Multiple choice, labels, and conversations that are spread over pairs or rows."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import DataConfig, FileSource
from engine.data.conversation import read_conversations
from engine.data.readers.records import Tally
from engine.data.sources import read_prompts, read_sources
from engine.data.split import prepare
from engine.errors import InputError
from tests.support import write_jsonl

OPTIONS = ["red", "green", "blue"]
QUIZ = "Sky?\nA. red\nB. green\nC. blue"


@pytest.fixture
def read(tmp_path):
    def read(rows, tally=None, **settings):
        config = DataConfig(train=str(write_jsonl(tmp_path / "rows.jsonl", rows)), **settings)
        return [[turn["content"] for turn in one.messages] for one in read_sources(config, tally=tally)]

    return read


@pytest.mark.parametrize(
    "options",
    [
        {"A": "red", "B": "green", "C": "blue", "D": ""},
        {"option1": "red", "option2": "green", "option3": "blue"},
        {"choices": OPTIONS},
        {"choices": '["red", "green", "blue"]'},
        {"options": ["A)red", "B)green", "C)blue"]},
        {"options": {"A": "red", "B": "green", "C": "blue"}},
        {"choices": {"text": OPTIONS, "label": ["A", "B", "C"]}},
    ],
)
@pytest.mark.parametrize("answers", [("c", "A"), (2, 0), (3, 1), ("blue", "Red")])
def test_multiple_choice_keeps_its_options_and_trains_the_letter(read, options, answers):
    rows = [{"question": "Sky?", **options, "answer": answer} for answer in (*answers, -1)]
    assert read(rows) == [[QUIZ, "C"], [QUIZ, "A"]]


@pytest.mark.parametrize(
    ("options", "answer", "message"), [(OPTIONS, "pink", "line 1: the answer 'pink'"), ([2, 0, 1], 2, "as letters")]
)
def test_an_answer_that_names_no_one_option_is_refused(read, options, answer, message):
    with pytest.raises(InputError, match=message):
        read([{"question": "Sky?", "choices": options, "answer": answer}])


def test_a_question_to_answer_gets_its_options_too(tmp_path):
    path = str(write_jsonl(tmp_path / "rows.jsonl", [{"question": "Sky?", "choices": OPTIONS}]))
    ((_, asked),) = read_prompts(DataConfig(train=path), path)
    assert asked.messages == [{"role": "user", "content": QUIZ}]


@pytest.mark.parametrize("column", ["conversation", "messages"])
@pytest.mark.parametrize("keys", [("human", "assistant"), ("input", "output"), None])
def test_a_list_of_turn_pairs_is_one_conversation(read, column, keys):
    pairs = [dict(zip(keys, pair, strict=True)) if keys else pair for pair in (["a", "b"], ["c", "d"])]
    assert read([{column: pairs}]) == [["a", "b", "c", "d"]]


@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.integers(0, 99))
def test_messages_in_any_order_find_their_conversation(tmp_path_factory, exchanges, seed):
    chats = [[f"{chat}.{turn}" for turn in range(2 * count)] for chat, count in enumerate(exchanges)]
    rows = [
        {"chat_id": chat, "turn": turn, "role": ["user", "assistant"][turn % 2], "text": text}
        for chat, texts in enumerate(chats)
        for turn, text in enumerate(texts)
    ]
    random.Random(seed).shuffle(rows)
    config = DataConfig(train=str(write_jsonl(tmp_path_factory.getbasetemp() / "messages.jsonl", rows)))
    assert sorted([turn["content"] for turn in one.messages] for one in read_sources(config)) == chats


@pytest.mark.parametrize("templates", [{}, {"prompt": "{text}", "response": "{label}"}])
def test_minus_one_is_no_label_unless_it_is_one_of_two_classes(read, templates):
    assert read([{"text": "t", "label": label} for label in (0, -1, 1)], **templates) == [["t", "0"], ["t", "1"]]
    assert read([{"text": "t", "label": label} for label in (-1, 1)], **templates) == [["t", "-1"], ["t", "1"]]


def test_labels_that_differ_in_case_or_spacing_are_one_class(read, tmp_path):
    tally = Tally()
    rows = [{"text": f"t{n}", "label": label} for n, label in enumerate(["billing ", "Billing", "Tech", "Billing"])]
    assert [label for _, label in read(rows, tally)] == ["Billing", "Billing", "Tech", "Billing"]
    assert tally.notices() == ["The label 'billing ' is read as 'Billing': they differ only in case or spacing"]
    held_out = write_jsonl(tmp_path / "eval.jsonl", [{"text": "u", "label": "TECH"}])
    prepared = prepare(DataConfig(train=str(tmp_path / "rows.jsonl"), eval=str(held_out)), tmp_path / "cache")
    assert next(read_conversations(prepared.eval)).messages[-1]["content"] == "Tech"


def test_the_case_of_answers_that_are_no_labels_is_kept(read):
    answers = ["Polish", "polish", "March", "march"]
    assert [answer for _, answer in read({"question": "q", "answer": answer} for answer in answers)] == answers


def test_a_table_with_its_own_templates_trains_beside_a_chat_file(tmp_path):
    table = write_jsonl(tmp_path / "table.jsonl", [{"ask": "a", "say": "b"}])
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "c", "completion": "d"}])
    config = DataConfig(
        train=(FileSource(path=str(table), prompt="Q: {ask}", response="{say}"), str(chats)), system="s"
    )
    assert [[turn["content"] for turn in one.messages] for one in read_sources(config)] == [
        ["s", "Q: a", "b"],
        ["s", "c", "d"],
    ]
