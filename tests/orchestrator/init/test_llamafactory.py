import contextlib
import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data.sources import read_sources
from engine.errors import InputError
from finesweep.cli.preparing import init
from orchestrator.init.script import commands_of
from orchestrator.spec.loading import load_spec, read_spec
from tests.support import SHARED, needs_shared

INFO = {
    "plain": {"file_name": "plain.json"},
    "renamed": {"file_name": "plain.json", "columns": {"prompt": "input", "response": "output", "system": "system"}},
    "chat": {
        "file_name": "chat.json",
        "formatting": "sharegpt",
        "columns": {"messages": "turns"},
        "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "guest", "assistant_tag": "host"},
    },
    "remote": {"hf_hub_url": "org/set", "subset": "en", "split": "test"},
    "pairs": {"file_name": "plain.json", "ranking": True},
    "ranked": {
        "file_name": "ranked.json",
        "formatting": "sharegpt",
        "ranking": True,
        "columns": {"messages": "turns", "chosen": "chosen", "rejected": "rejected"},
    },
    "ranked_text": {
        "file_name": "rated.json",
        "ranking": True,
        "columns": {"prompt": "q", "chosen": "a", "rejected": "b"},
    },
    "rated": {"file_name": "rated.json", "columns": {"prompt": "q", "response": "b", "kto_tag": "ok"}},
    "broken": {"file_name": ["a"]},
}
BASE = "model_name_or_path: org/model\ndataset: plain\n"


@pytest.fixture
def convert(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "examples").mkdir()
    for name, content in {
        "dataset_info": INFO,
        "plain": [{"instruction": "Add", "input": "1+1", "output": "2", "system": "Be brief", "history": [["a", "b"]]}],
        "ranked": [
            {
                "turns": [{"from": "human", "value": "Hi"}],
                "chosen": {"from": "gpt", "value": "Hello"},
                "rejected": {"from": "gpt", "value": "Go"},
            }
        ],
        "rated": [{"q": "Hi", "a": "Hello", "b": "Go", "ok": False}],
        "chat": [{"turns": [{"who": "guest", "said": "Hi"}, {"who": "host", "said": "Hello"}]}],
    }.items():
        (tmp_path / "data" / f"{name}.json").write_text(json.dumps(content))

    def run(text, name="train.yaml", **options):
        (tmp_path / "examples" / name).write_bytes(text.encode())
        init(tmp_path / "spec.yaml", from_llamafactory=tmp_path / "examples" / name, force=True, **options)
        return load_spec(tmp_path / "spec.yaml")

    return run


def has(spec, expected):
    assert {key: spec.flat()[key] for key in expected} == expected


def test_a_training_yaml(convert, tmp_path, capsys):
    text = BASE + (
        "stage: sft\nfinetuning_type: lora\nlora_target: q_proj, v_proj\nlora_rank: 16\nlora_alpha: 8\nuse_dora: true\n"
        "quantization_bit: 4\nbf16: true\nlearning_rate: 1e-4\nmax_steps: 200\nnum_train_epochs: 3\nwarmup_steps: 20\n"
        "per_device_train_batch_size: 2\ngradient_accumulation_steps: 8\nlr_scheduler_type: cosine\nval_size: 0.05\n"
        "optim: adamw_bnb_8bit\neval_steps: 50\nmax_samples: 1000\ndefault_system: Reply as {json}\ntemplate: llama3\n"
        "shift_attn: true\nuse_unsloth: true\nresume_from_checkpoint: null\nlora_rnk: 1\nhf_hub_token: hf_secret\n"
    )
    has(
        convert(text),
        {
            "seed": 42,
            "model.quantization": "nf4",
            "model.precision": "bf16",
            "data.cutoff_len": 2048,
            "data.eval": 0.05,
            "data.max_train_examples": 1000,
            "data.system": "Reply as {{json}}",
            "adapter.method": "dora",
            "adapter.targets": ["q_proj", "v_proj"],
            "adapter.rank": 16,
            "adapter.alpha": 8,
            "optimizer.name": "adamw_8bit",
            "optimizer.lr": 1e-4,
            "optimizer.schedule": "cosine",
            "optimizer.warmup": 0.1,
            "train.steps": 200,
            "train.epochs": None,
            "train.batch_size": 16,
            "train.eval_every": 50,
        },
    )
    printed, written = capsys.readouterr().out, (tmp_path / "spec.yaml").read_text()
    assert re.search("Dropped shift_attn: .*results will differ", printed)
    assert re.search("Dropped use_unsloth: .*only speed", printed)
    assert "did you mean lora_rank?" in printed
    assert "hf_secret" not in printed + written
    assert [key for key in re.findall(r"^\w+", text, re.MULTILINE) if not re.search(rf"#.*\b{key}\b", written)] == []
    head, _, sweep = written.partition("uncomment:")
    assert read_spec(head + sweep.replace("\n# ", "\n"), tmp_path / "spec.yaml").stops_by_itself


def test_a_script_is_read_and_not_run(convert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = """#!/bin/bash
# It's a pasted command.
touch ran
export LR=3e-4; MORE="--lora_rank 4 --fp16"
CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node=2 --master_port 1234 src/train.py \\
    --do_train --model_name_or_path "org/model" --dataset=plain \\ 
    # --lora_dropout 0.5 \\
    --learning_rate $LR --cutoff_len ${LENGTH:-512} $MORE \\
    --output_dir "out/$(touch ran)" --run_name `touch ran` \\
    --default_system 'Costs $5; #1' --per_device_train_batch_size 3 "$@" 2>&1 | tee log.txt
"""  # noqa: W291
    has(
        convert(script.replace("\n", "\r\n"), "train.sh"),
        {
            "model.precision": "fp16",
            "optimizer.lr": 3e-4,
            "adapter.rank": 4,
            "adapter.dropout": 0,
            "data.cutoff_len": 512,
            "data.system": "Costs $5; #1",
            "train.batch_size": 6,
            "train.epochs": 3,
        },
    )
    assert not (tmp_path / "ran").exists()


def test_a_script_that_names_a_yaml(convert):
    convert(BASE + "lora_rank: 4\nlearning_rate: 1e-3")
    spec = convert("llamafactory-cli train examples/train.yaml lora_rank=32", "run.sh")
    has(spec, {"adapter.rank": 32, "optimizer.lr": 1e-3})


def test_old_chatglm_flags(convert, capsys):
    spec = convert(
        "python src/finetune.py --do_train --dataset plain --finetuning_type p_tuning --pre_seq_len 64 --use_v2 "
        "--max_source_length 64 --max_target_length 128 --quantization_bit 8 --dev_ratio 0.02 --checkpoint_dir /old",
        "old.sh",
    )
    has(
        spec,
        {
            "model.name": "THUDM/chatglm2-6b",
            "model.trust_remote_code": False,
            "model.quantization": "int8",
            "adapter.method": "prefix",
            "adapter.prefix_len": 64,
            "adapter.init_from": "/old",
            "data.cutoff_len": 192,
            "data.eval": 0.02,
        },
    )
    assert "trust_remote_code" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "example"),
    [
        ("dataset: plain", ["Add\n1+1", "2"]),
        ("dataset: renamed", ["Be brief", "1+1", "2"]),
        ("dataset: chat", ["Hi", "Hello"]),
        ("dataset: plain\nstage: pt", ["Add"]),
    ],
)
def test_data_sets_read_as_llamafactory_reads_them(convert, settings, example):
    data = convert(f"model_name_or_path: org/model\n{settings}").data
    assert [message["content"] for message in next(read_sources(data)).messages] == example


def test_hub_data_and_replacements(convert, tmp_path):
    spec = convert(BASE + "eval_dataset: remote\ntrust_remote_code: true", model="org/small", data=tmp_path / "my.csv")
    assert (spec.data.eval.hub, spec.data.eval.config, spec.data.eval.split) == ("org/set", "en", "test")
    has(spec, {"model.name": "org/small", "model.trust_remote_code": False, "data.train": str(tmp_path / "my.csv")})


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (BASE + "stage: rm", "a.yaml", "line 3: stage: finesweep does not train the stage rm"),
        (BASE + "stage: dpo", "a.yaml", "plain needs ranking: true"),
        (BASE + "stage: kto", "a.yaml", "plain needs a kto_tag"),
        (BASE + "stage: dpo\npref_loss: ipo", "a.yaml", "does not have the loss ipo"),
        ("model_name_or_path: a/b\ntemplate: qwen", "a.yaml", "a chat .* not a training config"),
        ("model_name_or_path: a/b\ntemplate: qwen\nexport_dir: out", "a.yaml", "a merge .* not a training config"),
        ("model_name_or_path: a/b\ntask: mmlu_test\nn_shot: 5", "a.yaml", "an evaluation config, not a training"),
        (BASE + "stage: sft\ndo_predict: true\noutput_dir: out", "a.yaml", "an evaluation config, not a training"),
        ("llamafactory-cli export merge.yaml", "a.sh", "line 1: this is a merge"),
        ("python src/train_ppo.py --do_train --dataset plain", "a.sh", "stage ppo"),
        (BASE + "finetuning_type: full", "a.yaml", "not full"),
        (BASE + "quantization_bit: 3", "a.yaml", "not 3"),
        (BASE + "lora_rank: many", "a.yaml", "line 3: lora_rank: must be a whole number"),
        (BASE + "dataset_dir: nowhere", "a.yaml", "cannot find nowhere/dataset_info.json"),
        (BASE + "eval_dataset: plian", "a.yaml", "did you mean plain"),
        (BASE + "eval_dataset: pairs", "a.yaml", "preference data"),
        (BASE + "eval_dataset: broken", "a.yaml", "file_name of broken"),
        ("dataset: plain", "a.yaml", "model_name_or_path: missing"),
        ("model: a/b\npeft_config: {name: lora}", "a.yaml", "v1 format"),
        ("python a.py\xa0--do_train \\\r --plot_loss –lora_rank 4", "a.sh", "line 2: –lora_rank: neither a --flag"),
        ("echo hello", "a.sh", "no training command"),
        ("python a.py --do_train\npython b.py --do_train", "a.sh", "lines 1, 2"),
        ("python a.py --do_train \\\n --model_name_or_path $1", "a.sh", "line 2: model_name_or_path: its value comes"),
        ("\npython a.py --dataset 'plain", "a.sh", "line 2: cannot read this command"),
        ("A=x\n" + "A=$A$A$A\n" * 50, "a.sh", "expand past"),
    ],
)
def test_refusals(convert, tmp_path, text, name, message):
    with pytest.raises(InputError, match=message):
        convert(text, name)
    assert not (tmp_path / "spec.yaml").exists()


@pytest.mark.parametrize(
    ("settings", "loss", "beta"),
    [
        ("stage: dpo\ndataset: ranked", "dpo", 0.1),
        ("stage: dpo\ndataset: ranked_text\npref_loss: simpo\npref_beta: 2", "simpo", 2),
        ("stage: orpo\ndataset: ranked\norpo_beta: 0.2", "orpo", 0.2),
    ],
)
def test_pairs(convert, settings, loss, beta):
    spec = convert(f"model_name_or_path: a/b\n{settings}")
    assert (spec.train.loss, spec.train.beta, spec.search.objective) == (loss, beta, "preference_accuracy")
    [pair] = read_sources(spec.data)
    assert [turn["content"] for turn in (*pair.messages, pair.rejected)] == ["Hi", "Hello", "Go"]


def test_thumbs(convert, capsys):
    spec = convert("model_name_or_path: a/b\nstage: kto\ndataset: rated\npref_beta: 0.3\nkto_chosen_weight: 2")
    assert (spec.train.loss, spec.train.beta) == ("kto", 0.3)
    [row] = read_sources(spec.data, keep_bad=True)
    assert (row.messages[-1]["content"], row.bad) == ("Go", True)
    assert "kto_chosen_weight: it is 1 here; results will differ" in capsys.readouterr().out


@given(st.lists(st.text("ab $#;|&<>'\"\\`()\n={}"), max_size=5))
def test_quoted_words_come_back_unchanged(words):
    (command,) = commands_of(shlex.join(["train", *words]) + " # done", "a.sh")
    assert command.words == ["train", *words]


@given(st.text("aA= $#;|&<>'\"\\`()\n{}:-"))
def test_any_script_gives_commands_or_a_message(text):
    with contextlib.suppress(InputError):
        assert all(command.words for command in commands_of(text, "a.sh"))


@needs_shared
def test_public_data_sets(convert):
    folder = SHARED / "data" / "llamafactory"
    data = convert(
        f"model_name_or_path: a/b\ndataset: oaast_sft_zh,glaive_toolcall_en_demo\ndataset_dir: {folder}"
    ).data
    conversations = list(read_sources(data))
    assert len(conversations) == 800
    assert any(len(conversation.messages) > 2 for conversation in conversations[:500])
    assert any(conversation.tools for conversation in conversations[500:])
