import io
import json
import math
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.failures.logs.diagnosis import diagnose
from engine.failures.logs.loss_lines import LossLineReader
from tests.engine.made_up_logs import FORMATS, HEALTHY, NAN, OOM, read, state, traceback, trainer
from tests.support import SHARED, needs_shared

CURVES = [
    ("none", [2.2, 1.7, 1.4, 1.5, 1.2, 1.1]),
    ("none", [2.2, 1.4, 1.2, 7.0, 6.5, 6.8, 6.6, 1.4, 1.1, 1.0]),
    ("none", [2.2, 1.4, NAN, 1.3, 1.2]),
    ("none", [0.7, 0.2, 0.03, 0.002, 0.0001, 0.0, 0.0, 0.0, 0.0]),
    ("nonfinite", [2.2, 1.7, NAN, NAN]),
    ("loss_collapse", [2.2, 1.7, 1.5, 0.0, 0.0, 0.0]),
    ("divergence", [1.6, 1.2, 1.0, 0.9, 0.9, 3.5, 6.9, 7.2, 7.1, 7.3]),
]


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same_verdicts(write):
    assert [read(write(losses)).mode for _, losses in CURVES] == [mode for mode, _ in CURVES]
    assert read(write([2.5, 1.25])).evidence.endswith("The last loss is 1.25.")


def overflows(*scales):
    return "".join(
        f"[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 0, reducing to {n}\n" for n in scales
    )


LOGS = {
    "scaler settles": ("none", overflows(*(2**n for n in range(32, 14, -1))) + HEALTHY),
    "scaler never settles": ("nonfinite", HEALTHY + overflows(16, 8, 4, 2, 1)),
    "early NaN norm": ("none", trainer([2.0, 2.0, 1.9, 1.7], [NAN, math.inf, 2.0, 1.0])),
    "norm never finite": ("nonfinite", trainer([2.0, 2.1, 1.9, 2.0, 2.05], [NAN] * 5)),
    "hidden NaN": ("loss_collapse", trainer([2.0, 0.0], [1.0, NAN])),
    "zero norm": ("no_gradient", trainer([2.0, 2.1, 1.9, 2.0], [0.0] * 4)),
    "norm not measured": ("none", trainer([2.0, 1.6, 1.3, 1.1], [0.0] * 4)),
    "flat loss": ("no_gradient", trainer([0.6931] * 8)),
    "policy loss": ("none", trainer([0.3, 0.0, 0.0, 0.0], [0.5, 0.4, 0.6, 0.3], reward=0.5)),
    "no labels": ("bad_data", "UserWarning: This instance will be ignored in loss calculation.\n" + trainer([0.0] * 4)),
    "NaN evaluation": ("nonfinite", HEALTHY + "{'eval_loss': 'nan'}\n" + HEALTHY),
    "two runs": ("none", trainer([0.3, 0.2, 0.2]) + "***** Running training *****\n" + trainer([6.0, 6.1, 5.6, 5.2])),
    "survived error": ("none", HEALTHY + traceback(OOM.format(2)) + HEALTHY),
    "error at exit": ("none", HEALTHY + "Exception ignored in: <function close>\n" + traceback("OSError: closed")),
    "import notice": ("oom_device", "libbitsandbytes_cpu.so: undefined symbol: cadam32bit\n" + OOM.format(2)),
    "settings": ("none", '"ddp_timeout": 1800,\n"logging_nan_inf_filter": true,\n' + HEALTHY),
    "collapse first": ("loss_collapse", trainer([2.0, 0, 0, 0]) + traceback("IndexError: piece id is out of range.")),
    "divergence, then NaN": ("divergence", trainer([1.2, 1.1, 1.0, 8, 11, 12, 12, NAN])),
    "killed on the bar's line": ("oom_host", " 10%|█ | 1/10 [00:01<00:09,  1.0s/it]Killed\n"),
    "strange error": ("unknown", HEALTHY + traceback("NameError: name 'x' is not defined")),
    "strange error first": ("unknown", traceback("mylib.Refused: no") + "Signal 6 (SIGABRT) received by PID 7"),
    "interrupted": ("unknown", HEALTHY + traceback("KeyboardInterrupt")),
    "cut off": ("unknown", HEALTHY + traceback("")),
    "ends on a NaN norm": ("nonfinite", trainer([2.0, 1.8, 1.7], [1.0, 0.9, NAN])),
    "ends on a zero norm": ("no_gradient", trainer([2.0, 1.8, 1.8], [1.0, 0.9, 0.0])),
    "ends on a steep rise": ("divergence", trainer([1.4, 1.1, 0.9, 7.5])),
    "finishes after a NaN norm": ("none", trainer([2.0, 1.8, 1.7], [1.0, 0.9, NAN]) + "{'train_runtime': 9.1}\n"),
    "no interface": (
        "environment",
        traceback("torch.distributed.DistBackendError: Bootstrap : no socket interface found"),
    ),
    "pickled state": ("environment", traceback("_pickle.UnpicklingError: Weights only load failed.")),
    "newer DeepSpeed": ("environment", traceback("AssertionError: no_sync context manager is incompatible with ZeRO")),
    "no peer access": (
        "unsupported",
        traceback("RuntimeError: peer access is not supported between these two devices"),
    ),
    "other tensors": (
        "bad_config",
        traceback("CheckpointError: Recomputed values for the following tensors have different metadata"),
    ),
    "sharded integers": ("dtype_mismatch", traceback("ValueError: Cannot flatten integer dtype tensors")),
    "row too long": (
        "bad_data",
        traceback("swift.llm.MaxLengthError: Current length of row(3000) is larger than the max_length(2048)."),
    ),
    "hang-up": (
        "crash",
        traceback("torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 1"),
    ),
    "prose": ("unknown", "Two eggs, a cup of flour and some milk.\n"),
    "empty": ("unknown", ""),
}


@pytest.mark.parametrize(("mode", "log"), LOGS.values(), ids=LOGS)
def test_a_log_is_named_by_its_first_lasting_cause(mode, log):
    assert read(log).mode == mode


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", " "),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "".join(f"[rank3]: {line}\n" for line in text.splitlines()),
        lambda text: "".join(f"    {line}\n" for line in text.splitlines()),
        lambda text: "".join(f"\x1b[0;31m{line}\x1b[0m\n" for line in text.splitlines()),
        lambda text: json.dumps({"stderr": text}),
    ],
    ids=["one line", "crlf", "ranks", "indented", "colours", "in JSON"],
)
def test_a_traceback_survives_pasting(rewrite):
    message = "RuntimeError: expected scalar type Half but found Float"
    verdict = read(rewrite(traceback(message, source='check("CUDA out of memory")')))
    assert (verdict.mode, verdict.evidence) == ("dtype_mismatch", message)


def test_a_notebook_traceback_is_not_named_by_its_source():
    log = (
        "KeyError      Traceback (most recent call last)\nCell In[4], line 2\n"
        "----> 2 step()\n      3 except torch.cuda.OutOfMemoryError:\n\nKeyError: 'messages'\n"
    )
    assert read(log).mode == "bad_data"


@pytest.mark.parametrize(
    ("log", "product"),
    [
        (traceback(OOM.format(48.93), "logits = logits.float()"), "102,400 tokens × 128,256"),
        ("cutoff_len: 102400\n" + OOM.format(48.93), "102,400 tokens × 128,256"),
        (traceback(OOM.format(4.64), "loss = cross_entropy(x, y)"), "8,192 tokens × 151,936"),
    ],
)
def test_the_logits_are_recognised(log, product):
    verdict = read(log)
    assert product in verdict.evidence
    assert "logits" in verdict.remedy


@pytest.mark.parametrize("source", ["scores = softmax(attn_logits)", "h = self.up_proj(x)"])
def test_a_size_alone_does_not_blame_the_logits(source):
    assert "logits" not in read(traceback(OOM.format(48.93), source)).evidence


def test_noisy_healthy_logs_are_not_flagged():
    rng = random.Random(0)
    logs = [trainer([2 * 0.99**step * rng.lognormvariate(0, 0.5) for step in range(40)]) for _ in range(50)]
    assert {read(log).mode for log in logs} == {"none"}


@pytest.mark.parametrize("filler", [" ", "x", "a few words "])
@pytest.mark.parametrize("length", [61_430, 65_520])
def test_a_message_is_found_where_a_long_line_is_cut(filler, length):
    assert read(f"{(filler * length)[:length]} No space left on device {' ' * 5000}.").mode == "disk_full"


def test_memory_does_not_grow_with_the_log():
    stream = io.StringIO(" " * 8_000_000 + state([1.0] * 3000 + [NAN], None))
    tracemalloc.start()
    try:
        assert diagnose(stream).evidence == "The loss is NaN or infinite from step 3001 on."
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@given(st.floats(), st.floats(min_value=0), st.sampled_from([str, json.dumps]), st.booleans())
def test_numbers_are_read_exactly(loss, norm, write, quoted):
    spell = repr if quoted else float
    entry = LossLineReader().add(write({"kl_loss": 3.0, "loss": spell(loss), "grad_norm": spell(norm)}))
    assert (repr(entry.loss), entry.grad_norm) == (repr(loss), norm)


FRAGMENTS = [
    "loss",
    "step",
    "grad_norm",
    ": ",
    "nan",
    "inf",
    "0",
    "-1",
    "1e999",
    "2.5",
    "\n",
    "\t",
    "{",
    "}",
    '"',
    "</tr>",
]


@given(st.lists(st.sampled_from([*FRAGMENTS, *(log for _, log in LOGS.values())]) | st.text(max_size=9), max_size=30))
def test_any_text_gets_a_verdict(pieces):
    verdict = read("".join(pieces))
    assert verdict.evidence and verdict.remedy


@needs_shared
def test_the_model_labelled_logs():
    records = [json.loads(line) for line in (SHARED / "failures/logs.jsonl").read_text("utf-8").splitlines()]
    assert [read(record["log"]).mode for record in records] == [record["mode"] for record in records]


def test_an_unknown_error_comes_with_its_library_and_the_versions():
    frame = '  File "/env/lib/python3.11/site-packages/trl/trainer/utils.py", line 3, in pad\n    raise Odd()\n'
    log = f"Transformers: 4.57.1\npeft==0.17.0\nTraceback (most recent call last):\n{frame}"
    found = read(log + "ZeroDivisionError: division by zero\n")
    assert found.mode == "unknown"
    assert all(words in found.evidence for words in ("Raised in trl", "transformers 4.57.1", "peft 0.17.0"))
