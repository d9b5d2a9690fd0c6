import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import InputError
from orchestrator.spec.loading import read_spec
from orchestrator.spec.space import Dimension
from tests.support import ROOT

CONDITIONAL = """
  optimizer.lr:
    - {low: 1e-5, high: 3e-3, log: true, when: {optimizer.name: [adamw, adam]}}
    - {low: 1e-3, high: 0.3, log: true, when: {optimizer.name: sgd}}
  optimizer.name: [adamw, adam, sgd]
  adapter.targets: [[q_proj, v_proj], all]
  model.int8_threshold: {low: 3.0, high: 8.0, when: {model.quantization: int8}}
  model.quantization: [none, int8]
"""


def spec_of(space, rest=""):
    return read_spec(f"model.name: org/model\ndata.train: a.csv\nspace: {space}\n{rest}", ROOT / "spec.yaml")


def test_sampling_follows_conditions():
    space = spec_of(CONDITIONAL).space
    assert space.size is None
    assert list(space.sample(lambda dimension: dimension.ends[0]).items()) == [
        ("model.quantization", "none"),
        ("adapter.targets", ["q_proj", "v_proj"]),
        ("optimizer.name", "adamw"),
        ("optimizer.lr", 1e-5),
    ]
    params = space.sample(lambda dimension: dimension.ends[-1], {"adapter.targets": "mlp", "seed": 3})
    assert params == {
        "adapter.targets": "mlp",
        "seed": 3,
        "model.quantization": "int8",
        "model.int8_threshold": 8.0,
        "optimizer.name": "sgd",
        "optimizer.lr": 0.3,
    }
    assert [dimension.high for dimension in space.active(params)] == [None, 8.0, None, None, 0.3]


def test_a_fixed_length_keeps_the_other_from_being_sampled():
    assert spec_of("{train.steps: [1, 2]}").space.sample(pytest.fail, {"train.epochs": 1}) == {"train.epochs": 1}


def test_extremes():
    space = spec_of(CONDITIONAL, "search.start_with: [{adapter.rank: 64, adapter.targets: mlp}]").space
    assert space.extremes("optimizer.lr") == [1e-5, 3e-3, 1e-3, 0.3]
    assert space.extremes("model.int8_threshold") == [3.0, 8.0, 6.0]
    assert space.extremes("adapter.targets") == [["q_proj", "v_proj"], "all", "mlp"]
    assert space.extremes("adapter.rank") == [8, 64]


def test_steps_are_exact():
    space = spec_of("{adapter.dropout: {low: 0, high: 0.35, step: 0.1}}").space
    assert [point["adapter.dropout"] for point in space.grid()] == [0.0, 0.1, 0.2, 0.3]
    (dropout,) = space.dimensions
    assert dropout.high == 0.3
    assert [dropout.contains(value) for value in (0.1 * 3, 0, 0.15, 0.4, None)] == [True, True, False, False, False]
    rank = Dimension("adapter.rank", low=4, high=16, step=4, integer=True)
    assert [value for value in range(20) if rank.contains(value)] == [4, 8, 12, 16]


def test_a_huge_grid_is_counted_and_started_at_once():
    space = spec_of("{seed: {low: 0, high: 999999999}, train.steps: {low: 1, high: 1000, when: {seed: [0, 5]}}}").space
    assert space.size == 10**9 - 2 + 2000
    assert next(space.grid()) == {"seed": 0, "train.steps": 1}


def test_trials_that_share_a_base_follow_each_other():
    space = spec_of("{seed: [0, 1], adapter.rank: [4, 8], model.quantization: [none, nf4], model.name: [a, b]}").space
    assert [tuple(point.values()) for point in space.grid()] == [
        *itertools.product("ab", ("none", "nf4"), (4, 8), (0, 1))
    ]


@pytest.mark.parametrize(
    ("space", "search", "count"),
    [
        ("{}", "{trials: 5}", 1),
        ("{}", "{start_with: [{seed: 1}, {seed: 2}]}", 3),
        ("{seed: [1, 2, 3]}", "{}", 20),
        ("{seed: [1, 2, 3]}", "{trials: 7}", 7),
        ("{seed: [1, 2, 3, 3]}", "{sampler: grid}", 3),
        ("{seed: [1, 2, 3]}", "{sampler: grid, trials: 2}", 2),
        ("{seed: [1, 2, 3]}", "{sampler: grid, trials: 9, start_with: [{seed: 2}, {seed: 4}]}", 4),
        ("{seed: [1, 2], adapter.rank: [4, 8]}", "{sampler: grid, start_with: [{seed: 2}, {train.steps: 1}]}", 5),
    ],
)
def test_trial_count(space, search, count):
    assert spec_of(space, f"search: {search}").trial_count == count


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{adapter.rank: []}", "choices is empty"),
        ("{adapter.rank: 8}", "must be a list of choices"),
        ("{adapter.rank: [0, 4]}", "above 0"),
        ("{adapter.rank: {low: 8, high: 4}}", "range is empty"),
        ("{adapter.rank: {low: 1.5, high: 4}}", "low: must be a whole number"),
        ("{adapter.rank: {min: 1, high: 4}}", "did you mean low"),
        ("{adapter.rank: {low: 1}}", "needs low and high"),
        ("{adapter.rank: {low: 1, high: 4, step: 8}}", "larger than the range"),
        ("{adapter.rank: {low: 1, high: 4, step: 0}}", "step: must be a whole number .above 0"),
        ("{adapter.rank: {low: 2, high: 8, step: 2, log: true}}", "log or step"),
        ("{adapter.dropout: {low: 0, high: 1}}", "high: must be a number .at least 0 and below 1"),
        ("{adapter.dropout: {low: 0, high: 0.5, log: true}}", "needs low above 0"),
        ("{adapter.method: {low: 0, high: 1}}", "has no range"),
        ("{adapter.targets: [q_proj, v_proj]}", "a list of its own"),
        ("{adapter.rnk: [4]}", "did you mean adapter.rank"),
        ("{data.eval: [0.1, 0.2]}", "changes what the trials are scored on"),
        ("{generation.max_new_tokens: [1, 2]}", "cannot differ"),
        ("{limits.memory: [1GiB]}", "cannot differ"),
        ("{model.revision: [a, b]}", "cannot differ"),
        ("{train.steps: [1], train.epochs: [1]}", "cannot be swept together"),
        ("{seed: [{choices: [1]}, {choices: [2], when: {adapter.rank: 8}}]}", "overlaps"),
        ("{seed: {choices: [1], when: {seed: 1}}}", "cycle"),
        ("{seed: {choices: [1], when: {adapter.rank: 4}}, adapter.rank: {choices: [4], when: {seed: 1}}}", "cycle"),
        ("{seed: {choices: [1], when: {adapter.rank: 4}}}", "never 4: it is not swept, and is 8"),
        ("{seed: {choices: [1], when: {adapter.rank: [4, 61]}}, adapter.rank: [4, 16]}", "never 61"),
        ("{seed: {choices: [1], when: {optimizer.lr: 0.5}}, optimizer.lr: {low: 0.1, high: 1}}", "continuous"),
        ("{optimizer.lr: {low: 0.1, high: 1}}\nsearch.sampler: grid", "line 3: space.optimizer.lr: a grid cannot"),
    ],
)
def test_refusals(space, message):
    with pytest.raises(InputError, match=message):
        spec_of(space)


FIXED = {"seed": 0, "adapter.rank": 8, "train.batch_size": 8, "adapter.prefix_len": 16}


@st.composite
def spaces(draw):
    """Cases for each key, with conditions on the keys before it."""
    space = {}
    values = st.lists(st.sampled_from([1, 2, 8, 16]), min_size=1, max_size=3, unique=True)
    for key in draw(st.permutations(list(FIXED))):
        space[key] = [{"choices": draw(values)}]
        if others := [other for other in space if other != key and draw(st.booleans())]:
            named = {other: draw(st.permutations(space[other][0]["choices"])) for other in others}
            space[key][0]["when"] = {other: choices[:1] for other, choices in named.items()}
            if (rest := named[others[0]][1:]) and draw(st.booleans()):
                space[key].append({"choices": draw(values), "when": {others[0]: rest}})
    return space


@given(spaces())
def test_the_grid_is_every_consistent_point_once(written):
    def consistent(point):
        seen = FIXED | point
        for key, cases in written.items():
            live = [case for case in cases if all(seen[k] in named for k, named in case.get("when", {}).items())]
            if point.get(key) not in (live[0]["choices"] if live else [None]):
                return False
        return True

    everything = itertools.product([None, 1, 2, 8, 16], repeat=len(FIXED))
    points = [{key: value for key, value in zip(FIXED, values, strict=True) if value} for values in everything]
    expected = list(filter(consistent, points))
    space = spec_of(json.dumps(dict(reversed(written.items())))).space
    grid = list(space.grid())
    assert space.size == len(grid) == len(expected)
    assert all(point in grid for point in expected)
    for partial in points[::37]:
        assert space.on_grid(partial) == any(partial.items() <= point.items() for point in expected)
    for key in FIXED:
        assert {(FIXED | point)[key] for point in grid} <= set(space.extremes(key))
