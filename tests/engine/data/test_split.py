import hashlib
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import DataConfig
from engine.data.conversation import read_conversations
from engine.data.split import prepare
from engine.errors import InputError


def write(path, prompts, start=""):
    """Each answer is the row's number."""
    rows = (json.dumps({"question": f"é{prompt}", "answer": str(row)}) for row, prompt in enumerate(prompts))
    path.write_text(start + "\n".join(rows), encoding="utf-8")
    return str(path)


def rows(path):
    return [int(record.messages[-1]["content"]) for record in read_conversations(path)]


@pytest.fixture
def split(tmp_path):
    def split(prompts, progress=None, **settings):
        config = DataConfig(train=write(tmp_path / "train.jsonl", prompts), **settings)
        return prepare(config, tmp_path / "cache", progress)

    return split


@given(st.lists(st.integers(0, 9), max_size=40), st.floats(0.001, 0.999), st.integers(0, 2**70))
def test_a_share_loses_nothing_and_keeps_equal_prompts_together(tmp_path_factory, prompts, share, seed):
    prompts, folder = [*prompts, 0, 1], tmp_path_factory.getbasetemp()
    data = prepare(DataConfig(train=write(folder / "any.jsonl", prompts), eval=share, seed=seed), folder / "split")
    train, held_out = rows(data.train), rows(data.eval)
    assert (data.train_count, data.eval_count) == (len(train), len(held_out))
    assert train and held_out
    assert sorted(train + held_out) == list(range(len(prompts)))
    assert not {prompts[row] for row in train} & {prompts[row] for row in held_out}


def test_the_seed_decides_the_split(split):
    first, second = split(range(100)), split(range(100), seed=1)
    assert (first.train_count, first.eval_count, first.notices) == (90, 10, [])
    assert rows(first.eval) != rows(second.eval)


def test_a_share_is_capped(split):
    data = split(range(3000))
    assert (data.train_count, data.eval_count) == (2744, 256)
    assert "capped at 256" in data.notices[0]
    for most, count in ((20, 20), (1000, 300)):
        data = split(range(3000), max_eval_examples=most)
        assert (data.train_count, data.eval_count, data.notices) == (3000 - count, count, [])


def test_a_prompt_with_more_examples_than_the_cap(split):
    data = split([0] * 10 + [1] * 10, max_eval_examples=3)
    assert (data.train_count, data.eval_count) == (10, 3)
    assert "Left out 7 examples" in data.notices[0]


@pytest.mark.parametrize(("prompts", "cause"), [([0], "only one example"), ([0] * 3, "all 3 examples have one prompt")])
def test_too_little_to_split(split, tmp_path, prompts, cause):
    with pytest.raises(InputError, match=cause):
        split(prompts)
    assert not list((tmp_path / "cache").iterdir())
    data = split(prompts, eval="none")
    assert (data.train_count, data.eval_count, data.eval) == (len(prompts), 0, None)


def test_samples_are_nested_in_file_order_and_leave_the_held_out_set_alone(split):
    whole, small, large = (split(range(100), max_train_examples=most) for most in (None, 10, 30))
    assert whole.eval_digest == small.eval_digest == large.eval_digest
    assert set(rows(small.train)) < set(rows(large.train)) < set(rows(whole.train))
    assert rows(small.train) == sorted(rows(small.train)) != rows(whole.train)[:10]
    assert small.train_count == 10


def test_a_given_eval_file(split, tmp_path):
    dev, seen = write(tmp_path / "dev.jsonl", range(1498, 1900)), []
    data = split(range(1500), seen.append, eval=dev)
    assert (data.train_count, data.eval_count, seen) == (1500, 402, [1000, 1500, 1902])
    assert "2 of 402 examples" in data.notices[0]
    assert split(range(1500), eval=dev, max_eval_examples=7).eval_count == 7


def test_digests_cover_content_only(split, tmp_path):
    data = split(range(30))
    moved = prepare(DataConfig(train=write(tmp_path / "bom.json", range(30), start="\ufeff")), tmp_path / "other")
    assert data.digest == moved.digest != split(range(31)).digest
    assert data.train_digest == hashlib.sha256(data.train.read_bytes()).hexdigest()
    assert data.eval_digest == hashlib.sha256(data.eval.read_bytes()).hexdigest()


def test_the_cache_follows_content_and_settings(split):
    def is_read(prompts, **settings):
        seen = []
        split(prompts, seen.append, **settings)
        return bool(seen)

    assert is_read("abc")
    assert not is_read("abc", cutoff_len=64)
    assert is_read("abd")
    for setting in ({"prompt": "Q: {question}"}, {"system": "s"}, {"eval": 0.5}, {"seed": 1}, {"encoding": "cp1252"}):
        assert is_read("abc", **setting)


def test_a_damaged_or_moved_cache(split, tmp_path):
    data = split(range(10))
    data.train.write_text("")
    assert len(rows(split(range(10)).train)) == 9
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    assert prepare(DataConfig(train=str(tmp_path / "train.jsonl")), moved).train == moved / data.train.name


def test_a_file_that_changes_while_it_is_read(split, tmp_path):
    with pytest.raises(InputError, match="changed while"):
        split(range(10), lambda _: write(tmp_path / "train.jsonl", range(11)))


def test_skipped_rows_are_reported_from_the_cache_too(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question,answer\na,1\nb,\nc,3\n")
    for _ in range(2):
        data = prepare(DataConfig(train=str(path)), tmp_path / "cache")
        assert data.skipped == {"no answer to train on": 1}
        assert data.notices == [f"Skipped 1 row: no answer to train on (first at {path}, line 3)"]


def test_writers_side_by_side(tmp_path):
    config = DataConfig(train=write(tmp_path / "a.jsonl", range(1000)))
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(prepare, [config] * 3, [tmp_path / "cache"] * 3)
    assert others == [first, first]
    assert len(rows(first.train)) == 900
    assert len(list((tmp_path / "cache").iterdir())) == 5  # a manifest, and each half with its origins


def test_memory_does_not_follow_the_size_of_the_file(split, tmp_path):
    split(range(10))  # Imports are not the subject.
    config = DataConfig(train=write(tmp_path / "big.jsonl", (f"{row} {'a' * 5000}" for row in range(2000))))
    tracemalloc.start()
    try:
        prepare(config, tmp_path / "cache")
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture
def split_rows(tmp_path):
    def split_rows(records, keep_bad=False, **settings):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
        return prepare(DataConfig(train=str(tmp_path / "rows.jsonl"), **settings), tmp_path / "cache", None, keep_bad)

    return split_rows


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


@pytest.mark.parametrize("greetings", [["Hi"], ["Hi", "Hello"]])
def test_a_shared_greeting_does_not_join_conversations(split_rows, greetings):
    records = [chat(greetings[n // 2 % len(greetings)], "Yes?", f"Order {n // 2}?", f"Sent {n}.") for n in range(40)]
    data = split_rows(records)
    train, held_out = ({one.messages[2]["content"] for one in read_conversations(p)} for p in (data.train, data.eval))
    assert (data.train_count, data.eval_count, train & held_out) == (36, 4, set())


def test_a_question_that_a_few_conversations_open_with_keeps_them_together(split_rows):
    data = split_rows([chat(f"Question {n // 3}", "Yes?", f"More {n}", str(n)) for n in range(30)])
    assert len({one.messages[0]["content"] for one in read_conversations(data.eval)}) == 1


def test_group_by(split_rows):
    records = [{"question": f"q{n}", "answer": str(n), "Customer ID": n % 10} for n in range(60)]
    data = split_rows(records, group_by="customer id", eval=0.2)
    assert not {n % 10 for n in rows(data.train)} & {n % 10 for n in rows(data.eval)}
    assert (data.eval_count, data.notices) == (12, [])
    assert "group" not in data.train.read_text()
    with pytest.raises(InputError, match="Did you mean 'Customer ID'"):
        split_rows(records, group_by="customer")
    with pytest.raises(InputError, match="all 6 examples have one 'Customer ID'"):
        split_rows(records[::10], group_by="Customer ID")


def test_answers_that_are_also_trained_on_are_told_unless_they_are_labels(split_rows):
    def notices(answer):
        return split_rows({"question": f"q{n}", "answer": answer.format(n % 10)} for n in range(100)).notices

    assert "Most held-out answers (10 of 10 examples)" in notices("You will find that on page {} of the guide.")[0]
    assert notices("class {}") == []


def test_answers_marked_bad_are_kept_only_on_request(split_rows):
    records = [{"question": f"q{n // 2}", "answer": str(n), "label": n % 2 == 0} for n in range(40)]
    supervised, both = split_rows(records), split_rows(records, keep_bad=True)
    assert (supervised.train_kinds, sum(supervised.skipped.values())) == ({"good": 18, "bad": 0, "pair": 0}, 20)
    assert both.train_kinds == {"good": 18, "bad": 18, "pair": 0}
    assert sorted(record.bad for record in read_conversations(both.eval, True)) == [False, False, True, True]
    assert [n % 2 for n in rows(both.train)] == [0] * 18
