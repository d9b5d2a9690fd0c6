"""The held-out records do not depend on the words around them."""

import pytest

from engine.config import DataConfig, FileSource
from engine.data.conversation import read_conversations
from engine.data.split import SplitRules, prepare
from engine.data.wording import Wording
from tests.support import write_jsonl


@pytest.fixture
def held_out(tmp_path):
    rows = [{"prompt": f"Topic {n // 3}", "detail": f"part {n % 3}", "completion": str(n)} for n in range(90)]
    path = str(write_jsonl(tmp_path / "rows.jsonl", rows))

    def answers(split=None, source=None, **templates):
        if "prompt" in templates:
            templates["response"] = "{completion}"
        config = DataConfig(train=FileSource(path=path, **source or {}), eval=0.2, **templates)
        found = prepare(config, tmp_path / "cache", split=split)
        return [int(one.messages[-1]["content"]) for one in read_conversations(found.eval)]

    return answers


def test_every_wording_of_the_same_columns_holds_out_the_same_records(held_out):
    plain = held_out()
    assert len(plain) == 18
    assert held_out(prompt="Answer {{this}}: {prompt}\n") == plain
    assert held_out(prompt="{prompt}? I repeat: {prompt}", system="Be brief.") == plain
    assert held_out(system="Be kind.") == plain
    assert held_out(source={"prompt": "Q: {prompt}", "response": "{completion}", "system": "Hm."}) == plain
    assert held_out(prompt="{detail} of {prompt}") == held_out(prompt="{prompt}, {detail}")


def test_an_earlier_release_split_by_the_text_as_written(held_out):
    as_written = SplitRules(wordings=())
    assert held_out(as_written) == held_out()
    assert held_out(as_written, prompt="Q: {prompt}") != held_out()


def test_wordings_of_different_columns_share_a_split_in_which_neither_repeats_a_prompt(held_out):
    fine, coarse = "{prompt}: {detail}", "About {prompt}"
    split = SplitRules(wordings=(Wording(fine).bare, Wording(coarse).bare))
    found = held_out(split, prompt=fine)
    assert found == held_out(split, prompt=coarse)
    assert len(found) == 18 and len({n // 3 for n in found}) == 6
