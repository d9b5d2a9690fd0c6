import re

import jsonschema
import pytest
import yaml

from orchestrator.spec.loading import read_spec
from orchestrator.spec.reference import generated, json_schema
from tests.support import ROOT

BASE = {"model": {"name": "org/model"}, "data": {"train": "a.csv"}}


def test_the_generated_files_are_fresh():
    for name, text in generated().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "run: python -m orchestrator.spec.reference"


def test_the_pages_examples_pass_the_schema_and_the_loader():
    jsonschema.Draft7Validator.check_schema(json_schema())
    examples = re.findall(r"```yaml\n(.*?)```", generated()["spec.md"], re.DOTALL)
    assert examples
    for example in examples:
        tree = BASE | yaml.safe_load(example)
        jsonschema.validate(tree, json_schema())
        read_spec(yaml.safe_dump(tree), ROOT / "spec.yaml")


@pytest.mark.parametrize(
    "wrong",
    [
        {"adapter": {"rnak": 4}},
        {"adapter": {"rank": 0}},
        {"data": {}},
        {"space": {"data.seed": [1]}},
        {"space": {"adapter.rank": {"low": 1}}},
        {"space": {"optimizer.name": ["lion"]}},
        {"search": {"start_with": [{"adapter.rank": "x"}]}},
    ],
)
def test_the_schema_rejects(wrong):
    assert not jsonschema.Draft7Validator(json_schema()).is_valid(BASE | wrong)
