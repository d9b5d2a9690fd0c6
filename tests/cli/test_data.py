import json
import os
import subprocess

from tests.support import COMMAND, finesweep


def test_prints_records_and_counts_skipped_rows_without_torch(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("问 题;ref\n你好;007\nb;\n", encoding="gb18030")
    options = ["--prompt", "Q: {问 题}", "--response", "{ref}", "--system", "s", "--encoding", "gb18030"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONIOENCODING": "ascii"}
    done = finesweep("data", path, *options, env=environment, encoding="utf-8")
    turns = [("system", "s"), ("user", "Q: 你好"), ("assistant", "007")]
    assert json.loads(done.stdout) == {"messages": [{"role": role, "content": text} for role, text in turns]}
    assert f"Skipped 1 row: no answer to train on (first at {path}, line 3)" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "engine.data.sources" in imported
    assert not imported & {"torch", "transformers", "datasets", "pyarrow"}


def test_a_broken_file_is_bad_input(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": }\n')
    assert "a.jsonl, line 2: invalid JSON" in finesweep("data", tmp_path / "a.jsonl", status=2).stderr


def test_quiet_on_a_closed_pipe(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 20_000)
    with subprocess.Popen(
        [*COMMAND, "data", tmp_path / "a.jsonl"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
