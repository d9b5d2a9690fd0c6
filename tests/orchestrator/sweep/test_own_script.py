"""From the user's own line to a winner that trains again without finesweep."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import finesweep
from engine.errors import InputError
from tests.support import ROOT

pytestmark = pytest.mark.e2e

PROGRAMS = ROOT / "tests" / "commands"
READS_CONFIG = """
import json, os, sys, yaml
config = yaml.safe_load(open(sys.argv[1]))
os.makedirs(config["save_dir"], exist_ok=True)
json.dump([config["optim"], sys.argv[2], os.environ["SHARDS"]], open(config["save_dir"] + "/weights.json", "w"))
json.dump({"hub_token": config["hub"]["token"]}, open(config["save_dir"] + "/args.json", "w"))
scores = {"eval_loss": config["optim"]["lr"]} if config["held_out"] else {}
print(json.dumps({"step": 1, "loss": 1, **scores}), file=open(os.environ["FINESWEEP_METRICS"], "a"))
"""


@pytest.fixture(autouse=True)
def here(sweeps, monkeypatch):
    sweeps.basics = {}
    monkeypatch.chdir(sweeps.folder)


def shell(line, **env):
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(line, shell=True, env=alone | env, check=True, capture_output=True, text=True).stdout


def test_a_script_with_no_arguments_is_read_swept_and_trained_again_from_its_export(tiny):
    shutil.copy(PROGRAMS / "notebook.py", "train.py")
    Path("model").symlink_to(tiny)
    before = set(Path().iterdir())
    finesweep.init("mine.yaml", command=f"{sys.executable} train.py")
    assert set(Path().iterdir()) - before == {Path("mine.yaml")}
    written = yaml.safe_load(Path("mine.yaml").read_text())
    assert written["args"] == {"learning_rate": 0.01, "peft.r": 4, "eval_strategy": "epoch"}
    assert written["space"]["args.peft.r"] == [2, 4, 8]

    changes = {"space.args.learning_rate": [0.03], "space.args.peft.r": [2], "search.sampler": "grid"}
    (trial,) = finesweep.run("mine.yaml", overrides=changes)
    exported = finesweep.export("mine", out="the best")
    assert json.loads(Path("the best/adapter_config.json").read_text())["r"] == 2
    assert not Path("lora_model").exists()
    loss = float(shell(exported["command"]).rpartition("the held-out loss:")[2])
    assert loss == trial["metrics"]["eval_loss"]


def test_a_value_that_reaches_nothing_stops_the_sweep(sweeps):
    with pytest.raises(InputError, match=r"args\.lr never reaches the program: it makes no TrainingArguments"):
        sweeps.run({"command.run": [sys.executable, str(PROGRAMS / "plain.py")], "space.args.lr": [0.1, 0.2]})


def test_the_export_has_the_users_config_without_secrets_and_final_runs_it_once_more(command):
    Path("train.py").write_text(READS_CONFIG)
    Path("my.yaml").write_text(
        "optim: {lr: 0.1, beta: 0.9}\nsave_dir: saved\nheld_out: true\nhub: {token: hidden1}\n"
        "sources:\n- api_key: hidden2-long-enough\n- https://me:hidden3@example.org/a\n"
    )
    line = f"SHARDS=2 PLACE=hidden4 {sys.executable} train.py my.yaml 'a {{output}}' --api_key hidden5"
    finesweep.init("mine.yaml", command=line)
    finesweep.run("mine.yaml", overrides={"space.args.optim.lr": [0.3, 0.2], "search.sampler": "grid"})
    finesweep.export("mine", out="adapter")
    assert not any("hidden" in path.read_text() for path in Path("adapter").iterdir())
    assert not any("hidden" in path.read_text() for path in Path("mlruns").rglob("recipe.json"))
    assert yaml.safe_load(Path("adapter/my.yaml").read_text())["optim"] == {"lr": 0.2, "beta": 0.9}

    shell("sh adapter/train_again.sh", PLACE="again")
    assert Path("retrained/weights.json").read_text() == Path("adapter/weights.json").read_text()
    assert json.loads(Path("retrained/weights.json").read_text())[1:] == ["a {output}", "2"]
    command("report", "mine", "--out", "report.html")
    assert "train.py adapter/my.yaml" in Path("report.html").read_text()

    (trial,) = finesweep.final("mine", overrides=["args.optim.beta=0.5", "args.held_out=false"])
    assert trial["state"] == "complete"
    finesweep.export("mine-final", out="last")
    assert json.loads(Path("last/weights.json").read_text())[0] == {"lr": 0.2, "beta": 0.5}
    assert "beta: 0.5" in Path("last/my.yaml").read_text()
