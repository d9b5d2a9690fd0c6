"""Which examples are the same, and which files are never trained on."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import DataConfig
from engine.data.conversation import read_conversations
from engine.data.split import prepare
from engine.errors import InputError
from tests.support import write_jsonl

SPELLINGS = ("order {} late", "Order {} LATE", " order  {}\tlate ")


def answers(path):
    return [int(conversation.messages[-1]["content"]) for conversation in read_conversations(path)]


def split(folder, rows, **settings):
    return prepare(DataConfig(train=str(write_jsonl(folder / "rows.jsonl", rows)), **settings), folder / "cache")


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(SPELLINGS)), max_size=40), st.integers(0, 99))
def test_prompts_that_differ_in_case_or_spacing_stay_on_one_side(tmp_path_factory, prompts, seed):
    prompts = [*prompts, (0, SPELLINGS[0]), (1, SPELLINGS[1])]
    rows = [{"question": spelling.format(number), "answer": str(number)} for number, spelling in prompts]
    data = split(tmp_path_factory.getbasetemp(), rows, eval=0.3, seed=seed)
    assert data.train_count + data.eval_count == len(rows)
    assert not set(answers(data.train)) & set(answers(data.eval))


def test_data_without_such_prompts_is_split_as_in_earlier_releases(tmp_path):
    data = split(tmp_path, [{"question": f"q{n // 2}", "answer": str(n)} for n in range(40)])
    assert answers(data.eval) == [6, 7, 24, 25]


def test_a_prompt_keeps_its_groups_together(tmp_path):
    # Shops 2k and 2k + 1 have one question in common.
    rows = [{"question": f"q{n}" if n % 2 else f"both {n // 4}", "answer": str(n), "shop": n // 2} for n in range(200)]
    data = split(tmp_path, rows, group_by="shop")
    assert (data.eval_count, data.notices) == (20, [])
    assert not {n // 4 for n in answers(data.train)} & {n // 4 for n in answers(data.eval)}


def test_a_prompt_that_links_all_groups_leaves_the_split_to_them(tmp_path):
    rows = [{"question": f"q{n}" if n % 2 else "Hello", "answer": str(n), "shop": n // 2} for n in range(200)]
    data = split(tmp_path, rows, group_by="shop")
    assert not {n // 2 for n in answers(data.train)} & {n // 2 for n in answers(data.eval)}
    assert "the prompt of 10 of 20 examples is also trained on" in data.notices[0]


@pytest.mark.parametrize("train", ["all", "all/*.jsonl", "**/*.jsonl"])
def test_a_folder_or_glob_leaves_out_the_files_that_are_scored(tmp_path, train):
    folder = tmp_path / "data" / "all"
    for name, numbers in {"train": range(10), "dev": range(10, 14), "test": range(14, 18)}.items():
        write_jsonl(folder / f"{name}.jsonl", ({"question": f"q{n}", "answer": str(n)} for n in numbers))
    copy = shutil.copy(folder / "test.jsonl", tmp_path / "elsewhere.jsonl")
    config = DataConfig(train=str(folder.parent / train), eval=str(folder / "dev.jsonl"), test=str(copy))
    data = prepare(config, tmp_path / "cache")
    assert answers(data.train) == list(range(10))
    assert data.notices == [
        f"Not trained on: {folder / 'dev.jsonl'}, since data.eval names it",
        f"Not trained on: {folder / 'test.jsonl'}, since data.test names it",
    ]
    with pytest.raises(InputError, match="no file is left to train on"):
        prepare(config.model_copy(update={"eval": str(folder)}), tmp_path / "cache")
