import json
import subprocess
import sys

import pytest

from engine.data.sources import read_sources
from engine.errors import InputError
from orchestrator.cli.init import command as init
from orchestrator.spec.loading import load_spec, read_spec
from orchestrator.spec.machine import Machine, this_machine
from orchestrator.spec.starter import SMALL_MODEL, starter
from tests.support import ROOT, SHARED, finesweep, needs_shared


def first_example(spec):
    return [message["content"] for message in next(read_sources(load_spec(spec).data)).messages]


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"question": f"{n}+1?", "answer": str(n + 1)}) + "\n" for n in range(20)))
    return path


def test_the_command_writes_a_spec_and_does_not_overwrite_it(data, tmp_path):
    arguments = ("init", "--data", data, "--out", tmp_path / "specs" / "sums.yaml")
    assert "finesweep run" in finesweep(*arguments, cwd=ROOT).stdout
    spec = tmp_path / "specs" / "sums.yaml"
    assert "train: ../rows.jsonl" in spec.read_text()
    assert "guess" not in spec.read_text()
    assert first_example(spec) == ["0+1?", "1"]
    spec.write_text("mine")
    assert "--force" in finesweep(*arguments, status=2, cwd=ROOT).stderr
    assert spec.read_text() == "mine"
    init(spec, data, model="org/other", force=True)
    assert load_spec(spec).model.name == "org/other"


def test_nothing_heavy_is_imported(data, tmp_path):
    code = (
        "import sys; from pathlib import Path; from orchestrator.cli.init import command;"
        "command(*map(Path, sys.argv[1:]));"
        "assert not {'torch', 'transformers', 'optuna', 'mlflow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.yaml", data], check=True, cwd=ROOT, capture_output=True)


@pytest.mark.parametrize(
    ("table", "example"),
    [
        ("id,meaning,sentence\n1,a,b\n2,c,d\n", ["a", "b"]),
        ("Gold Label,前提,hypothesis\nno,甲,b\nyes,乙,d\n", ["前提: 甲\nhypothesis: b", "no"]),
        ("row id,lyric\n1,la la\n2,da da\n", ["la la"]),
    ],
)
def test_unknown_columns_get_a_guess_that_reads(table, example, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(table, encoding="utf-8")
    init(tmp_path / "a.yaml", tmp_path / "a.csv")
    assert "guess" in capsys.readouterr().out
    assert first_example(tmp_path / "a.yaml") == example


def test_given_templates_and_encoding_are_checked_and_kept(tmp_path):
    data, out = tmp_path / "a.csv", tmp_path / "a.yaml"
    data.write_text("x,y\ncafé,1\nthé,2\n", encoding="cp1252")
    for options, message in [
        ({}, "encoding"),
        ({"prompt": "{x}"}, "together"),
        ({"prompt": "{z}", "response": "{y}", "encoding": "cp1252"}, "'z'"),
    ]:
        with pytest.raises(InputError, match=message):
            init(out, data, **options)
    assert not out.exists()
    init(out, data, prompt="Q: {y} #\n", response="{x}", encoding="cp1252")
    assert first_example(out) == ["Q: 1 #\n", "café"]


@pytest.mark.parametrize(
    ("machine", "model", "trials"),
    [
        (Machine("cpu", "a CPU", 512), SMALL_MODEL, 6),
        (Machine("mps", "Apple silicon", 16), "Qwen/Qwen2.5-0.5B-Instruct", 16),
        (Machine("cuda", "T4", 15), "Qwen/Qwen2.5-1.5B-Instruct", 16),
        (Machine("cuda", "A100", 80), "Qwen/Qwen2.5-7B-Instruct", 16),
    ],
)
def test_the_spec_suits_the_machine(machine, model, trials, tmp_path):
    spec = read_spec(starter(None, tmp_path, {}, machine).text(), tmp_path / "a.yaml")
    assert (spec.model.name, spec.trial_count) == (model, trials)


def test_the_smallest_visible_gpu_counts(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-a, 81920, Large'\necho '1, GPU-b, 16384, Small'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert this_machine() == Machine("cuda", "Small", 16)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert this_machine() == Machine("cuda", "Large", 80)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert this_machine().backend != "cuda"


@needs_shared
@pytest.mark.parametrize(
    ("name", "templates"),
    [
        ("e2e_nlg/train.csv", ("{mr}", "{ref}")),
        ("advertisegen/dev.json", ("{content}", "{summary}")),
        ("gsm8k/train.jsonl", (None, None)),
        ("llamafactory/oaast_sft_zh.json", (None, None)),
        ("llamafactory/glaive_toolcall_en_demo.json", (None, None)),
        ("openai_chat/drone_training.jsonl", (None, None)),
        ("openai_chat/toy_chat_fine_tuning.jsonl", (None, None)),
        ("tinyshakespeare/input.txt", (None, None)),
    ],
)
def test_public_data(name, templates, tmp_path):
    init(tmp_path / "a.yaml", SHARED / "data" / name)
    data = load_spec(tmp_path / "a.yaml").data
    assert (data.prompt, data.response) == templates
    assert first_example(tmp_path / "a.yaml")
