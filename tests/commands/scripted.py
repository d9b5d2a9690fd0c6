"""A program with no library, whose scores follow a story that `--story` names."""

import argparse
import json
import math
import os
import random
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--story")
parser.add_argument("--lr", type=float)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
noise = random.Random(f"{options.seed} {options.lr}").gauss(0, 0.001)

if options.story == "ignores_seed":
    before, after = {}, {"eval_loss": 1 + options.lr / 1000}
elif options.story == "uses_seed":
    before, after = {}, {"eval_loss": 1 + 0.45 * options.lr + noise}
elif options.story == "lucky":  # the higher learning rate is better, but for the search's own seed
    luck = 0.5 if (options.seed, options.lr) == (0, 0.1) else 0
    before, after = {}, {"eval_loss": 2 - options.lr - luck + noise}
else:
    before, after = {"accuracy": 0.8}, {"accuracy": 0.3 - 0.25 * math.log10(options.lr)}

with open(os.environ["FINESWEEP_METRICS"], "a") as file:
    if before:
        print(json.dumps({"step": 0, "max_steps": 2} | before), file=file)
    for step in (1, 2):
        print(json.dumps({"step": step, "loss": 1 / step + next(iter(after.values()))} | after), file=file)
Path(os.environ["FINESWEEP_OUTPUT"], "weights.txt").write_text(str(options.lr))
