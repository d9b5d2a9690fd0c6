"""What an earlier adapter was trained on is never held out."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.config import DataConfig
from engine.data.conversation import read_conversations
from engine.data.seen import Seen
from engine.data.split import SplitRules, prepare
from engine.errors import InputError
from tests.support import write_jsonl


def rows(numbers):
    return [{"question": f"q{n}", "answer": str(n), "shop": n // 4} for n in numbers]


def split(folder, records, start=None, **options):
    config = DataConfig(train=str(write_jsonl(folder / "rows.jsonl", records)), **options)
    return prepare(config, folder / "cache", split=SplitRules(never_held_out=start or Seen()))


def answers(path):
    return {int(conversation.messages[-1]["content"]) for conversation in read_conversations(path)}


@settings(max_examples=25)
@given(
    st.integers(0, 40),
    st.integers(0, 9),
    st.sampled_from([None, "Be brief."]),
    st.sampled_from([None, "Q: {question}"]),
)
def test_a_share_holds_out_nothing_that_was_seen(tmp_path_factory, added, seed, system, prompt):
    folder = tmp_path_factory.getbasetemp()
    first = split(folder, rows(range(40)))
    grown = rows(reversed(range(40 + added)))
    second = split(folder, grown, Seen.of(first.training), seed=seed, system=system, prompt=prompt)
    assert not answers(second.eval) & answers(first.train)
    assert (second.eval_count, second.train_count + second.eval_count) == (round(len(grown) / 10), len(grown))


def test_the_same_data_is_split_as_before_unless_all_of_it_was_seen(tmp_path):
    first = split(tmp_path, rows(range(40)))
    assert split(tmp_path, rows(range(40)), Seen.of(first.training)).digest == first.digest
    everything = Seen.of(first.training) | Seen.of(first.held_out)
    with pytest.raises(InputError, match="was trained on all of it"):
        split(tmp_path, rows(range(40)), everything)


def test_a_respelled_prompt_or_a_group_counts_as_seen_and_a_cell_of_another_column_does_not(tmp_path):
    seen = Seen.of(split(tmp_path, rows([0, 4]), eval="none", group_by="shop").training)
    later = [{"question": " Q0", "answer": "7", "shop": 9}, *rows([5, 8])]
    by_shop = split(tmp_path, later, eval="none", group_by="shop")
    assert seen.among(by_shop.training).tolist() == [True, True, False]
    by_town = split(tmp_path, [{"question": "new", "answer": "1", "town": 0}], eval="none", group_by="town")
    assert not seen.among(by_town.training).any()


@pytest.mark.parametrize("before", [2, 30])
def test_a_greeting_is_not_a_prompt(tmp_path, before):
    def chats(count):
        return [{"conversations": [["Hello", "Hi"], [f"q{n}", str(n)]]} for n in range(count)]

    seen = Seen.of(split(tmp_path, [*chats(before), *rows(range(100, 110))], eval="none").training)
    assert np.flatnonzero(seen.among(split(tmp_path, chats(60), eval="none").training)).tolist() == list(range(before))
