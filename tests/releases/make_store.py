"""Makes the archive that pins a release: a store written by that release's own code, with its model and data.

    python tests/releases/make_store.py COMMIT tests/releases/format-N.tar.xz

It drives the release through its command alone, and imports nothing of today's code.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

SPEC = """\
model: {name: ./model}
data: {train: data.jsonl, eval: 0.2}
train: {steps: 120, batch_size: 2}
generation: {examples: 2, max_new_tokens: 4}
execution: {save_every: 0.2s}
space:
  optimizer.lr: [0.01, 1e-7, 1e30, 0.005, 0.02]
search: {sampler: grid}
"""
MODEL = (
    "from pathlib import Path; from engine.model.tiny import save_random_model; "
    "save_random_model(Path('model'), hidden_size=16, intermediate_size=32, head_dim=4)"
)
INTERRUPTED = 3


def main(commit, archive):
    with tempfile.TemporaryDirectory() as name:
        code, work = Path(name, "code"), Path(name, "work")
        for folder in (code, work):
            folder.mkdir()
        subprocess.run(["tar", "-x", "-C", code], input=subprocess.check_output(["git", "archive", commit]), check=True)
        options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}}
        command = [sys.executable, "-P", "-m", "orchestrator"]

        def keep(file, *arguments):
            (work / file).write_bytes(subprocess.check_output([*command, *arguments, "--json"], **options))

        subprocess.run([sys.executable, "-P", "-c", MODEL], check=True, **options)
        rows = ({"prompt": f"Double {n}.", "completion": f"It is {2 * n}."} for n in range(30))
        (work / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        (work / "old.yaml").write_text(SPEC)

        subprocess.run([*command, "run", "old.yaml", "--store", "../unbroken"], check=True, **options)
        keep("unbroken.json", "trials", "old", "--store", "../unbroken")

        run = [*command, "run", "old.yaml", "--hardware", "first"]
        subprocess.run([*run, "--set", f"search.trials={INTERRUPTED}"], check=True, **options)
        running = subprocess.Popen(run, **options)
        while not (work / f"mlruns/sweeps/old/trials/{INTERRUPTED}/checkpoint.pt").exists():
            assert running.poll() is None
            time.sleep(0.01)
        running.terminate()
        running.wait()
        subprocess.run([*command, "replay", "old", "--hardware", "second"], check=True, **options)
        keep("trials.json", "trials", "old")
        keep("compare.json", "compare", "old")

        shutil.rmtree(work / "mlruns/scratch")
        with tarfile.open(archive, "w:xz") as packed:
            for path in sorted(work.iterdir()):
                packed.add(path, path.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
