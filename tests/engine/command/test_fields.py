"""The hook's setting of fields, on the real classes. It patches them for good, so it runs in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine.command import hook
from engine.command.fields import FieldCheck
from engine.errors import InputError

PROGRAM = """
import copy, json, os, pickle, sys
import finesweep_fields, finesweep_imports, finesweep_launchers

values = {"learning_rate": 0.5, "eval_strategy": "steps", "max_length": 7, "lr_scheduler_kwargs.b": 2, "own": 3}
values |= {"output_dir": "set", "peft.r": 5, "peft.target_modules": ["q"]}
finesweep_imports.patch_on_import(finesweep_fields.patches(values) | finesweep_launchers.PATCHES)
import peft, trl
from accelerate.commands import launch

class Generated(trl.SFTConfig):
    def __init__(self, learning_rate=1.0, own=None, **options):
        super().__init__(learning_rate=learning_rate, use_cpu=True, bf16=False, **options)
        self.own = own

sft = trl.SFTConfig("given", learning_rate=1.0, lr_scheduler_kwargs={"a": 1}, logging_steps=9, use_cpu=True, bf16=False)
sft = pickle.loads(pickle.dumps(copy.deepcopy(sft)))
generated = Generated(2.0, own=1)
lora = peft.LoraConfig(r=16)
made = [lora.r, type(lora.target_modules).__name__]
lora.r = 64
lora.save_pretrained("saved")

open("eight.yaml", "w").write("distributed_type: MULTI_GPU\\nnum_processes: 8\\ngpu_ids: 0,1\\nmain_process_port: 1")
args = launch.launch_command_parser().parse_args(["--config_file", "eight.yaml", "t.py"])
args = launch._validate_launch_command(args)[0]
print(json.dumps({
    "sft": [sft.learning_rate, sft.max_length, sft.lr_scheduler_kwargs, sft.output_dir],
    "derived": [sft.do_eval, sft.eval_steps],
    "generated": [generated.learning_rate, generated.own, generated.max_length],
    "lora": made,
    "saved": peft.PeftConfig.from_pretrained("saved").r,
    "launch": [args.num_processes, args.gpu_ids, args.main_process_port],
}))
"""


@pytest.mark.slow
def test_values_are_set_before_validation_and_accelerate_keeps_to_the_trial(tmp_path):
    env = {"PYTHONPATH": str(Path(hook.__file__).parent), "MASTER_PORT": "1234", "CUDA_VISIBLE_DEVICES": "4,5"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "sft": [0.5, 7, {"a": 1, "b": 2}, "set"],
        "derived": [True, 9],
        "generated": [0.5, 3, 7],
        "lora": [5, "set"],
        "saved": 64,
        "launch": [2, "all", 1234],
    }


@pytest.mark.parametrize(("name", "meant"), [("lora_r", "peft.r"), ("lerning_rate", "learning_rate")])
def test_a_field_that_no_config_has_is_refused_with_the_nearest(name, meant):
    check = FieldCheck([name])
    check.add({"config": "SFTConfig", "names": [], "offered": ["learning_rate"]})
    check.add({"config": "LoraConfig", "names": [], "offered": ["peft.r"]})
    with pytest.raises(InputError, match=f"SFTConfig or LoraConfig. Did you mean args.{meant}"):
        check.refuse_unset()
