import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.made_up_logs import HEALTHY, NAN, OOM, read, traceback, trainer
from tests.support import SHARED, needs_shared

FATAL = traceback(OOM.format(2))
SUMMARY = "{'train_runtime': 9.0, 'train_loss': 1.8, 'epoch': 1.0}\n"
OPTIONAL = (
    'Traceback (most recent call last):\n  File "/v/site-packages/fast/__init__.py", line 5, in has_triton\n'
    "    import triton\nModuleNotFoundError: No module named 'triton'\n"
)
SHAPES = {
    "one line": "step {0} loss {1}\n",
    "two lines": "step: {0}\nloss: {1}\n",
    "epochs": "{{'loss': {1}, 'epoch': 0.0{0}}}\n",
    "headings": "Epoch {0}/9\nloss = {1}\n",
}


def steps(*numbers, shape=SHAPES["one line"]):
    return "".join(shape.format(number, round(2 - number / 20, 2)) for number in numbers)


def modes(log):
    return [run.mode for run in read(log).runs]


@pytest.mark.parametrize("shape", [*SHAPES.values(), "\r 9%|█| {0}/9 [00:01<00:09, 2.0it/s, loss={1}]\n"])
def test_losses_clear_a_traceback_only_if_they_go_on(shape):
    before = steps(1, 2, 3, 4, shape=shape) + FATAL
    assert modes(before + steps(5, 6, shape=shape)) == ["none"]
    assert modes(before + steps(1, 2, 3, 4, 5, 6, shape=shape)) == ["oom_device", "none"]
    assert modes(before + steps(3, 4, 5, 6, shape=shape)) == ["oom_device", "none"]


LOGS = {
    "first losses": (["oom_device", "none"], FATAL + HEALTHY),
    "only a summary": (["oom_device", "none"], FATAL + SUMMARY),
    "killed": (["oom_host", "none"], "Killed\n" + HEALTHY),
    "timed out": (["timeout", "none"], "Watchdog caught collective operation timeout\n" + HEALTHY),
    "started again": (["oom_device", "none"], HEALTHY + FATAL + "***** Running training *****\n" + HEALTHY),
    "two commands": (["oom_device", "bad_data"], FATAL + "$ python tune.py\n" + traceback("KeyError: 'text'")),
    "command quoted below": (["oom_device"], FATAL + "python tune.py --fp16\n"),
    "a notice": (["none"], "NCCL INFO mmap: Cannot allocate memory, using sockets\n" + HEALTHY),
    "two ranks": (["oom_device"], FATAL + FATAL),
    "retried": (["none"], FATAL + "Retrying with a batch of 4\n" + HEALTHY),
    "warned of": (["none"], "WARNING: the fused kernel failed to load\n" + FATAL + HEALTHY),
    "in a thread": (["none"], "Exception in thread Thread-2:\n" + traceback("OSError: closed") + HEALTHY),
    "a warning, then death": (["oom_device", "none"], "UserWarning: slow tokenizer\n" + FATAL + HEALTHY),
    "optional import": (["none"], OPTIONAL + HEALTHY),
    "optional import, then an error": (["oom_device"], OPTIONAL + FATAL),
    "steps counted by epoch": (["none"], "Epoch 1\n" + steps(1, 2, 3) + "Epoch 2\n" + steps(1, 2, 3)),
    "ranks out of order": (["none"], steps(1, 2, 3, 2, 3, 4)),
    "evaluation batches": (["none"], steps(1, 2, 3) + "eval step 1 loss 1.9\n" + steps(4, 5)),
    "recap": (["none"], HEALTHY + SUMMARY + "***** train metrics *****\n  train_loss = 1.8\nwandb: train/loss 1.7\n"),
    "failed save": (["disk_full"], HEALTHY + SUMMARY + traceback("OSError: No space left on device")),
    "healthy first": (["none", "nonfinite"], HEALTHY + SUMMARY + trainer([2.0, NAN])),
}


@pytest.mark.parametrize(("expected", "log"), LOGS.values(), ids=LOGS)
def test_a_log_is_divided_into_runs(expected, log):
    assert modes(log) == expected


@given(
    st.sampled_from(list(SHAPES.values())), st.lists(st.sampled_from(["none", "oom_device", "nonfinite"]), min_size=1)
)
def test_each_run_keeps_its_verdict_and_the_first_failure_leads(shape, expected):
    endings = {"none": "", "oom_device": FATAL, "nonfinite": shape.format(4, NAN)}
    verdict = read("".join(steps(1, 2, 3, shape=shape) + endings[mode] for mode in expected))
    assert [run.mode for run in verdict.runs] == expected
    assert verdict.mode == next((mode for mode in expected if mode != "none"), "none")


def test_each_run_has_its_own_settings():
    first, second = read("".join(f"python tune.py --micro_batch_size {size}\n{FATAL}" for size in (8, 1))).runs
    assert "now 8" in first.remedy
    assert "batch" not in second.remedy


@needs_shared
def test_the_logs_that_are_named_after_their_mode():
    paths = sorted((SHARED / "cases/logs").glob("*.log"))
    assert paths
    assert [read(path.read_text("utf-8")).mode for path in paths] == [path.name.partition("-")[0] for path in paths]


def test_endless_runs_are_not_all_kept():
    log = steps(1, 2) * 1100 + steps(1, 2) + FATAL + (steps(1, 2) + traceback("KeyError: 'text'")) * 50 + steps(1, 2, 3)
    verdict = read(log)
    assert (verdict.mode, verdict.error.mode, len(verdict.runs)) == ("oom_device", "bad_data", 1003)
