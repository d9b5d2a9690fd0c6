import errno
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.failures.signatures import match_error, match_signal

MESSAGES = {
    "oom_device": [
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: Invalid buffer size: 18.00 GB",
        "OutOfMemoryError: XPU out of memory.",
    ],
    "oom_host": [
        "MemoryError",
        "MemoryError: ",
        "RuntimeError: std::bad_alloc",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "OSError: [Errno 12] Cannot allocate memory",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.",
        "run.sh: line 4:  8123 Killed                  python tune.py",
        "RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed.",
    ],
    "nonfinite": [
        "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0",
        "RuntimeError: Function 'LogSoftmaxBackward0' returned nan values in its 0th output.",
    ],
    "no_gradient": ["ValueError: optimizer got an empty parameter list"],
    "dtype_mismatch": [
        "RuntimeError: expected scalar type Half but found Float",
        "ValueError: Attempting to unscale FP16 gradients.",
        "RuntimeError: expected m1 and m2 to have the same dtype, but got: float != c10::BFloat16",
        "RuntimeError: Input type (float) and bias type (c10::Half) should be the same",
        "RuntimeError: FlashAttention only support fp16 and bf16 data type",
    ],
    "device_mismatch": [
        "RuntimeError: Expected a 'cuda' device type for generator but found 'cpu'",
        "RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
        "NotImplementedError: Cannot copy out of meta tensor; no data!",
    ],
    "unsupported": [
        "AttributeError: 'NoneType' object has no attribute 'int4WeightExtractionHalf'",
        "RuntimeError: function W8A16LinearCPUBackward returned an incorrect number of gradients (expected 5, got 4)",
        "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'",
        "AssertionError: Torch not compiled with CUDA enabled",
    ],
    "bad_config": [
        "AttributeError: 'ChatGLMModel' object has no attribute 'prefix_encoder'",
        "ValueError: Target modules {'qkv'} not found in the base model.",
        "OSError: me/typo is not a local folder and is not a valid model identifier",
        "TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'evaluation_strategy'",
    ],
    "bad_data": [
        "IndexError: piece id is out of range.",
        "IndexError: index out of range in self",
        "KeyError: 'instruction'",
    ],
    "bad_model": [
        "SafetensorError: Error while deserializing header: header too large",
        "_pickle.UnpicklingError: invalid load key, 'v'.",
        "FileNotFoundError: No such file or directory: base/model-00002-of-00004.safetensors",
    ],
    "environment": [
        "ModuleNotFoundError: No module named 'einops'",
        "OSError: libcudnn.so.9: cannot open shared object file: No such file or directory",
        "AttributeError: module 'torch.amp' has no attribute 'GradScaler'",
        "RuntimeError: Error building extension 'fused_lamb'",
        "OSError: [Errno 98] Address already in use",
        "CUDAMismatchException: Installed CUDA version 12.4 does not match the version torch was compiled with 11.8",
    ],
    "timeout": ["slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-03-01T10:00:00 DUE TO TIME LIMIT ***"],
    "crash": [
        "Fatal Python error: Segmentation fault",
        "RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)",
    ],
    "disk_full": [f"OSError: {OSError(code, os.strerror(code))}" for code in (errno.ENOSPC, errno.EDQUOT)],
}
CASES = [(mode, message) for mode, messages in MESSAGES.items() for message in messages]


def traceback(message, source="loss = model(**batch).loss"):
    return f'Traceback (most recent call last):\n  File "tune.py", line 9, in main\n    {source}\n{message}\n'


@pytest.mark.parametrize(("mode", "message"), CASES)
def test_a_message_is_named_alone_and_in_a_traceback(mode, message):
    assert match_error(message).mode == mode
    assert match_error(traceback(message)).mode == mode


@pytest.mark.parametrize(
    ("message", "evidence"),
    [
        (
            "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of "
            "23.64 GiB of which 812.00 MiB is free. 16.00 GiB allowed; Of the allocated memory 14.9 GiB is allocated",
            "CUDA out of memory: tried to allocate 2.50 GiB, 23.64 GiB capacity, 16.00 GiB allowed, 812.00 MiB free.",
        ),
        (
            "RuntimeError: MPS backend out of memory (MPS allocated: 17.10 GB, other allocations: 1.01 GB, "
            "max allowed: 18.13 GB). Tried to allocate 256.00 MB on private pool.",
            "MPS backend out of memory: tried to allocate 256.00 MB, 18.13 GB capacity.",
        ),
    ],
)
def test_out_of_memory_evidence_has_the_request_and_the_capacity(message, evidence):
    assert match_error(message).evidence == evidence


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ZeroDivisionError: division by zero",
        "lib.py:3: UserWarning: bitsandbytes was compiled without GPU support.",
        "[W301 10:00:00.1 CUDACachingAllocator.cpp:1] CUDA out of memory",
        "Installed CUDA version 12.4 does not match the version torch was compiled with 12.1, accepting it",
        "NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
        traceback("OSError: [Errno 22] Invalid argument"),
        'File "site-packages/peft/model.py", line 3, in wrap\nTypeError: f() got an unexpected keyword argument',
        "CUDA out of memory at batch size 16, retrying with 8",
        traceback("NameError: name 'torch' is not defined", source="except torch.cuda.OutOfMemoryError:"),
    ],
)
def test_warnings_quoted_source_and_strange_errors_do_not_match(text):
    assert match_error(text) is None


def test_the_cause_wins_over_its_effects_in_either_order():
    cause, effect = (
        traceback("RuntimeError: CUDA error: out of memory"),
        "Watchdog caught collective operation timeout\n",
    )
    assert match_error(cause + effect).mode == match_error(effect + cause).mode == "oom_device"
    assert match_error(cause + traceback("OSError: No space left on device")).mode == "oom_device"
    assert match_error(traceback("NameError: x") + effect) is None


def test_an_exception_that_wraps_an_unknown_one_is_read():
    chain = "\nDuring handling of the above exception, another exception occurred:\n\n"
    assert match_error(traceback("queue.Empty: ") + chain + traceback("TimeoutError: no batch")).mode == "timeout"


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("ImportError: cannot import name 'Cache' from 'transformers.utils'", "installed trl and transformers"),
        ("ModuleNotFoundError: No module named 'torch._six'", "installed trl and torch"),
        ("ModuleNotFoundError: No module named 'rich'", "has no rich"),
        ("ImportError: /v/site-packages/vllm/_C.abi3.so: undefined symbol: _ZN2at", "vllm was compiled against"),
    ],
)
def test_the_libraries_at_odds_are_named(message, advice):
    assert advice in match_error(f'  File "/v/site-packages/trl/core.py", line 2, in <module>\n{message}').remedy


def test_only_fatal_signals_are_crashes():
    for name in ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE"):
        finding = match_signal(getattr(signal, name))
        assert finding.mode == "crash"
        assert name in finding.evidence
    assert [match_signal(number) for number in (signal.SIGKILL, signal.SIGTERM, 0, 999)] == [None] * 4


@given(st.sampled_from(CASES), st.text("abc xyz\n", max_size=2000))
def test_surrounding_output_changes_nothing(case, noise):
    finding = match_error(f"{noise}\n{case[1]}\n{noise}")
    assert finding.mode == case[0]
    assert len(finding.evidence) < 410
