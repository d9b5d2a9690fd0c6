"""Files of answers: pairing them with rows, and what two of them show. No model is loaded."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import finesweep
from engine.data.conversation import Conversation
from engine.errors import InputError
from orchestrator.inference.answer_file import JsonLines, Table
from orchestrator.inference.candidates import AnswerFile
from orchestrator.inference.given_answers import pair_answers
from orchestrator.metrics.table import METRICS
from orchestrator.results.significance import Run, leads_on_rows
from tests.support import write_jsonl

ROWS = [{"id": n, "question": f"What is {n // 2}?", "answer": f"It is {n}.", "source": "web"} for n in range(8)]


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def of(answers, rows=ROWS):
        return finesweep.compare([write_jsonl(Path("given.jsonl"), answers)], data=rows, metrics="exact_match")

    return of


@pytest.mark.parametrize("columns", [("id",), ("question", "id"), ("question", "given_answer")], ids=str)
def test_rows_of_one_prompt_get_their_own_answers_in_any_order(score, columns):
    rows = [row | {"given_answer": row["answer"]} for row in reversed(ROWS[1:])]
    found = score([{name: row[name] for name in (*columns, "answer")} for row in rows])
    assert (found["rows"], found["sweeps"][0]["metrics"]["exact_match"]) == (7, 1)


def test_one_answer_serves_every_reference_of_its_prompt_and_null_is_no_answer(score):
    answers = [{"question": row["question"], "answer": row["answer"]} for row in ROWS[::2]]
    answers[0]["answer"] = None
    found = score(answers)
    assert (found["rows"], found["left_out"]["unanswered"]) == (6, 2)
    assert found["sweeps"][0]["metrics"]["exact_match"] == 0.5


def test_a_reference_that_differs_does_not_hide_a_wrong_answer(score):
    rows = [{"text": f"Ticket {n}", "label": "ab"[n % 2]} for n in range(8)]
    found = score([{"text": row["text"], "label": "a", "answer": "a"} for row in rows], rows)
    assert (found["rows"], found["sweeps"][0]["metrics"]["exact_match"]) == (8, 0.5)


def test_a_chat_is_known_without_its_last_answer(score):
    chats = [[{"role": "user", "content": f"Say {n}"}, {"role": "assistant", "content": f"So {n}"}] for n in range(6)]
    found = score([{"messages": chat[:1], "answer": "So 1"} for chat in chats], [{"messages": chat} for chat in chats])
    assert (found["rows"], found["sweeps"][0]["metrics"]["exact_match"]) == (6, pytest.approx(1 / 6))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "What is 0?", "answers": "x"}, "needs a column 'answer'.*Did you mean 'answers'"),
        ({"input": "What is 0?", "source": "web", "answer": "x"}, "needs the column 'question' of the data"),
        ({"question": "Who is 0?", "answer": "x"}, "paired by the column 'question'"),
    ],
)
def test_if_nothing_pairs_the_column_is_named(score, row, message):
    with pytest.raises(InputError, match=message):
        score([row])


TEXTS = st.text(st.sampled_from("ab =+-@'\",;\n1.é"), min_size=1, max_size=8).filter(lambda text: text.strip("' \n"))


@given(st.lists(TEXTS, min_size=1, max_size=5), st.sampled_from([(Table, ".csv"), (JsonLines, ".jsonl")]))
def test_what_predict_writes_is_read_back(tmp_path_factory, texts, form):
    records = [{"text": f"{text} {n}", "answer": "the reference"} for n, text in enumerate(texts)]
    answers = [f"{text}x" for text in texts]
    layout = form[0](["text", "answer"])
    lines = [
        layout.opening(record) + layout.ending(answer, None) for record, answer in zip(records, answers, strict=True)
    ]
    path = tmp_path_factory.getbasetemp() / f"answers{form[1]}"
    path.write_bytes(layout.header + b"".join(reversed(lines)))
    turns = [
        [{"role": "user", "content": one["text"]}, {"role": "assistant", "content": one["answer"]}] for one in records
    ]
    rows = [Conversation(messages, record=record) for messages, record in zip(turns, records, strict=True)]
    found = pair_answers(AnswerFile("file", path), rows, "the data", (), "utf-8").answers
    # An apostrophe before a formula cannot be told from the one that a table adds.
    assert [found[at].lstrip("'") for at in range(len(rows))] == [answer.lstrip("'") for answer in answers]


def test_json_answers_are_compared_by_field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    right = [{"name": f"Inn {n}", "area": "riverside"} for n in range(10)]
    rows = [{"prompt": f"Inn {n} by the river", "completion": json.dumps(one)} for n, one in enumerate(right)]
    new = [one | {"name": "?"} if n < 2 else one for n, one in enumerate(right)]
    old = [{"name": one["name"], "price": "low"} if n >= 5 else one for n, one in enumerate(right)]
    for name, answers in {"new.jsonl": new, "old.jsonl": old}.items():
        write_jsonl(Path(name), [row | {"answer": answer} for row, answer in zip(rows, answers, strict=True)])
    found = finesweep.compare(["new.jsonl", "old.jsonl"], data=rows, metrics="json_f1")
    assert [one["metrics"]["json_f1"] for one in found["sweeps"]] == [0.9, 0.75]
    (changes,) = found["changes"]
    assert (changes["by"], changes["fixed"], changes["broke"]) == ("field", 5, 2)
    parts = [tuple(part.values()) for part in changes["parts"]]
    assert parts == [("name", 10, 0, 2), ("area", 10, 5, 0), ("price", 0, 5, 0)]


def test_equal_candidates_are_seldom_called_different():
    random = np.random.default_rng(0)
    metric = METRICS["exact_match"]
    groups = list(map(str, range(60)))
    different = 0
    for _ in range(100):
        right = random.random((2, 60)) < random.beta(2, 1, 60)
        runs = [Run(own.mean(), metric.summarize(own[:, None].astype(float)), groups) for own in right]
        (lead,), _ = leads_on_rows(sorted(runs, key=lambda run: -run.score), metric, tried=2)
        different += lead.standing != "tied"
    assert different <= 5
