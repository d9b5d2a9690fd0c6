"""Every setting reaches the live model or optimizer, or says that it cannot."""

import json
import shutil

import pytest
from safetensors import safe_open

from engine.errors import InputError
from engine.model.tiny import save_random_model
from tests.support import SHARED, needs_shared

GRID = {"search.sampler": "grid", "search.pruner": "none"}


def all_differ(trials):
    assert [trial.failure for trial in trials] == [None] * len(trials)
    assert all(attempt.outcome == "done" for trial in trials for attempt in trial.attempts)
    return len({round(trial.metrics["eval_loss"], 7) for trial in trials}) == len(trials) > 1


@pytest.mark.parametrize(
    ("key", "values", "others"),
    [
        ("seed", [0, 1], {}),
        ("model.precision", ["fp32", "bf16", "fp16"], {}),
        ("model.quantization", ["none", "int8", "nf4", "fp4"], {}),
        ("adapter.rank", [2, 4], {}),
        ("adapter.alpha", [4, 32], {}),
        ("adapter.dropout", [0, 0.3], {}),
        ("adapter.rslora", [False, True], {"model.quantization": "nf4"}),
        ("adapter.method", ["lora", "dora", "prefix"], {"model.quantization": "nf4"}),
        ("adapter.prefix_len", [2, 8], {"adapter.method": "prefix", "model.quantization": "int8"}),
        ("adapter.precision", ["fp32", "model"], {"model.precision": "bf16"}),
        ("optimizer.name", ["adamw", "adam", "sgd", "adamw_8bit"], {"optimizer.weight_decay": 0.1}),
        ("optimizer.eps", [1e-8, 1e-3], {}),
        ("optimizer.beta1", [0.5, 0.9], {}),
        ("optimizer.beta2", [0.5, 0.9], {}),
        ("optimizer.weight_decay", [0, 1], {}),
        ("optimizer.max_grad_norm", [0, 0.01], {"optimizer.name": "sgd"}),
        ("optimizer.loraplus_ratio", [1, 4], {"model.quantization": "int8"}),
        ("optimizer.schedule", ["constant", "linear", "cosine", "step"], {"optimizer.step_size": 2}),
        ("optimizer.warmup", [0, 0.5], {}),
        ("train.batch_size", [1, 3], {}),
        ("data.max_train_examples", [4, 16], {}),
    ],
)
def test_a_swept_setting_changes_what_is_learned(sweeps, key, values, others):
    assert all_differ(sweeps.run(GRID | others | {f"space.{key}": values}))


def test_the_int8_threshold_reaches_a_warm_model_and_its_limits_are_said_once(sweeps):
    trials = sweeps.run(GRID | {"model.quantization": "int8", "space.model.int8_threshold": [0, 0.5, 1.5]})
    assert all_differ(trials)
    assert len({trial.metrics["base_eval_loss"] for trial in trials}) == 3
    assert sweeps.output.count("model.int8_threshold has no effect on training on a CPU") == 1


def test_targets_decide_which_layers_are_saved(sweeps):
    trials = sweeps.run(GRID | {"space.adapter.targets": [["q_proj", "v_proj"], "mlp"]})
    files = [safe_open(sweeps.adapter(trial) / "adapter_model.safetensors", "np") for trial in trials]
    layers = [{name.split(".")[-3] for name in file.keys()} for file in files]  # noqa: SIM118
    assert layers == [{"q_proj", "v_proj"}, {"gate_proj", "up_proj", "down_proj"}]


def test_the_cutoff_changes_training_but_not_the_scored_tokens(sweeps):
    short, long = trials = sweeps.run(GRID | {"space.data.cutoff_len": [32, 128]})
    assert all_differ(trials)
    assert (short.counts.cut, long.counts.cut) == (32, 0)
    assert short.metrics["base_eval_loss"] == long.metrics["base_eval_loss"]
    assert "cutoff_len 32: 32 examples, 32 cut, 0 skipped" in sweeps.output


def test_the_execution_plan_does_not_change_what_is_learned(sweeps):
    space = {"space.execution.micro_batch_size": [1, 3], "space.execution.checkpointing": ["none", "offload"]}
    trials = sweeps.run(GRID | space) + sweeps.run({"execution.compile": "graphs"}, name="fixed-size")
    assert len({trial.attempts[-1].plan for trial in trials}) == 5
    assert [t.metrics["eval_loss"] for t in trials] == pytest.approx([trials[0].metrics["eval_loss"]] * 5, abs=1e-5)


def test_what_the_libraries_cannot_do_is_unsupported_by_name(sweeps):
    dora, lora = sweeps.run(GRID | {"model.quantization": "int8", "space.adapter.method": ["dora", "lora"]})
    assert (dora.failure.mode, lora.state) == ("unsupported", "complete")
    assert "DoRA on an int8 base" in dora.failure.evidence


@pytest.mark.parametrize("method", ["lora", "dora", "prefix"])
def test_init_from_continues_an_adapter(sweeps, method):
    (first,) = sweeps.run({"adapter.method": method, "adapter.rank": 2})
    space = {"adapter.init_from": str(sweeps.adapter(first)), "space.optimizer.lr": [1e-12, 0.005]}
    still, moved = sweeps.run(GRID | space, name="more")
    assert still.config.adapter.method == method
    assert still.metrics["eval_loss"] == pytest.approx(first.metrics["eval_loss"], abs=1e-5)
    assert moved.metrics["eval_loss"] < first.metrics["eval_loss"] - 1e-4


def test_with_no_held_out_data_all_of_it_is_trained(sweeps):
    (trial,) = sweeps.run({"data.eval": "none", "train.steps": None, "train.epochs": 1})
    assert (trial.state, trial.counts.examples, trial.metrics["steps"]) == ("complete", 40, 10)
    assert trial.public()["metrics"]["eval_loss"] is None
    assert sweeps.adapter(trial).exists()


def test_models_with_different_templates_are_ranked_by_bits_per_byte(sweeps, tiny):
    bare = save_random_model(sweeps.folder / "bare", "gpt2", max_position_embeddings=128)
    (bare / "chat_template.jinja").unlink()
    settings = GRID | {"space.model.name": [str(tiny), "./bare"], "data.cutoff_len": 48}
    with pytest.raises(InputError, match="eval_bits_per_byte"):
        sweeps.run(settings)
    trials = sweeps.run(settings | {"search.objective": "eval_bits_per_byte"})
    assert all_differ(trials)
    assert sweeps.output.count("Held-out data at 48 tokens: 8 examples, 0 cut") == 2
    # A token here is a byte, and a random model knows nothing of it.
    assert all(8 < trial.metrics["base_eval_bits_per_byte"] < 10 for trial in trials)


def test_remote_code_runs_only_when_trusted(sweeps, tiny):
    folder = shutil.copytree(tiny, sweeps.folder / "remote")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    declared = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | declared))
    with pytest.raises(InputError, match="trust_remote_code: true"):
        sweeps.run({"model.name": str(folder)})
    (trial,) = sweeps.run({"model.name": str(folder), "model.trust_remote_code": True})
    assert (trial.state, trial.attempts[0].plan.packed) == ("complete", False)


@needs_shared
@pytest.mark.parametrize(
    ("file", "prompt", "response"),
    [
        ("advertisegen/dev.json", "文案：{content}", "{summary}"),
        ("e2e_nlg/dev.csv", "Describe: {mr}", "{ref}"),
        ("gsm8k/test.jsonl", None, None),
        ("llamafactory/glaive_toolcall_en_demo.json", None, None),
        ("llamafactory/oaast_sft_zh.json", None, None),
        ("openai_chat/drone_training.jsonl", None, None),
        ("openai_chat/toy_chat_fine_tuning.jsonl", None, None),
        ("tinyshakespeare/input.txt", None, None),
    ],
)
def test_public_data_trains_as_it_is(sweeps, file, prompt, response):
    data = {"data.train": str(SHARED / "data" / file), "data.prompt": prompt, "data.response": response}
    (trial,) = sweeps.run(data | {"data.cutoff_len": 256, "data.max_eval_examples": 8})
    assert trial.metrics["eval_loss"] < trial.metrics["base_eval_loss"]
