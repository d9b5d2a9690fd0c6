"""The one real sweep that the tests of the report and of MLflow's UI share."""

import functools
import json

import finesweep
from tests.support import write_spec

NAME = "nan <i>&"
MARKUP = '<img src="x" onerror="document.title=1"></td><script>document.title=1</script> $\\frac$ 你好'
HARDWARE = "=card <b>1"


@functools.cache
def _run(folder, tiny):
    folder.mkdir()
    rows = ({"prompt": f"{MARKUP} {n}", "completion": f"1 2 3 {n % 3}"} for n in range(12))
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    settings = {
        "name": NAME,
        "model.name": str(tiny),
        "model.precision": "fp16",
        "adapter.precision": "model",
        "data.train": "data.jsonl",
        "data.eval": 0.2,
        "train.steps": 2,
        "train.batch_size": 2,
        "generation.examples": 2,
        "generation.max_new_tokens": 2,
        "search.sampler": "grid",
        "search.pruner": "none",
        # In fp16, 1e-8 is 0. Most trials fail, which is what trips MLflow's charts.
        "space.optimizer.eps": [1e-9, 1e-8, 1e-3],
        "space.optimizer.lr": [1e-3, 1e-2],
    }
    finesweep.run(write_spec(folder / "spec.yaml", settings), folder / "mlruns", hardware=HARDWARE)
    return folder / "mlruns"


def shared_store(tmp_path_factory, tiny):
    """Two trials complete, and four end in a NaN."""
    return _run(tmp_path_factory.getbasetemp() / "reported", tiny)
