"""A program with no Trainer, and no library at all. It notes its arguments in its output folder."""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise

words = sys.argv[1:]
options = {name.removeprefix("--"): value for name, value in pairwise(words) if name.startswith("--")}
with open(os.path.join(os.environ["FINESWEEP_OUTPUT"], "seen.json"), "w") as file:
    json.dump({"words": words, "env": dict(os.environ), "folder": os.getcwd()}, file)
if "child" in options:
    subprocess.Popen(
        [sys.executable, "-c", "import time; time.sleep(3600)", options["child"]], env={}, start_new_session=True
    )
if "error" in options:
    sys.exit(options["error"])
for step in range(1, int(options.get("steps", 8)) + 1):
    time.sleep(float(options.get("sleep", 0)))
    loss = abs(float(options.get("lr", 0.1)) - 0.1) + 1 / step
    if "prints" in options:
        print(f"step {step} | loss: {loss:.4f} | val_loss: {loss + 1:.4f}")
    else:
        with open(os.environ["FINESWEEP_METRICS"], "a") as file:
            print(json.dumps({"step": step, "loss": loss, "eval_loss": loss + 1, "my/score": -loss}), file=file)
