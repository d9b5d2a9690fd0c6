"""YAML that is valid, and not what was meant."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.spec.loading import load_spec, read_spec
from tests.support import ROOT


def notices(tmp_path, text, overrides=()):
    return read_spec(f"model.name: a/b\ndata.train: d.csv\n{text}\n", tmp_path / "s.yaml", overrides).notices


@pytest.mark.parametrize(
    ("key", "written", "read"),
    [
        ("optimizer.weight_decay", "[0,05, 0,1]", "4 of them: 0, 05, 0, 1"),
        ("optimizer.weight_decay", "[0,05]", "2 of them"),
        ("optimizer.weight_decay", "[0,1]", "2 of them"),
        ("optimizer.weight_decay", "[0,01,0,1]", "4 of them"),
        ("train.steps", "[1,500, 2,250]", "4 of them: 1, 500, 2, 250"),
        ("train.steps", "{choices: [1,500]}", "2 of them"),
        ("train.steps", "[500, 1,500]", "3 of them"),
        ("optimizer.lr", "[2,5e-4]", "2 of them"),
    ],
)
def test_a_comma_inside_a_number_is_noticed(tmp_path, key, written, read):
    (in_file,) = notices(tmp_path, f"space:\n  {key}: {written}")
    (on_the_line,) = notices(tmp_path, "", [f"space.{key}={written}"])
    assert "line 4" in in_file
    assert read in in_file
    assert read in on_the_line


@pytest.mark.parametrize("written", ["[8,16,32]", "[128,256,512]", "[64,128]", "[4,8]", "[ 8,\n    16, ]"])
def test_a_tight_list_is_not(tmp_path, written):
    assert not notices(tmp_path, f"space:\n  adapter.rank: {written}")


@given(values=st.lists(st.floats(1e-9, 1e3) | st.integers(1, 10**6), min_size=1, max_size=5))
def test_no_list_of_spaced_numbers_is(tmp_path_factory, values):
    assert not notices(tmp_path_factory.getbasetemp(), f"space.optimizer.lr: {values}")


@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("prompt: style #2 of {x}", "'style'"),
        ("prompt: item # of {x}", "'item'"),
        ("prompt: style  #2 of {x}", "'style'"),
        ("prompt: q\n  system: # Rules", "''"),
        ("prompt: 'style #2 of {x}' # as they ask", None),
        ("prompt: style#2 of {x}", None),
        ("prompt: About {x}   # {x} is the topic", None),
        ("prompt: q\n  cutoff_len: 64 # short", None),
    ],
)
def test_text_that_a_comment_cuts_short_is_noticed(tmp_path, line, read):
    found = notices(tmp_path, f"data:\n  response: r\n  {line}")
    assert [f"is read as {read}" in notice for notice in found] == [True] * bool(read)


def test_our_own_specs_get_no_notice():
    specs = [path for path in (ROOT / "experiments").rglob("*.yaml") if path.name != "llamafactory-train.yaml"]
    assert not [notice for path in specs for notice in load_spec(path).notices]
