"""What a tracking server may know of a command."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tracking.withholding import WITHHELD, shared_metrics, shared_params, shared_settings


@pytest.mark.parametrize(
    "run",
    [
        "python train.py --lr 1e-4 --bf16 --rank=8 -n 2 {args}",
        "torchrun --nproc_per_node={devices} src/train.py --config {config} optim.lr=0.1 +trainer.fast=true",
        "accelerate launch sft.py --lr_scheduler_type cosine --out {output}",
        "python train.py --max_tokens 2500000 --context 131072 --seed 12345",
    ],
)
def test_a_command_with_nothing_to_withhold_is_shared_as_written(run):
    assert shared_settings({"command.run": run}, {}) == {"command.run": run}


@pytest.mark.parametrize(
    ("word", "shared"),
    [
        ("--data=clients.csv", f"--data={WITHHELD}"),
        ("4111111111111111", WITHHELD),
        ("--pinCode=481516", f"--pinCode={WITHHELD}"),
        ("c2VjcmV0=", WITHHELD),
        ("-phunter2", WITHHELD),
        ("{output}/acme", WITHHELD),
        ("acme.py", WITHHELD),
        ("--hub_token=1234", "--hub_token=***"),
    ],
)
def test_other_words_are_withheld(word, shared):
    assert shared_settings({"command.run": ["train.py", word]}, {}) == {"command.run": ["train.py", shared]}


def test_a_swept_value_is_shared_and_another_value_of_its_key_is_not():
    params = {"args.style": "terse", "args.merge_key": "left", "args.db": "postgres://me:hunter2@db/a"}
    assert shared_settings(params, params) == shared_params(params) == params | {"args.db": "postgres://***@db/a"}
    assert shared_settings({"args.style": "wordy"}, params) == {"args.style": WITHHELD}


def test_a_password_that_looks_like_a_flag_is_withheld():
    shared = shared_settings({"command.run": "train.py --password --hunter2 --bf16"}, {})
    assert shared == {"command.run": ["train.py", "--password", WITHHELD, "--bf16"]}


def test_swept_urls_lose_their_queries_and_still_differ():
    one, other = (shared_params({"args.data": [f"https://files.invalid/a?sig=Zq7{n}"]}) for n in (1, 2))
    assert one != other and shared_params(one) == one
    assert one["args.data"][0].startswith(f"https://files.invalid/a?{WITHHELD}") and "Zq7" not in json.dumps(one)


def test_only_objectives_and_metrics_with_common_names_are_shared():
    common = ["eval_mean_token_accuracy", "rewards/margins", "eval_ndcg@10", "eval_rougeL", "peak_memory_gib"]
    asked = ["house_style", "base_house_style", "rung_house_style"]
    metrics = dict.fromkeys([*common, *asked, "eval_f1_fraud", "eval_acme_loss", "loss_4815162", "f1_病"], 1.0)
    assert list(shared_metrics(metrics, ["house_style"])) == common + asked


def test_names_that_may_be_data_are_withheld():
    assert shared_settings({"args.weights": {"Jane Roe": 2}}, {}) == {"args.weights": WITHHELD}


TEXTS = st.builds("{}Zq7{}".format, st.text("ab1=:/ {}'", max_size=5), st.text("ab1=:/ {}'-.", max_size=5))
NAMES = st.sampled_from(["a", "name", "hub_token", "lr"])
TREES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=5)


@given(st.lists(TEXTS | TEXTS.map("--flag={}".format) | TEXTS.map("a.b={}".format), max_size=4), TREES)
def test_no_free_text_is_shared_and_sharing_again_changes_nothing(words, tree):
    shared = shared_settings({"command.run": ["python", *words], "args.any": tree}, {})
    assert "Zq7" not in json.dumps(shared)
    assert shared_settings(shared, {}) == shared
