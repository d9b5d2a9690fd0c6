import re
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.failures.logs.settings import Settings
from engine.failures.messages import SIGNATURES
from engine.failures.modes import Failure, Finding, Mode
from engine.failures.remedies import advise, remedy_for, with_other_learning_rate
from tests.engine.plain import BASE

HALF = {"model.precision": "fp16", "adapter.precision": "model"}
CHOICES = {
    "model.precision": ["fp32", "bf16", "fp16"],
    "model.quantization": ["none", "int8", "nf4"],
    "adapter.precision": ["fp32", "model"],
    "adapter.targets": ["all", ["q_proj"]],
    "adapter.alpha": [None, 512],
    "optimizer.name": ["adamw", "sgd", "adamw_8bit"],
    "optimizer.lr": [1e-4, 0.3],
    "optimizer.eps": [0, 1e-8, 1e-3],
    "optimizer.warmup": [0, 0.1],
    "optimizer.max_grad_norm": [0, 1],
    "execution.checkpointing": ["auto", "none", "recompute", "offload"],
    "execution.compile": ["none", "full"],
    "limits.trial_time": [None, "1m"],
}


def remedy(mode, values, evidence=""):
    return remedy_for(Finding(mode, evidence), BASE.with_values(values))


def named(text):
    return re.findall(r"`(\w+\.\w+)(?:: ([^`]+))?`", text)


def test_adam_in_fp16_names_eps_and_fp32_adapters():
    assert remedy("nonfinite", HALF) == (
        "Raise `optimizer.eps` to 1e-4 or more (now 1e-08, too small for fp16), "
        "or set `adapter.precision: fp32` (now model)."
    )


@pytest.mark.parametrize("change", [{"optimizer.name": "sgd"}, {"optimizer.eps": 1e-3}, {"adapter.precision": "fp32"}])
def test_eps_is_not_blamed_where_it_cannot_be_the_cause(change):
    assert "optimizer.eps" not in remedy("nonfinite", HALF | change)


@pytest.mark.parametrize(
    ("mode", "values", "evidence", "expected"),
    [
        ("divergence", {"optimizer.lr": 0.3}, "", "Lower `optimizer.lr` (now 0.3) to 0.03"),
        ("nonfinite", {"optimizer.lr": 5, "model.precision": "fp16"}, "", "Lower `optimizer.lr` (now 5)"),
        ("dtype_mismatch", {"model.quantization": "int8"}, "", "`model.int8_threshold` (now 6)"),
        ("unsupported", {"model.precision": "bf16"}, "BFloat16 is not supported", "fp16 or fp32 (now bf16)"),
    ],
)
def test_the_remedy_quotes_the_setting_at_fault(mode, values, evidence, expected):
    assert expected in remedy(mode, values, evidence)


@given(st.fixed_dictionaries({key: st.sampled_from(values) for key, values in CHOICES.items()}))
def test_a_trial_is_never_told_to_set_what_it_has(values):
    config = BASE.with_values(values)
    settings = config.flat()
    for mode in get_args(Mode):
        for key, value in named(remedy_for(Finding(mode, ""), config)):
            assert value not in (str(settings[key]), str(settings[key]).removesuffix(".0"))


def test_general_advice_names_real_keys():
    texts = [remedy_for(Finding(mode, ""), None) for mode in get_args(Mode)]
    assert all(texts)
    texts += [signature.remedy for signature in SIGNATURES]
    assert {key for text in texts for key, _ in named(text)} <= BASE.flat().keys()


def test_a_findings_own_remedy_is_kept():
    assert remedy_for(Finding("crash", "", "Enlarge /dev/shm."), BASE) == "Enlarge /dev/shm."


@pytest.mark.parametrize("mode", get_args(Mode))
@pytest.mark.parametrize("own", ["", "Enlarge /dev/shm."])
def test_an_absurd_learning_rate_is_named_first_whatever_the_mode(mode, own):
    config = BASE.with_values(HALF | {"optimizer.lr": 1000})
    text = remedy_for(Finding(mode, "", own), config)
    assert text.startswith("Lower `optimizer.lr` (now 1000) to 0.0002 or so")
    failure = Failure(mode=mode, phase="train", step=3, evidence="", remedy=text)
    assert [with_other_learning_rate(failure, config, to) for to in (None, 100)] == [text, text]
    assert with_other_learning_rate(failure, config, 0.003) == text.replace("0.0002", "0.003")

    settings = Settings(own_words=True)
    settings.add("--lr 1e3")
    text = advise(Finding(mode, "", own), settings)
    assert text.startswith("Lower the learning rate (`lr`, now 1000)")
    assert advise(Finding(mode, "", text), settings) == text


def test_other_advice_follows_only_where_the_learning_rate_may_not_explain_the_failure():
    assert "adapter.method" not in remedy("no_gradient", {"optimizer.lr": 1000})
    assert remedy("disk_full", {"optimizer.lr": 1000}).endswith(remedy("disk_full", {}))
    assert remedy("no_gradient", {"optimizer.lr": 0.5}).startswith("Lower `optimizer.lr` (now 0.5)")
    assert "optimizer.lr" not in remedy("no_gradient", {"optimizer.lr": 1, "optimizer.name": "sgd"})
