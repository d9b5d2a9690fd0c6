"""What is masked in the store."""

import json

import pytest

from finesweep import load_spec
from orchestrator.spec.secrets import as_recorded, holds_secret, secrets_of, without_secrets


@pytest.mark.parametrize(
    "name",
    [
        "--authToken",
        "--gemini_key",
        "openaiApiKey",
        "HFToken",
        "apikey",
        "dbPassword",
        "api_key_2",
        "backend_token",
        "acme-key",
        "MY_KEY",
    ],
)
def test_names_of_secrets(name):
    assert holds_secret(name, "abcdef")


@pytest.mark.parametrize(
    "name",
    [
        "eos_token",
        "padToken",
        "--max_tokens",
        "tokenizer",
        "input_key",
        "data.prompt_key",
        "monkey",
        "PWD",
        "keys",
        "author",
    ],
)
def test_names_of_settings(name):
    assert not holds_secret(name, "abcdef")


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --verbose --authToken hidden --lr 1",
        "https://data.example/rows?page=1&accessToken=hidden",
        "opts=api_key=hidden,lr=1",
        '{"clientSecret": "hidden", "lr": 1}',
        "Authorization: Bearer hidden-12345",
    ],
)
def test_a_secret_inside_a_word_is_masked(text):
    spec = load_spec({"command": {"run": ["sh", "-c", text, "{args}"]}, "args": {"extra": text}})
    recorded = as_recorded(spec)
    assert "hidden" not in json.dumps(recorded.flat()) and as_recorded(recorded) == recorded
    assert "hidden" not in without_secrets(text, known=secrets_of(spec))


def test_a_key_that_is_swept_or_a_number_is_a_setting():
    spec = load_spec({"command": {"run": "go {args}"}, "args": {"merge_key": "left", "top_key": 3}})
    assert as_recorded(spec).args == {"merge_key": "***", "top_key": 3}
    assert as_recorded(spec, swept=["args.merge_key"]).args == spec.args


@pytest.mark.parametrize(
    ("value", "printed", "kept"),
    [
        ("1", "step 1 of 10", "step 1 of 10"),
        ("cpu", "on cpu", "on cpu"),
        ("0,1,2", "GPUs 0,1,2", "GPUs 0,1,2"),
        ("error", "an error", "an error"),
        ("acme", "acme, acme_db and acmeist", "***, ***_db and acmeist"),
        ("warehouse-7", "at xwarehouse-7/a", "at x***/a"),
        ("warehouse-17.internal", "cannot reach warehouse-1", "cannot reach ***"),
        ("first-line-1\nsecond-line-2", "second-line-2", "***"),
        ("back\\slashed", repr("back\\slashed"), "'***'"),
        ("warehouse-{seed}", "at warehouse-3.", "at ***3."),
    ],
)
def test_the_environment_is_masked_without_mangling_the_log(value, printed, kept):
    spec = load_spec({"command": {"run": "go", "env": {"PLACE": value}}})
    assert without_secrets(printed, known=secrets_of(spec)) == kept
