"""Launch lines in the styles that people write, and the first trial that `init --command` makes of each."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import finesweep
from engine.errors import InputError
from orchestrator.init.launch.starter import command_starter

OUTPUT = "OUT"
PIECES = ["torchrun", "deepspeed", "accelerate launch", "trl sft", "bash", "env", "-c", "t.py", "cd"]
PIECES += ["--lr", "1", "lr=2", "--num_gpus", "A=(", ")", "$A", ";"]


@dataclass
class Case:
    line: str
    swept: str
    first: str
    """The first trial's whole command."""
    files: dict[str, str] = field(default_factory=dict)
    config: dict | None = None
    devices: int = 1
    objective: str = "eval_loss"
    env: tuple[str, ...] = ()


CASES = {
    "hydra": Case(
        "python train.py model=small optim.lr=3e-4 +trainer.save_dir=runs/a 'tags=[a,b]'",
        "optim.lr",
        "python train.py model=small optim.lr=0.0003 +trainer.save_dir=OUT tags=[a,b]",
    ),
    "verl": Case(
        """set -x
        # a small run
        MODEL=org/small
        python3 -m verl.trainer.main_ppo \\
            algorithm.adv_estimator=grpo \\
            actor_rollout_ref.model.path=$MODEL \\
            critic.optim.lr=1e-5 \\
            actor_rollout_ref.actor.optim.lr=1e-6 \\
            trainer.n_gpus_per_node=4 $@""",
        "actor_rollout_ref.actor.optim.lr",
        "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=org/small "
        "critic.optim.lr=1e-5 actor_rollout_ref.actor.optim.lr=1e-06 trainer.n_gpus_per_node=4 "
        "trainer.default_local_dir=OUT",
        devices=4,
        objective="reward",
    ),
    "torchtune with a config file": Case(
        "tune run --nproc_per_node 2 lora_finetune_distributed --config mine.yaml optimizer.lr=1e-4",
        "optimizer.lr model.lora_rank",
        "tune run --nproc_per_node=2 lora_finetune_distributed --config CONFIG",
        files={
            "mine.yaml": "output_dir: /tmp/a\nmodel: {lora_rank: 8}\noptimizer: {lr: 3e-4}\n"
            "checkpointer: {checkpoint_dir: base, output_dir: '${output_dir}'}"
        },
        config={
            "output_dir": OUTPUT,
            "model": {"lora_rank": 8},
            "optimizer": {"lr": 1e-4},
            "checkpointer": {"checkpoint_dir": "base", "output_dir": "${output_dir}"},
        },
        devices=2,
    ),
    "torchtune with a named config": Case(
        "tune run lora_finetune_single_device --config family/1B_lora optimizer.lr=2e-4 output_dir=/tmp/run",
        "optimizer.lr",
        "tune run lora_finetune_single_device --config family/1B_lora optimizer.lr=0.0002 output_dir=OUT",
    ),
    "tinker-cookbook": Case(
        "python -m recipes.chat.train model_name=org/small learning_rate=5e-4 lora_rank=64 log_path=/tmp/chat",
        "learning_rate lora_rank",
        "python -m recipes.chat.train model_name=org/small learning_rate=0.0005 lora_rank=64 log_path=OUT",
    ),
    "dotted flags": Case(
        "litgpt finetune org/small --optimizer.init_args.lr 2e-4 --lora_r 8 --out_dir out/a",
        "optimizer.init_args.lr lora_r",
        "litgpt finetune org/small --out_dir OUT --optimizer.init_args.lr 0.0002 --lora_r 8",
    ),
    "flags that need their equals sign": Case(
        "python train.py config/small.py --learning_rate=6e-4 --out_dir=out-small",
        "learning_rate",
        "python train.py config/small.py --learning_rate=0.0006 --out_dir=OUT",
    ),
    "mlx": Case(
        "mlx_lm.lora --model org/small --train --learning-rate 1e-5 --adapter-path adapters",
        "learning-rate",
        "mlx_lm.lora --model org/small --train --adapter-path OUT --learning-rate 1e-05",
    ),
    "openrlhf": Case(
        "deepspeed --num_gpus 2 --module rl.cli.train_sft --save_path ./ckpt/a --learning_rate 5e-6 --input_template "
        "'User: {input} Answer: {output}'",
        "learning_rate",
        "deepspeed --master_port=PORT --module rl.cli.train_sft --input_template User: {input} Answer: {output} "
        "--save_path OUT --learning_rate 5e-06",
        devices=2,
    ),
    "deepspeed on chosen GPUs": Case(
        "deepspeed --include=localhost:4,5,6 --master_port 61000 sft.py --deepspeed z3.json --learning_rate 2e-5 "
        "--output_dir o",
        "learning_rate",
        "deepspeed --master_port=PORT sft.py --deepspeed z3.json --output_dir OUT --learning_rate 2e-05",
        devices=3,
    ),
    "accelerate with a config file": Case(
        "ACCELERATE_LOG_LEVEL=info accelerate launch --config_file z3.yaml scripts/sft.py --config recipe.yaml",
        "learning_rate",
        "accelerate launch --config_file z3.yaml --num_processes=8 --main_process_port=PORT --gpu_ids=all "
        "scripts/sft.py --config CONFIG",
        files={"z3.yaml": "num_processes: 8\ngpu_ids: 0,1,2,3,4,5,6,7", "recipe.yaml": "learning_rate: 2.0e-5"},
        config={"learning_rate": 2e-5},
        devices=8,
        env=("ACCELERATE_LOG_LEVEL",),
    ),
    "accelerate on chosen GPUs": Case(
        "accelerate launch --multi_gpu --gpu_ids 2,3 examples/scripts/rloo.py --learning_rate 3e-6 --output_dir o",
        "learning_rate",
        "accelerate launch --multi_gpu --num_processes=2 --main_process_port=PORT --gpu_ids=all "
        "examples/scripts/rloo.py --output_dir OUT --learning_rate 3e-06",
        devices=2,
        objective="reward",
    ),
    "a pasted script": Case(
        """#!/bin/bash
        set -euo pipefail
        export OMP_NUM_THREADS=4
        GPUS=2
        LR=${LR:-1e-4}   # the usual one
        OUT=runs/$(date +%F)
        mkdir -p "$OUT"
        echo "training into $OUT"
        torchrun --nproc_per_node=$GPUS --master_port=$((RANDOM + 20000)) train.py \\
            --learning_rate $LR \\
            --output_dir "$OUT" 2>&1 | tee "$OUT/log.txt"
        """,
        "learning_rate",
        "torchrun --nproc_per_node=2 --master_port=PORT train.py --output_dir OUT --learning_rate 0.0001",
        devices=2,
        env=("OMP_NUM_THREADS",),
    ),
    "a script by its name": Case(
        "bash run.sh 3e-5",
        "lr",
        "python train.py --save_dir OUT --lr 3e-05",
        files={"run.sh": "python prepare.py\npython train.py --lr $1 --save_dir saved\n"},
    ),
    "a folder first": Case(
        "cd work && nohup python train.py --config_path c.json > log.txt 2>&1 &",
        "training.learning_rate",
        "python train.py --config_path CONFIG",
        files={"work/c.json": '{"training": {"learning_rate": 0.001, "output_dir": "o"}}'},
        config={"training": {"learning_rate": 0.001, "output_dir": OUTPUT}},
    ),
    "a flag that the config lacks": Case(
        "python train.py -c c.yaml --lr 1e-3",
        "lr",
        "python train.py -c CONFIG --lr 0.001",
        files={"c.yaml": "epochs: 2\nsave_dir: saved"},
        config={"epochs": 2, "save_dir": OUTPUT},
    ),
    "ms-swift": Case(
        "NPROC_PER_NODE=2 CUDA_VISIBLE_DEVICES=0,1 swift rlhf --rlhf_type grpo --model org/small --tuner_type lora "
        "--lora_rank 8 --learning_rate 1e-5 --output_dir output",
        "learning_rate lora_rank",
        "swift rlhf --rlhf_type grpo --model org/small --tuner_type lora --output_dir OUT --learning_rate 1e-05 "
        "--lora_rank 8",
        devices=2,
        objective="reward",
        env=("NPROC_PER_NODE",),
    ),
    "evaluation turned off on the line": Case(
        "trl sft --model_name_or_path org/small --dataset_name d --eval_strategy no --output_dir o",
        "learning_rate",
        "trl sft --model_name_or_path org/small --dataset_name d --output_dir OUT --learning_rate 2e-05 "
        "--eval_strategy epoch",
    ),
    "axolotl": Case(
        "axolotl train q.yml --val-set-size 0 --learning-rate 1e-4",
        "learning_rate lora_r",
        "axolotl train CONFIG",
        files={"q.yml": "base_model: org/small\nadapter: qlora\nlora_r: 32\nlearning_rate: 0.0002"},
        config={
            "base_model": "org/small",
            "adapter": "qlora",
            "lora_r": 32,
            "learning_rate": 1e-4,
            "val_set_size": 0.05,
            "output_dir": OUTPUT,
        },
    ),
    "a rendezvous address": Case(
        "python -m torch.distributed.run --nnodes 1 --nproc-per-node 4 --rdzv_backend c10d --rdzv_endpoint "
        "localhost:29400 train.py --lr 2e-5 --num_processes 16 --prompt '{question}' --output-dir o",
        "lr",
        "python -m torch.distributed.run --nnodes 1 --nproc-per-node=4 --rdzv_backend c10d "
        "--rdzv_endpoint=localhost:PORT train.py --num_processes 16 --prompt {question} --output-dir OUT --lr 2e-05",
        devices=4,
    ),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bash run.sh 2 'a b' c", ["--n", "2", "a b", "c"]),
        ('A=(\n --x "a b" # why\n --y 2\n)\nB=()\npython t.py --lr 1 "${A[@]}" ${B[@]}', ["--x", "a b", "--y", "2"]),
        ('NONE=\nPY="python t.py"\n$PY --lr 1 $NONE --x "$NONE"', ["--x", ""]),
        ("!python t.py --lr 1", []),
        ("$ bash -c 'python t.py --lr 1 --x 2'", ["--x", "2"]),
    ],
)
def test_words_are_those_that_a_shell_would_pass(text, words):
    write({"run.sh": 'if [ $# -lt 1 ]; then\n exit 1\nfi\nn=$1\nshift\npython t.py --lr 1 --n $n "$@"'})
    finesweep.init("spec.yaml", command=text)
    assert finesweep.plan("spec.yaml")["command"] == ["python", "t.py", *words, "--lr", "1.0"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("$@(){}[]=\"'\\\n #;|&-a1") | st.lists(st.sampled_from(PIECES)).map(" ".join))
def test_any_text_is_read_or_refused_with_a_reason(text):
    with suppress(InputError):
        assert command_starter(text, Path("spec.yaml"), {}).settings["command.run"]


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_the_first_trial_is_the_users_own_run_in_a_folder_and_on_gpus_of_its_own(case, tmp_path):
    write(case.files)
    finesweep.init("spec.yaml", command=case.line)
    spec = finesweep.load_spec("spec.yaml")
    plan = finesweep.plan("spec.yaml")
    folder = f"{tmp_path}/mlruns/sweeps/spec/trials/0/program"
    words = ["CONFIG" if word.startswith(f"{folder}/config") else word for word in plan["command"]]
    assert " ".join(words).replace(f"{folder}/output", OUTPUT) == case.first
    assert [key.removeprefix("args.") for key in spec.space.keys] == case.swept.split()
    assert (plan["config"] and yaml.safe_load(plan["config"].replace(f"{folder}/output", OUTPUT))) == case.config
    assert (spec.devices, spec.search.objectives[0].name, tuple(plan["env"])) == (
        case.devices,
        case.objective,
        case.env,
    )
