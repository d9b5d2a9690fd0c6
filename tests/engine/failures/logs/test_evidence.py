"""A verdict needs evidence, and a failure is named in whatever words it comes."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.failures.signatures import match_error
from tests.engine.log_forms import ELASTIC, FALLING, FORMS, STEPS, SYSTEM, nccl, raised
from tests.engine.made_up_logs import FORMATS, HEALTHY, NAN, OOM, read, traceback, trainer

CASES = {f"{name}-{number}": log for name, logs in FORMS.items() for number, log in enumerate(logs)}
SUMMARY = "{'train_runtime': 9.1}\n"
CLOSING = f"{ELASTIC}multiprocessing/api.py:897] Sending process 12 closing signal SIGTERM\n"
NO_ROUTE = nccl(SYSTEM, "socketStartConnect: Connect to 192.0.2.1<41> failed : No route to host")


@pytest.mark.parametrize("name", CASES)
def test_other_forms_of_each_failure_are_named(name):
    assert read(CASES[name]).mode == name.partition("-")[0]


@pytest.mark.parametrize("log", FORMS["unknown-no-evidence"])
def test_a_log_without_evidence_says_so_and_is_no_failure(log):
    verdict = read(log)
    assert "does not show" in verdict.evidence
    assert "Nothing to change" not in verdict.remedy
    assert verdict.error is None
    assert read(f"{log}{SUMMARY}").mode == "none"


@given(st.sampled_from(list(FORMATS.values())), st.floats(0.01, 12), st.integers(1, 2))
def test_a_loss_or_two_that_do_not_fall_are_never_healthy(write, loss, count):
    assert read(write([round(loss, 3)] * count)).mode == "unknown"


def test_only_a_finished_run_is_said_to_need_nothing():
    assert "does not show that the run finished" in read(HEALTHY).remedy
    assert read(HEALTHY + SUMMARY).remedy == "Nothing to change."
    assert read(trainer([1.0, 1.1, 1.2, 1.3, 1.4, 1.5]) + SUMMARY).mode == "unknown"


def test_a_run_without_evidence_does_not_hide_a_later_failure():
    verdict = read(trainer([2.0]) + "***** Running training *****\n" + traceback(OOM.format(2)))
    assert (verdict.mode, [run.mode for run in verdict.runs]) == ("oom_device", ["unknown", "oom_device"])


@pytest.mark.parametrize("entries", [5, 8, 15])
def test_sparse_noisy_curves_seldom_read_as_divergence(entries):
    rng = random.Random(entries)
    levels = [1 + 1.2 * math.exp(-4 * entry / entries) for entry in range(entries)]
    modes = [read(trainer([level * rng.lognormvariate(0, 0.25) for level in levels])).mode for _ in range(200)]
    assert modes.count("divergence") < 10
    assert modes.count("none") > 130


ORDER = {
    "an error after a stray notice": ("unknown", "Terminated\n" + traceback("ValueError: no")),
    "a rank that exits by itself": ("unknown", f"{CLOSING}E0704 api.py:869] failed (exitcode: 1) local_rank: 0\n"),
    "a rank that is killed": ("oom_host", f"{CLOSING}E0704 api.py:869] failed (exitcode: -9) local_rank: 0\n"),
    "stopped for its curve": ("divergence", STEPS([4.2, 2.6, 1.9, 1.7, 2.1, 2.6, 3.2]) + "Terminated\n"),
    "a signal that it survives": ("none", FALLING + "Terminated\n" + trainer([1.4, 1.3])),
    "a peer that is killed": ("oom_host", f"{NO_ROUTE}failed (exitcode: -9) local_rank: 1\n"),
    "an abort after no route": ("environment", f"{NO_ROUTE}Aborted (core dumped)\n  exitcode  : -9 (pid: 4)\n"),
    "a peer that hangs up": ("crash", nccl(SYSTEM, "socketProgress: Connection closed by remote peer n2<4410>")),
    "no collective at fault": ("unknown", "curl: No route to host\n" + traceback("ValueError: no")),
    "an error in fp16's first steps": ("unknown", trainer([2.0, 2.0], [NAN] * 2) + traceback("ValueError: no")),
    "a library refuses a setting": ("unknown", raised("ValueError: beta is -1", "trl/trainer/dpo_trainer.py:check")),
    "a library trips on a row": ("bad_data", raised("IndexError: list index", "llamafactory/data/converter.py:call")),
    "in a clone": (
        "environment",
        traceback('  File "/data/LLaMA-Factory/src/llamafactory/model/patcher.py", line 8, in go\nKeyError: 3'),
    ),
    "the user's own typo": ("unknown", raised("NameError: name 'modle' is not defined")),
}


@pytest.mark.parametrize(("mode", "log"), ORDER.values(), ids=ORDER)
def test_weak_evidence_gives_way(mode, log):
    assert read(log).mode == mode


def test_a_network_fault_is_quoted_with_the_general_error():
    verdict = read(NO_ROUTE)
    assert "unhandled system error" in verdict.evidence and "No route to host" in verdict.evidence
    assert "NCCL_SOCKET_IFNAME" in verdict.remedy


@pytest.mark.parametrize(
    "log", [*FORMS["environment-unsloth"], *FORMS["environment-import"], *FORMS["nonfinite-gradient"]]
)
def test_live_trials_take_no_guess(log):
    assert match_error(log) is None
    assert read(log).error.mode == "unknown"


def skipped_steps(notice):
    return "".join(notice.format(2 ** (31 - step)) + trainer([2 + step % 3 / 20], [0.0]) for step in range(20))


OVERFLOW = "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 0, reducing to {}\n"
STARTS = [skipped_steps(OVERFLOW), "train.py --deepspeed zero2.json --fp16\n" + skipped_steps(""), skipped_steps("")]


@pytest.mark.parametrize("start", STARTS, ids=["notices", "flags", "no sign"])
def test_the_steps_that_deepspeed_skips_are_no_failure(start):
    training = trainer([2 * 0.97**step for step in range(30)], [1.0] * 30)
    assert read(start + training).mode == "none"
    assert read(start + training + trainer([0.8], [0.0])).mode == "none"
    assert read(start + traceback(OOM.format(2))).mode == "oom_device"
    assert read(start + trainer([2.0, 2.1] * 15, [0.0] * 30)).mode == "no_gradient"


def test_a_log_that_ends_while_deepspeed_skips_shows_nothing():
    assert [read(start).error for start in STARTS[:2]] == [None, None]
    assert read(STARTS[0]).mode == "unknown"


@pytest.mark.parametrize("end", [SUMMARY, "Training completed.\n"])
@pytest.mark.parametrize("start", STARTS, ids=["notices", "flags", "no sign"])
def test_a_run_that_finishes_with_every_step_skipped_learned_nothing(start, end):
    assert read(start + end).mode == "no_gradient"


@pytest.mark.parametrize("line", ["Epoch 1: Training complete", "Training finished for epoch 2"])
def test_the_end_of_an_epoch_is_not_the_end_of_the_run(line):
    assert read(f"{line}\n").mode == "unknown"
    assert len(read(f"{FALLING}{line}\n{trainer([1.4, 1.3])}").runs) == 1


@pytest.mark.parametrize(
    "line", ["Command terminated by signal 15", "trainer-1 exited with code 143", "mpirun: Forwarding signal 15 to job"]
)
def test_a_wrapper_reports_the_signal(line):
    assert read(f"{FALLING}{line}\n").mode == "crash"


def test_a_schedulers_time_limit_is_not_blamed_on_the_ranks():
    verdict = read(f"{FALLING}slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00:00 DUE TO TIME LIMIT ***\n")
    assert verdict.mode == "timeout"
    assert "--time" in verdict.remedy and "ddp_timeout" not in verdict.remedy


@pytest.mark.parametrize("message", ["9120 tokens is more than sequence_len", "input too long: 5310"])
def test_over_long_data_gets_its_own_remedy(message):
    assert "longer than the limit" in read(raised(f"ValueError: {message}", "axolotl/utils/trainer.py:check")).remedy


@pytest.mark.parametrize("field", ["lr {:.1e}", "| learning rate: {:.1E} |", "Learning Rate {:g},"])
def test_an_absurd_learning_rate_is_read_however_it_is_logged(field):
    def remedy(learning_rate):
        line = f"grad_norm 0.0 {field.format(learning_rate)}\n"
        return read("".join(f"step {step} loss {9 + step % 3 / 20} {line}" for step in range(30))).remedy

    assert "from 1000 to" in remedy(1000)
    assert "learning rate" not in remedy(1e-4)
