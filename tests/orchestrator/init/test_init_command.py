"""`init --command`, and the first command that `plan` then shows."""

from pathlib import Path

import pytest
import yaml

import finesweep
from engine.errors import InputError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(line, config=None, out="spec.yaml"):
    if config:
        Path("c.yaml").write_text(config)
    finesweep.init(out, command=line)
    return finesweep.load_spec(out), finesweep.plan(out)


def test_llamafactory_gets_a_space_around_its_present_values_and_an_evaluation():
    line = "CUDA_VISIBLE_DEVICES=2,3 HF_TOKEN=hidden llamafactory-cli train c.yaml learning_rate=3e-4 lora_dropout=0.1"
    spec, plan = planned(line, "stage: sft\nlearning_rate: 1.0e-4\nlora_rank: 16\noutput_dir: saves/mine\n")
    assert plan["space"]["read"] == {
        "args.learning_rate": {"low": 6e-5, "high": 1.5e-3, "log": True},
        "args.lora_rank": [8, 16, 32],
    }
    assert plan["command"][:2] + plan["command"][3:] == ["llamafactory-cli", "train", "lora_dropout=0.1"]
    first = yaml.safe_load(plan["config"])
    assert (first["learning_rate"], first["lora_rank"], first["val_size"]) == (3e-4, 16, 0.05)
    assert first["output_dir"].endswith("trials/0/program/output") and spec.devices == 2
    assert "hidden" not in Path("spec.yaml").read_text()


@pytest.mark.parametrize(
    ("line", "config", "keys", "objective"),
    [
        (
            "axolotl train c.yaml --lora-r=8",
            "base_model: a/b\nadapter: qlora\nlearning_rate: 2e-4",
            "lora_r",
            "eval_loss",
        ),
        ("trl sft --config c.yaml", "use_peft: true\nlora_r: 32", "lora_r", "eval_loss"),
        ("trl grpo --learning_rate 1e-6", None, None, "reward"),
        ("swift sft --model a/b --train_type lora --dataset d", None, "lora_rank", "eval_loss"),
        ("llamafactory-cli train c.yaml", "stage: sft\nfinetuning_type: full", None, "eval_loss"),
    ],
)
def test_each_program_is_swept_under_its_own_names(line, config, keys, objective):
    spec, _ = planned(line, config)
    assert spec.space.keys == ("args.learning_rate", *([f"args.{keys}"] if keys else []))
    assert spec.search.objectives[0].name == objective


def test_a_script_under_torchrun_keeps_its_other_words_and_its_folder():
    line = "torchrun --nproc_per_node 4 --master_port=1 t.py --deepspeed ds.json"
    line += " --learning_rate 2e-5 \\\n --note 'a b' --output_dir o"
    spec, plan = planned(line, out="specs/a.yaml")
    assert plan["command"][:8] == [
        "torchrun",
        "--nproc_per_node=4",
        "--master_port=PORT",
        "t.py",
        "--deepspeed",
        "ds.json",
        "--note",
        "a b",
    ]
    assert plan["command"][-2:] == ["--learning_rate", "2e-05"] and "o" not in plan["command"]
    assert (spec.devices, plan["folder"]) == (4, str(Path.cwd()))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cd x && python t.py --lr 1", "line 1: there is no folder"),
        ("set -x\npython t.py \\\n --seed 1 \\\n --lr $LR", r"line 4: \$LR is a variable"),
        ("python t.py --lr 1 \\\n --data $(ls)", r"line 2: a \$\(command\)"),
        ("LR=1\nif [ -n x ]; then\n LR=2\nfi\npython t.py --lr $LR", r"line 5: \$LR .* condition"),
        ("echo\nfor lr in 1 2; do\n python t.py --lr $lr\ndone", "line 2: .* inside this `for`"),
        ("python a.py --lr 1\npython b.py --lr 2", "lines 1, 2: any of these"),
        ("docker run --gpus all image python t.py --lr 1", "in a container"),
        ("torchrun --nnodes 2 t.py --lr 1", "one machine"),
        ("accelerate launch --config_file gone.yaml t.py --lr 1", "number of processes"),
        ("python t.py --epochs 3", "no learning rate"),
    ],
)
def test_what_it_cannot_know_is_refused(line, words):
    Path("t.py").write_text("open('started', 'w')")
    with pytest.raises(InputError, match=words):
        finesweep.init("spec.yaml", command=line)


@pytest.mark.parametrize(
    ("config", "name"),
    [("model_name_or_path: a/b\nlora_r: 32\ndataset_name: d", "TRL"), ("base_model: a/b", "Axolotl")],
)
def test_another_programs_config_is_not_imported_as_llamafactorys(config, name):
    Path("c.yaml").write_text(config)
    with pytest.raises(InputError, match=f"config of {name}.*init --command"):
        finesweep.init("spec.yaml", from_llamafactory="c.yaml", data="d.csv")
