import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from engine.config import FileSource
from engine.data.sources import read_sources
from engine.errors import InputError
from finesweep.cli import app
from finesweep.cli.preparing import init
from orchestrator.init.machine import Machine, this_machine
from orchestrator.init.starter import SMALL_MODEL, starter
from orchestrator.spec.loading import load_spec, read_spec
from tests.support import ROOT, SHARED, finesweep, needs_shared, use_pool


def first_example(spec):
    messages = next(read_sources(load_spec(spec).data)).messages
    return [message["content"] for message in messages if message["role"] != "system"]


@pytest.fixture(autouse=True)
def no_worker(request, monkeypatch):
    """Reading the model takes a worker and seconds, and has no part in how a file is read."""
    if "warm_pool" not in request.fixturenames:
        monkeypatch.setattr("orchestrator.init.writing.fit_to_model", lambda *_: None)


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"question": f"{n}+1?", "answer": str(n + 1)}) + "\n" for n in range(20)))
    return path


def test_the_command_writes_a_spec_and_does_not_overwrite_it(data, tmp_path, warm_pool, monkeypatch, capsys):
    use_pool(monkeypatch, warm_pool)
    spec = tmp_path / "specs" / "sums.yaml"
    init(spec, data)
    assert re.search(r"The sweep takes about \d+ minutes? on (?s:.*)finesweep run", capsys.readouterr().out)
    assert "train: ../rows.jsonl" in spec.read_text()
    assert "guess" not in spec.read_text()
    assert first_example(spec) == ["0+1?", "1"]
    spec.write_text("mine")
    assert "--force" in finesweep("init", "--data", data, "--out", spec, status=2, cwd=ROOT).stderr
    assert spec.read_text() == "mine"
    init(spec, data, model=str(tmp_path / "elsewhere"), force=True)
    assert load_spec(spec).model.name == str(tmp_path / "elsewhere")
    assert "left to `finesweep plan`" in capsys.readouterr().out


def test_nothing_heavy_is_imported_to_ask_a_question(tmp_path):
    (tmp_path / "a.csv").write_text("meaning,sentence\ncold,It froze.\nwarm,It thawed.\n")
    code = (
        "import sys, contextlib, finesweep; from finesweep.cli import own_this_process; own_this_process()\n"
        "with contextlib.suppress(finesweep.InputError): finesweep.init(sys.argv[1], data=sys.argv[2])\n"
        "assert 'orchestrator.init.columns' in sys.modules\n"
        "assert not {'torch', 'transformers', 'mlflow'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", code, tmp_path / "a.yaml", tmp_path / "a.csv"]
    subprocess.run(command, check=True, cwd=ROOT, capture_output=True)


def test_unclear_columns_are_shown_with_a_command_to_paste(tmp_path, monkeypatch):
    (tmp_path / "a b.csv").write_text("id,meaning,sentence\n1,cold,It froze.\n2,warm,It thawed.\n")
    asked = finesweep("init", "--data", "a b.csv", "--out", "a.yaml", status=2, cwd=tmp_path).stderr
    assert "  sentence  It froze.\n" in asked
    assert not (tmp_path / "a.yaml").exists()
    (line,) = (line for line in asked.splitlines() if line.startswith("  finesweep init"))
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(app, shlex.split(line)[1:]).exit_code == 0
    assert first_example(tmp_path / "a.yaml") == ["cold", "It froze."]


@pytest.mark.parametrize(
    ("typed", "example"),
    [
        ("\n\n", ["cold", "It froze."]),
        ("typo\nMeaning\nsentence\n", ["It froze.", "cold"]),
        ("\nnone\n", ["It froze."]),
    ],
)
def test_on_a_terminal_it_asks(typed, example, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("meaning,sentence\ncold,It froze.\nwarm,It thawed.\n")
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    with open(theirs) as typing, open(os.dup(theirs), "w") as screen, monkeypatch.context() as patch:
        patch.setattr("sys.stdin", typing)
        patch.setattr("sys.stdout", screen)
        init(tmp_path / "a.yaml", tmp_path / "a.csv")
    assert b"Which is the answer" in os.read(ours, 2**16)
    assert first_example(tmp_path / "a.yaml") == example


def test_a_file_that_is_sorted_by_class_is_judged_as_a_whole(started, capsys):
    spec = started({"text": f"t{n}", "category": "tracking" if n < 25_000 else "Returns"} for n in range(26_000))
    assert spec.search.objective == "f1"
    assert "   25,000  tracking\n    1,000  Returns\n" in capsys.readouterr().out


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
    ("machine", "model"),
    [
        (Machine("cpu", "a CPU", 512), SMALL_MODEL),
        (Machine("mps", "Apple silicon", 16), "Qwen/Qwen2.5-0.5B-Instruct"),
        (Machine("cuda", "T4", 15), "Qwen/Qwen2.5-1.5B-Instruct"),
        (Machine("cuda", "A100", 80), "Qwen/Qwen2.5-7B-Instruct"),
    ],
)
def test_the_spec_suits_the_machine(machine, model, tmp_path):
    spec = read_spec(starter(None, tmp_path, {}, machine).text(), tmp_path / "a.yaml")
    assert (spec.model.name, spec.stops_by_itself) == (model, machine.backend != "cpu")


def test_a_shorter_run_gets_higher_rates_on_all_layers_at_one_alpha(data, tmp_path):
    gpu = Machine("cuda", "T4", 15)
    short, long = (
        read_spec(starter(file, tmp_path, given, gpu).text(), tmp_path / "a.yaml")
        for file, given in ((FileSource(path=str(data)), {"data.train": str(data)}), (None, {}))
    )
    assert [spec.space.extremes("optimizer.lr") for spec in (short, long)] == [[3e-4, 9e-3], [1e-4, 3e-3]]
    assert (short.space.extremes("adapter.targets"), short.space.extremes("adapter.alpha")) == (["all"], [32])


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


@pytest.fixture
def started(tmp_path):
    def started(rows, **options):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        init(tmp_path / "a.yaml", tmp_path / "rows.jsonl", **options)
        return load_spec(tmp_path / "a.yaml")

    return started


@pytest.mark.parametrize(
    "row",
    [
        {"questionText": "q", "link": "https://example.org", "answerText": "a", "views": 3},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: no", "source": "web"},
        {"chat_id": 1, "conversation": [{"human": "q", "assistant": "a"}], "category": "facts"},
        {"title": "q", "chosen": "a", "rejected": "no"},
        {"text": "q", "summary": "a"},
        {"text": "q", "label": 0, "label_text": "a"},
        {"ask": "q", "reply": {"text": ["a"], "answer_start": [3]}},
        {"dialog": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}], "source": "web"},
    ],
)
def test_columns_that_are_not_in_doubt_need_no_question(started, row, tmp_path, capsys):
    started([row, row])
    assert first_example(tmp_path / "a.yaml") == ["q", "a"]
    assert "  user: q\n  assistant (trained): a\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row",
    [
        {"ask": "q", "response_a": "x", "response_b": "y", "winner": "b"},
        {"ask": "q", "response_0": "x", "response_1": "y", "better_response_id": 1},
        {"ask": "q", "x": "y", "rejected": "z"},
        {"Wrong Answers": "no", "Correct Answers": "a; aye", "Best Answer": "a", "Ask": "q"},
        {"task": "q", "badReply": "no", "goodReply": "a"},
        {"query": "SELECT 1", "question": "One?", "sql": {"select": 1}},
        {"premise": "a", "hypothesis": "b", "label": "no"},
        {"translation": {"en": "a", "de": "b"}},
        {"source": "a", "translation": {"en": "a", "de": "b"}},
        {"text": "a", "language": "en"},
        {"review": "a", "grade": 4},
        {"v1": "ham", "v2": "a"},
    ],
)
def test_columns_in_doubt_are_not_guessed(started, row):
    with pytest.raises(InputError, match=r"do not say what to train on(?s:.*)--response"):
        started([row, row])


@pytest.mark.parametrize(
    ("row", "loss", "objective"),
    [
        (lambda n: {"prompt": f"q{n}", "chosen": "a", "rejected": "b"}, "dpo", "preference_accuracy"),
        (lambda n: {"prompt": f"q{n}", "completion": f"a{n}", "label": n < 20}, "kto", "preference_accuracy"),
        (lambda n: {"ask": f"q{n}", "reply": f"a{n}", "thumbs": ["up", "down"][n % 2]}, "kto", "preference_accuracy"),
        (lambda n: {"prompt": f"q{n}", "completion": f"a{n}", "label": n > 0}, "sft", "eval_loss"),
        (lambda n: {"text": f"q{n}", "label": n % 2}, "sft", "f1"),
        (lambda n: {"text": f"q{n}", "intent": "abc"[n % 3]}, "sft", "f1"),
        (lambda n: {"text": f"q{n}", "intents": ["a", "b"][n % 2 :]}, "sft", "json_f1"),
        (lambda n: {"question": f"q{n}", "choices": ["x", "y"], "answer": n % 2}, "sft", "f1"),
        (lambda n: {"question": f"q{n}", "answer": n % 8}, "sft", "numeric_match"),
        (lambda n: {"text": f"q{n}", "language": "en", "id": n}, "sft", "eval_loss"),
    ],
)
def test_the_kind_of_data_decides_the_loss_and_the_objective(started, row, loss, objective, tmp_path):
    spec = started(map(row, range(40)))
    assert (spec.train.loss, spec.search.objective) == (loss, objective)
    assert ("train.beta" in spec.space.keys) == (loss != "sft")
    assert first_example(tmp_path / "a.yaml")[0].startswith("q")


@pytest.mark.parametrize(("bad", "loss", "batch_size"), [(0, "sft", 1), (20, "kto", 2)])
def test_long_examples_go_one_at_a_time_on_a_cpu_unless_kto_needs_a_second(tmp_path, bad, loss, batch_size):
    rows = ({"prompt": f"q{n} " * 1500, "completion": f"a{n}", "label": n >= bad} for n in range(40))
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    draft = starter(FileSource(path=str(data)), tmp_path, {"data.train": str(data)}, Machine("cpu", "a CPU", 16))
    train = read_spec(draft.text(), tmp_path / "a.yaml").train
    assert (train.loss, train.batch_size) == (loss, batch_size)


def test_the_cutoff_leaves_room_for_the_tools(started):
    tools = [{"name": f"tool_{n}", "description": "Does one thing to the device. " * 4} for n in range(30)]
    spec = started({"question": f"q{n}", "answer": "a", "tools": tools} for n in range(9))
    assert len(json.dumps(tools)) / 3 < spec.data.cutoff_len <= 4096


def test_a_table_with_no_header(tmp_path):
    data, out = tmp_path / "a.csv", tmp_path / "a.yaml"
    data.write_text("Too cold.,bad\nLovely.,good\n")
    with pytest.raises(InputError, match="no header"):
        init(out, data)
    init(out, data, header="text,label")
    assert first_example(out) == ["Too cold.", "bad"]


@pytest.mark.parametrize(
    ("more", "prompt"),
    [
        ({"Story": "Ann has two pens."}, "How many?\nAnn has two pens."),
        ({"instruction": "Count them."}, "How many?\nCount them."),
        ({"article": "Ann has two pens.", "options": ["1", "2"]}, "How many?\nAnn has two pens.\nA. 1\nB. 2"),
        ({"title": "Pens", "explanation": "One pen and one more pen make two pens."}, "How many?"),
        ({"text": "Below is a question to answer. ### How many? ### B"}, "How many?"),
    ],
)
def test_a_column_that_is_surely_part_of_the_question_joins_it(started, tmp_path, more, prompt):
    started([{"question": "How many?", "answer": "B"} | more] * 2)
    assert first_example(tmp_path / "a.yaml") == [prompt, "B"]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (lambda n: {"blurb": f"Ann has {n} pens in her bag.", "question": f"How many {n}?", "answer": n}, "blurb"),
        (lambda n: {"材料": f"小明有{n}个苹果他又买了两个苹果", "question": f"几个{n}", "answer": n}, "材料"),
        (lambda n: {"into": ["fr", "de"][n % 2], "input": f"word {n // 2}", "output": f"w{n}"}, "into"),
        (lambda n: {"task": "Reverse the word.", "input": f"ab{n}", "output": f"{n}ba"}, "task"),
        (lambda n: {"db_schema": "CREATE TABLE t (a INT)", "question": f"q{n}", "answer": n}, "db_schema"),
        (lambda n: {"code": f"print({n}+1)", "question": f"Output {n}?", "answer": n + 1}, "code"),
        (lambda n: {"brief": "Say it so that a child can follow.", "text": f"t{n}", "summary": f"s{n}"}, "brief"),
    ],
)
def test_a_column_that_may_be_part_of_the_question_is_asked_about(started, row, column):
    with pytest.raises(InputError, match=rf"'{column}' may be part of the question(?s:.*)--prompt '\{{{column}\}} "):
        started(map(row, range(20)))


def test_an_instruction_beside_the_turns_is_not_dropped(started):
    with pytest.raises(InputError, match=r"'instruction' may be part of the question.*'cases'"):
        started({"instruction": f"Double {n}.", "cases": [{"input": "", "output": str(2 * n)}]} for n in range(20))


def test_chats_with_no_answer_take_it_from_a_column_or_say_where_it_may_be(started, tmp_path):
    chat = [{"role": "user", "content": "q"}]
    with pytest.raises(InputError, match=r"no answer to train on(?s:.*)'gold' in 'checker'"):
        started([{"prompt": chat, "checker": {"kind": "rule", "gold": "a"}}] * 2)
    started([{"messages": chat, "ground_truth": "a"}] * 2)
    assert first_example(tmp_path / "a.yaml") == ["q", "a"]


def test_columns_that_only_sort_the_questions_stay_out_of_the_prompt(started, tmp_path):
    started({"problem": f"q{n}", "level": f"L{n % 3}", "topic": "ab"[n % 2], "solution": f"a{n}"} for n in range(20))
    assert first_example(tmp_path / "a.yaml") == ["q0", "a0"]
