"""From a winner to what is shipped: one winner throughout, its system prompt, and nothing left after a kill."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

import finesweep
from orchestrator.results.stored import StoredSweep
from tests.support import COMMAND, wait_for, write_data


def write_chats(path, system):
    rows = map(json.loads, write_data(path).read_text().splitlines())
    chats = ({"system": system, "user": row["prompt"], "assistant": row["completion"]} for row in rows)
    lines = (json.dumps({"messages": [{"role": r, "content": text} for r, text in chat.items()]}) for chat in chats)
    path.write_text("\n".join(lines))
    return path


def test_every_command_takes_the_best_setting_and_not_the_luckiest_seed(sweeps, command, data, monkeypatch):
    scores = {(4, 0): 1.0, (4, 1): 9.0, (8, 0): 4.0, (8, 1): 3.0}
    monkeypatch.setattr(
        "orchestrator.results.ranking.costs", lambda trial, _: [scores[trial.config.adapter.rank, trial.config.seed]]
    )
    space = {"space.adapter.rank": [4, 8], "space.seed": [0, 1], "search.sampler": "grid", "search.pruner": "none"}
    test = write_data(sweeps.folder / "test.jsonl", 3)
    trials = sweeps.run(space | {"data.test": str(test), "generation.max_new_tokens": 1, "train.steps": 1})
    (number,) = (trial.number for trial in trials if trial.params == {"adapter.rank": 8, "seed": 1})
    stored = StoredSweep("sweep", sweeps.store)
    assert [trial.number for trial in trials if stored.eval_results(trial)] == [number]
    assert finesweep.best("sweep")["trial"] == finesweep.evaluate("sweep", test)["trial"] == number
    assert finesweep.predict("sweep", test, "out.csv")["trial"] == finesweep.export("sweep", "out")["trial"] == number
    assert f"report.html of trial {number}" in command("report", "sweep", "--out", "report.html")
    assert f"<h2>Trial {number} " in Path("report.html").read_text()
    assert f"the settings of trial {number} " in command("final", "sweep")


def test_a_final_run_is_exported_with_the_system_prompt_of_its_data(sweeps, command):
    chats = write_chats(sweeps.folder / "chats.jsonl", "Count only.")
    sweeps.run({"data.train": str(chats)})
    command("final", "sweep")
    assert not finesweep.export("sweep-final", "out", merged=True)["warnings"]
    assert 'SYSTEM """Count only."""' in Path("out/Modelfile").read_text()
    assert "'content': 'Count only.'" in Path("out/README.md").read_text()

    chats.unlink()
    shutil.rmtree(sweeps.store.cache)
    assert not finesweep.export("sweep-final", "blind", merged=True)["warnings"]
    assert 'SYSTEM """Count only."""' in Path("blind/Modelfile").read_text()


def test_a_killed_predict_leaves_no_folder_behind(sweeps, data):
    sweeps.run()
    command = [*COMMAND, "predict", "sweep", data, "--out", "out.jsonl"]
    with subprocess.Popen(command, cwd=sweeps.folder, start_new_session=True) as process:
        wait_for(lambda: list(sweeps.folder.glob(".finesweep-*/questions.jsonl")))
        os.killpg(process.pid, signal.SIGKILL)
    wait_for(lambda: not list(sweeps.folder.glob(".finesweep-*")), 20)


def test_a_serving_program_does_not_outlive_a_killed_export(tmp_path):
    program = [sys.executable, "-c", "import time; open('up', 'w'); time.sleep(60)"]
    code = "import pathlib; from orchestrator.base.processes import run_program; "
    code += f"run_program('it', {program}, {{}}, pathlib.Path())"
    with psutil.Popen([sys.executable, "-c", code], cwd=tmp_path) as process:
        wait_for((tmp_path / "up").exists)
        family = process.children(recursive=True)
        process.kill()
    assert family
    wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family), 20)
