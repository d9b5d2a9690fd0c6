"""The installed package."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import ROOT, finesweep, write_data

HEAVY = {"torch", "transformers", "peft", "bitsandbytes"}


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*{{name.partition('.')[0] for name in sys.modules}})"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_help_loads_no_slow_library():
    assert not loaded_by("import finesweep.cli") & {*HEAVY, "mlflow", "optuna", "numpy", "matplotlib"}
    assert "diagnose" in finesweep("--help").stdout


def test_bad_input_has_status_2_and_leaves_no_store(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {name: x}\ndata: {train: y}\noptimizer: {lrr: 1}\n")
    assert "optimizer.lr" in finesweep("run", "a.yaml", status=2, cwd=tmp_path).stderr
    assert "no sweep" in finesweep("export", "a", "--out", "b", status=2, cwd=tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.yaml"]


@pytest.fixture
def installed(tmp_path):
    """The command, from a built wheel in an environment of its own that borrows only our dependencies."""
    source = tmp_path / "source"
    for name in ("engine", "finesweep", "orchestrator"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    install = ["--python", python, "install", "--no-deps", "--no-index", *source.glob("dist/*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    shutil.rmtree(source)
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "env" / "bin" / "finesweep"


def test_the_wheel_works_in_a_folder_with_its_own_engine(installed, tmp_path, tiny):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "engine.py").write_text("raise SystemExit('the wrong engine')")
    write_data(folder / "data.jsonl")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for arguments in (
        ["init", "--data", "data.jsonl", "--out", "mine.yaml"],
        ["run", "mine.yaml", "--set", f"model.name={tiny}", "--set", "search.trials=2", "--set", "train.steps=2"],
        ["report", "mine", "--out", "report.html"],
    ):
        done = subprocess.run([installed, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    assert {path.name for path in folder.iterdir()} == {"engine.py", "data.jsonl", "mine.yaml", "mlruns", "report.html"}

    python = [
        installed.with_name("python"),
        "-c",
        "import finesweep; print(len(finesweep.trials('mine', 'work/mlruns')))",
    ]
    assert subprocess.check_output(python, cwd=tmp_path, env=environment, text=True) == "2\n"
    beside = subprocess.run(python, cwd=folder, env=environment, capture_output=True, text=True)
    assert f"{folder / 'engine.py'} is in the way" in beside.stderr
