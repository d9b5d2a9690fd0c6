import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.failures.logs.settings import Settings
from tests.engine.made_up_logs import NAN, OOM, read, traceback, trainer
from tests.engine.plain import BASE

FATAL = traceback(OOM.format(2))
RISE = trainer([1.6, 1.2, 1.0, 0.9, 0.9, 3.5, 6.9, 7.2, 7.1, 7.3])
WRITERS = {
    "flags": lambda values: "python tune.py " + " ".join(f"--{name} {value}" for name, value in values.items()),
    "argv": lambda values: str([str(part) for name, value in values.items() for part in (f"--{name}", value)]),
    "yaml": lambda values: "\n".join(f"{name}: {value}" for name, value in values.items()),
    "json": lambda values: json.dumps(values, indent=2),
    "repr": lambda values: f"Namespace({', '.join(f'{name}={value}' for name, value in values.items())})",
}


@given(
    st.sampled_from(list(WRITERS.values())),
    st.fixed_dictionaries(
        {
            "per_device_train_batch_size": st.integers(1, 3),
            "max_seq_length": st.integers(64, 10**6),
            "gradient_checkpointing": st.booleans(),
            "load_in_4bit": st.booleans(),
        }
    ),
    st.booleans(),
)
def test_advice_follows_the_settings_however_they_are_written(write, values, below):
    remedy = read(f"{FATAL}{write(values)}\n" if below else f"{write(values)}\n{FATAL}").remedy
    assert f"`max_seq_length`, now {values['max_seq_length']};" in remedy
    assert ("smaller batch" in remedy) == (values["per_device_train_batch_size"] > 1)
    assert ("checkpointing" in remedy) != values["gradient_checkpointing"]
    assert ("4 bits" in remedy) != values["load_in_4bit"]
    assert set(re.findall(r"`(\w+\.\w+)[`:]", remedy)) <= BASE.flat().keys()


@pytest.mark.parametrize(
    "line",
    [
        "# load_in_4bit: true",
        "ValueError: You can't pass load_in_4bit=True here",
        '"max_length": 20,',
        "Tokenizer(model_max_length=131072, is_fast=True)",
        "--fp16_full_eval --bf16 False",
    ],
)
def test_what_only_looks_like_a_setting_is_not_read(line):
    settings = Settings()
    settings.add(line)
    assert settings == Settings()


@pytest.mark.parametrize(
    ("log", "wanted", "unwanted"),
    [
        ("llamafactory-cli train a.yaml\n" + FATAL, "`quantization_bit: 4`; `model.quantization: nf4`", "checkpoint"),
        ("axolotl train a.yml\n" + FATAL, "`sequence_len`; `data.cutoff_len`", "per_device"),
        ("***** Running training *****\n" + FATAL, "`gradient_checkpointing=True`", "sequence_len"),
        ("  Instantaneous batch size per device = 1\n" + FATAL, "Shorten", "batch"),
        (traceback(OOM.format(2), "w = dequantize_4bit(q)"), "smaller batch", "4 bits"),
        ("--finetuning_type full\n" + FATAL, "`finetuning_type: lora`", "4 bits"),
        ("--bf16 --deepspeed z2.json\n" + trainer([2.0, NAN]), "overlap_comm", "bf16"),
        ("GPU type: Tesla T4\n" + trainer([2.0, NAN]), "fp32", "bf16"),
        ("warmup_ratio=0.1,\nwarmup_steps=0,\nlearning_rate=0.002,\n" + RISE, "now 0.002", "Warm"),
        ('"log_history": [\n"learning_rate": 1e-07,\n' + RISE, "Lower the learning rate", "now"),
        ("axolotl\n" + traceback("ValueError: Target modules {'a'} not found"), "`lora_target_modules`", "spec in a"),
        (traceback("RuntimeError: expected scalar type Float but found Half"), "DataParallel", "8-bit"),
    ],
)
def test_advice_uses_the_tools_names_and_skips_what_is_so(log, wanted, unwanted):
    remedy = read(log).remedy
    assert wanted in remedy
    assert unwanted not in remedy


LONG = "--model_name_or_path Qwen/Qwen2.5-7B --cutoff_len 16384 --per_device_train_batch_size 2\n"
SCORES = traceback(OOM.format(56), "attn_weights = softmax(attn_weights)")


@pytest.mark.parametrize(
    ("log", "evidence", "remedy"),
    [
        (LONG + traceback(OOM.format(18.56)), "32,768 tokens × 152,064 vocabulary × 4 bytes", "loss in chunks"),
        (LONG + traceback(OOM.format(9.28)), "32,768 tokens × 152,064 vocabulary × 2 bytes", "use_liger_kernel"),
        (LONG + '"num_attention_heads": 28,\n' + SCORES, "2 × 28 heads × 16,384² tokens × 4", "attention kernel"),
        ("base_model: org/Llama-3-70B\n" + FATAL, "about 130 GiB in 16 bits", "4 bits"),
        (OOM.format(2) + " of which 1.15 GiB is free; this process has 18.00 GiB in use", "60 GiB", "nvidia-smi"),
        (traceback(OOM.format(2), "return nested_concat(a, b)"), "joining the outputs", "compute_metrics"),
    ],
)
def test_an_allocation_is_explained(log, evidence, remedy):
    verdict = read(log)
    assert evidence in verdict.evidence
    assert remedy in verdict.remedy


@pytest.mark.parametrize("settings", ["load_in_4bit: true", "deepspeed: zero3.json"])
def test_weights_that_fit_are_not_blamed(settings):
    assert "weights" not in read(f"base_model: org/Llama-3-70B\n{settings}\n{FATAL}").evidence


@pytest.mark.parametrize(("path", "mode"), [("/v/site-packages/trl/sft.py", "environment"), ("tune.py", "unknown")])
def test_a_wrong_call_is_the_installations_fault_only_inside_a_library(path, mode):
    log = traceback(
        f'  File "{path}", line 3, in step\n    go(a, b)\nTypeError: go() takes 1 positional argument but 2'
    )
    assert read(log).mode == mode
    outer = '  File "/v/site-packages/fire/core.py", line 1, in Fire\n'
    assert read(log.replace("last):\n", f"last):\n{outer}")).mode == mode


def test_an_uncaught_native_allocation_failure_is_not_healthy():
    assert (
        read("Trainable parameters 2M\nlibc++abi: [malloc_or_wait] Unable to allocate 64 bytes.").mode == "oom_device"
    )


@pytest.mark.parametrize(
    ("head", "learning_rate", "is_named"), [("", 1000.0, True), ("", 2e-4, False), ("optimizer: prodigy\n", 1.0, False)]
)
def test_an_absurd_learning_rate_is_read_from_the_loss_lines(head, learning_rate, is_named):
    verdict = read(head + trainer([9.0] * 9, [1.0] + [0.0] * 8, learning_rate=learning_rate))
    assert (verdict.mode, verdict.remedy.startswith("Lower the learning rate")) == ("no_gradient", is_named)
