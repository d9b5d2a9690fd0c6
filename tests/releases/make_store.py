"""Makes the archive that pins a release: a store written by that release's own code, with its model and data.

    python tests/releases/make_store.py COMMIT tests/releases/format-N.tar.xz

It drives the release through its command alone, and imports nothing of today's code. What the release's commands
printed is kept in `printed/`. Format 1 had only the sweep `old`, without pausing. Commands came with format 3.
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

COMMON = """\
model: {name: ./model}
generation: {examples: 2, max_new_tokens: 4}
execution: {save_every: 0.2s}
"""
SPECS = {
    # It runs to its end, on chats with one system prompt. Each prompt comes again in capitals.
    "old": """\
data: {train: chats.jsonl}
train: {steps: 120, batch_size: 2}
space: {optimizer.lr: [0.01, 1e-7, 1e30, 0.005, 0.02]}
search: {sampler: grid}
""",
    # It is stopped while trials wait at a rung.
    "paused": """\
data: {train: data.jsonl}
train: {steps: 120, batch_size: 2}
space: {optimizer.lr: [0.01, 1e-7, 0.005, 0.02]}
search: {sampler: grid}
""",
    "pairs": """\
data: {train: pairs.jsonl, eval: 0.2}
train: {steps: 8, batch_size: 2, loss: dpo}
space: {train.beta: [0.1, 0.3, 0.5]}
search: {sampler: grid, trials: 2, pruner: none}
""",
    # Its folder of training data also holds its held-out file.
    "folder": """\
data: {train: folder, eval: folder/dev.jsonl}
train: {steps: 4, batch_size: 2}
""",
}
COMMAND_SPECS = {
    # A script with a Trainer and an adapter. The spec also names its model and data.
    "trainer": """\
command: {run: "python train.py {args}", env: {NOTE: a value}}
model: {name: ./model}
data: {train: data.jsonl}
args: {model: ./model, max_steps: 8, eval_strategy: epoch, use_cpu: true, report_to: none, output_dir: "{output}"}
space: {args.learning_rate: [0.01, 0.001, 0.03]}
search: {sampler: grid, trials: 2, pruner: none, objective: eval_loss}
""",
    "plain": """\
command: {run: "python plain.py {args}"}
space: {args.lr: [0.1, 0.3, 0.2]}
search: {sampler: grid, trials: 2, pruner: none, objective: eval_loss}
""",
}
MODEL = (
    "from pathlib import Path; from engine.model.tiny import save_random_model; "
    "save_random_model(Path('model'), hidden_size=16, intermediate_size=32, head_dim=4)"
)


def write_data(work):
    def write(name, rows):
        (work / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    rows = [{"prompt": f"Double {n}.", "completion": f"It is {2 * n}."} for n in range(60)]
    capitals = [row | {"prompt": row["prompt"].upper()} for row in rows[:30]]
    write("data.jsonl", rows)
    write("chats.jsonl", [row | {"system": "Be exact."} for row in rows[:30] + capitals])
    write("pairs.jsonl", [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in rows])
    (work / "folder").mkdir()
    write("folder/train.jsonl", rows[:20])
    write("folder/dev.jsonl", rows[20:26])


def main(commit, archive):
    with tempfile.TemporaryDirectory() as name:
        code, work = Path(name, "code"), Path(name, "work")
        code.mkdir()
        (work / "printed").mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", code], input=subprocess.check_output(["git", "archive", commit]), check=True)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "PATH": path}}
        package = "finesweep" if (code / "finesweep" / "__main__.py").exists() else "orchestrator"
        command = [sys.executable, "-P", "-m", package]

        def run(*arguments):
            subprocess.run([*command, *arguments], check=True, **options)

        def keep(file, *arguments):
            printed = subprocess.check_output([*command, *arguments, "--json"], **options)
            (work / "printed" / f"{file}.json").write_bytes(printed)

        subprocess.run([sys.executable, "-P", "-c", MODEL], check=True, **options)
        write_data(work)
        for sweep, spec in SPECS.items():
            (work / f"{sweep}.yaml").write_text(COMMON + spec)

        for sweep in ("old", "pairs", "folder"):
            run("run", f"{sweep}.yaml", "--hardware", "first")
        commands = COMMAND_SPECS if (code / "tests" / "commands").exists() else {}
        for sweep, spec in commands.items():
            shutil.copytree(code / "tests" / "commands", work, dirs_exist_ok=True)
            (work / f"{sweep}.yaml").write_text(spec)
            run("run", f"{sweep}.yaml", "--hardware", "first")
            keep(f"best-{sweep}", "best", sweep)
        run("replay", "old", "--hardware", "second")
        run("final", "old")

        run("run", "paused.yaml", "--store", "../unbroken")
        keep("unbroken", "trials", "paused", "--store", "../unbroken")
        running = subprocess.Popen([*command, "run", "paused.yaml", "--hardware", "first"], **options)
        while not (work / "mlruns/sweeps/paused/trials/3/journal.jsonl").exists():
            assert running.poll() is None
            time.sleep(0.01)
        running.terminate()
        running.wait()

        for sweep in (*SPECS, *commands, "old-final"):
            keep(f"trials-{sweep}", "trials", sweep)
        keep("compare", "compare", "old")
        keep("best", "best", "old")
        shutil.rmtree(work / "mlruns/scratch")
        with tarfile.open(archive, "w:xz") as packed:
            for path in sorted(work.iterdir()):
                packed.add(path, path.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
