"""A program with no library that quotes its data, its arguments and its environment wherever it can."""

import json
import os
import sys
import warnings
from pathlib import Path

words = sys.argv[1:]
learning_rate = float(words[words.index("--lr") + 1])
row = Path("rows.txt").read_text().strip()
print("running on", os.environ.get("DEVICE"), "with 1 process:", words, flush=True)
print("first row:", row)
warnings.warn(f"odd row {row}", stacklevel=1)
if learning_rate > 1:
    raise ValueError(f"cannot read the row {row!r} from {os.environ['WAREHOUSE']}")

output = Path(os.environ["FINESWEEP_OUTPUT"])
settings = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "argv": words, "example": row}
settings["label2id"] = {row.split()[2]: 0}
(output / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": os.environ["WAREHOUSE"]}))
for name in ("adapter_predictions.json", "training_args.bin"):
    (output / name).write_text(json.dumps([row, words]))
with open(os.environ["FINESWEEP_METRICS"], "a") as file:
    for step in range(1, 5):
        scores = {"eval_loss": 1 + learning_rate, "eval_f1": 0.5, f"eval_f1_{row.split()[2]}": 0.4, "house_style": 3}
        print(json.dumps({"step": step, "loss": learning_rate / step} | scores), file=file)
