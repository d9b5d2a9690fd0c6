"""A user's own metric, in its own process."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from engine.errors import InputError
from engine.protocol import Answer
from orchestrator.base.functions import source_digest
from orchestrator.metrics.judge import JudgeConfig
from orchestrator.metrics.scoring import MetricError, score_of
from orchestrator.spec.objectives import Objective, load_metrics

ANSWERS = [Answer(prompt="", answer="abc", reference="ab", row={"n": 7})]
SCORE = "def score(answers, references):\n    return {}\n"
SEVEN = "seven = 7\n"
POOL = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from {} import seven

def one(answer):
    return seven

def score(answers, references):
    with ProcessPoolExecutor(1, multiprocessing.get_context({!r})) as pool:
        return sum(pool.map(one, answers))
"""
ALARM = """
import signal, time

def score(answers, references):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(30)
    except ZeroDivisionError:
        return 7
"""


@pytest.fixture
def load(tmp_path):
    def load(files, name="mine:score"):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)
        return load_metrics([Objective(name=name)], tmp_path, JudgeConfig(), tmp_path)[0]

    return load


def importing(module):
    return f"from {module} import seven\n" + SCORE.format("seven")


@pytest.mark.parametrize(
    ("module", "files"),
    [
        ("mine", {"mine.py": ALARM}),
        ("mine", {"mine.py": "def score(answers, references, rows):\n    return rows[0]['n']"}),
        ("mine", {"mine.py": importing(".helpers"), "helpers.py": SEVEN}),
        ("task.mine", {"task/mine.py": importing(".helpers"), "task/helpers.py": SEVEN, "task/__init__.py": ""}),
        ("task.mine", {"task/mine.py": importing("..helpers"), "helpers.py": SEVEN}),
        ("datasets.mine", {"datasets/mine.py": SCORE.format(7)}),
        ("mine", {"mine.py": importing("datasets"), "datasets.py": SEVEN}),
        ("mine", {"mine.py": importing("engine.config"), "engine/config.py": SEVEN, "engine/__init__.py": ""}),
        ("engine.mine", {"engine/mine.py": importing("engine.config"), "engine/config.py": SEVEN}),
        (
            "engine",
            {"engine.py": "from finesweep.metrics import json_f1\n" + SCORE.format("7 * json_f1(['1'], ['1'])")},
        ),
        ("statistics", {"statistics.py": "import fractions\n" + SCORE.format(7), "numbers.py": "1 / 0"}),
        ("mine", {"mine.py": POOL.format("helpers", "fork"), "helpers.py": SEVEN}),
        ("mine", {"mine.py": POOL.format(".helpers", "spawn"), "helpers.py": SEVEN}),
        ("mine", {"mine.py": POOL.format("datasets", "forkserver"), "datasets.py": SEVEN}),
        ("mine", {"mine.py": "import argparse\nargparse.ArgumentParser().parse_args()\n" + SCORE.format(7)}),
    ],
)
def test_what_works_in_a_script_works_from_a_sweeps_thread(load, tmp_path, module, files):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(score_of, load(files, f"{module}:score"), ANSWERS).result() == 7
    assert not list(tmp_path.rglob("__pycache__"))


def test_what_it_prints_goes_to_standard_error(load, capfd):
    score_of(load({"mine.py": "import os\nprint('one')\n" + SCORE.format("os.system('echo two')")}), ANSWERS)
    assert capfd.readouterr() == ("", "one\ntwo\n")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("os._exit(3)", "exited with status 3"), ("os.kill(os.getpid(), 9)", "signal 9"), ("sys.exit(1)", "SystemExit")],
)
def test_a_function_that_ends_its_process_fails_only_that_call(load, fault, words):
    metric = load({"mine.py": "import os, sys\n" + SCORE.format(f"7 if len(answers) == 1 else {fault}")})
    with pytest.raises(MetricError, match=words):
        score_of(metric, ANSWERS * 2)
    assert score_of(metric, ANSWERS) == 7


def test_an_edit_does_not_take_effect_in_the_middle_of_a_run(load, tmp_path):
    metric = load({"mine.py": "import os\n" + SCORE.format("7 if len(answers) == 1 else os._exit(1)")})
    (tmp_path / "mine.py").write_text(SCORE.format(8))
    assert score_of(metric, ANSWERS) == 7
    for words in ("exited", "edited"):
        with pytest.raises(MetricError, match=words):
            score_of(metric, ANSWERS * 2)


@pytest.mark.parametrize(
    ("text", "words"), [("def score(", "SyntaxError"), ("score = 1", "not a function"), ("", "no attribute 'score'")]
)
def test_a_function_that_cannot_be_loaded_is_refused(load, text, words):
    with pytest.raises(InputError, match=f"cannot load mine:score.*{words}"):
        load({"mine.py": text})


def test_its_process_ends_with_the_metric(load):
    metric = load({"mine.py": "import os\n" + SCORE.format("os.getpid()")})
    process = int(score_of(metric, ANSWERS))
    assert process != os.getpid() and psutil.pid_exists(process)
    del metric
    gc.collect()
    assert not psutil.pid_exists(process)


def test_its_revision_follows_the_code_that_it_imports(load):
    first = load({"mine.py": importing("helpers"), "helpers.py": SEVEN}).revision
    assert load({"other.py": SEVEN}).revision == first != load({"helpers.py": "seven = 8\n"}).revision


def test_a_programs_function_is_known_by_its_code():
    same = [source_digest(lambda a, r: max(x in {"a", "b"} for x in a))]
    same.append(source_digest(partial(lambda a, r: max(x in {"a", "b"} for x in a))))
    assert same[0] == same[1] != source_digest(lambda a, r: max(x in {"a", "c"} for x in a))
