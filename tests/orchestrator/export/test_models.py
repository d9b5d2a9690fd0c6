"""Multimodal checkpoints, mixtures and new tokens, from `init` and `plan` to `export`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import finesweep
from engine.errors import FinesweepError, InputError
from engine.model.libraries import transformers
from engine.model.tiny import byte_tokenizer
from tests.engine.families import save_family, save_quantized
from tests.orchestrator.trials import GRID, run_card, stock_loss
from tests.support import write_spec

NEW = [f"<new{n}>" for n in range(7)]


@pytest.fixture(scope="module")
def base_model(tiny, tmp_path_factory):
    """Its template ends a turn with <end>, but it stops only on <begin>."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("base") / "model")
    changes = {"config": {"eos_token_id": 0}, "generation_config": {"eos_token_id": 0}}
    for name, values in (changes | {"tokenizer_config": {"eos_token": "<begin>"}}).items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | values))
    return folder


def exported_loss(sweeps, out):
    loaded = run_card(sweeps.folder / out)
    return loaded["model"], stock_loss(
        loaded["model"], loaded["tokenizer"], sweeps.store.sweep("sweep") / "held_out.jsonl"
    )


def test_a_multimodal_export_acts_on_the_named_class_and_is_checked(sweeps, command, tmp_path):
    (trial,) = sweeps.run({"model.name": str(save_family(tmp_path / "model", "qwen3_5"))})
    assert len(trial.attempts) == 1
    for out, flags in (("adapter", []), ("merged", ["--merged"])):
        command("export", "sweep", "--out", out, *flags)
        model, loss = exported_loss(sweeps, out)
        assert any(type(module).__name__ == "Qwen3_5ForConditionalGeneration" for module in model.modules())
        assert loss == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)

    file = sweeps.adapter(trial) / "adapter_model.safetensors"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    save_file({key.replace("language_model.", ""): value for key, value in weights.items()}, file)
    command("export", "sweep", "--out", "older")  # as the first release stored it
    assert load_file(sweeps.folder / "older" / file.name).keys() == weights.keys()
    save_file(weights | {"base_model.model.nowhere.lora_A.weight": torch.ones(1)}, file)
    with pytest.raises(FinesweepError, match="does not use"):
        command("export", "sweep", "--out", "misfit")
    assert not (sweeps.folder / "misfit").exists()


def test_an_export_of_a_quantized_checkpoint_loads_as_it_was_scored(sweeps, command, tmp_path):
    (trial,) = sweeps.run({"model.name": str(save_quantized(tmp_path / "model", "nf4"))})
    for out, flags in (("adapter", []), ("merged", ["--merged"])):
        command("export", "sweep", "--out", out, *flags)
        assert exported_loss(sweeps, out)[1] == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)


def test_plan_counts_a_mixtures_parameters(sweeps, command, tmp_path):
    settings = GRID | {"model.name": str(save_family(tmp_path / "model", "qwen2_moe")), "train.steps": 1}
    settings |= {"space.adapter.targets": ["all", "experts"]}
    trials = sweeps.run(settings)
    planned = {
        e["params"]["adapter.targets"]: e for e in json.loads(command("plan", "sweep.yaml", "--json"))["estimates"]
    }
    for trial in trials:
        weights = load_file(sweeps.adapter(trial) / "adapter_model.safetensors")
        assert sum(map(torch.numel, weights.values())) == planned[trial.params["adapter.targets"]]["trained_parameters"]
        assert [attempt.plan.packed for attempt in trial.attempts] == [True]
    assert {(a["layer"], a["count"]) for a in planned["experts"]["adapted"]} == {
        ("mlp.experts.gate_up_proj", 8),
        ("mlp.experts.down_proj", 8),
    }
    assert "not adapted: mlp.experts.gate_up_proj" in command("plan", "sweep.yaml")


def test_a_base_model_is_noticed_and_its_export_stops(sweeps, command, base_model, data):
    write_spec(sweeps.folder / "bare.yaml", sweeps.basics | {"model.name": str(base_model)})
    (warning,) = json.loads(command("plan", "bare.yaml", "--json"))["warnings"]
    assert 'adapter.train_tokens: ["<turn>", "<end>"]' in warning
    command("init", "--data", data, "--model", base_model, "--out", "starter.yaml")
    tokens = finesweep.load_spec(sweeps.folder / "starter.yaml").adapter.train_tokens
    assert tokens == ("<turn>", "<end>")

    (trial,) = sweeps.run({"model.name": str(base_model), "adapter.train_tokens": [*tokens, *NEW]})
    assert "base model" not in sweeps.output
    for out, flags in (("adapter", []), ("merged", ["--merged"])):
        command("export", "sweep", "--out", out, *flags)
        assert exported_loss(sweeps, out)[1] == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
        assert transformers.GenerationConfig.from_pretrained(sweeps.folder / out).eos_token_id == [1, 0]

    continued = {"model.name": str(base_model), "adapter.init_from": str(sweeps.folder / "adapter")}
    with pytest.raises(InputError, match=r"must be those of adapter\.init_from"):
        sweeps.run(continued, "other")
    (more,) = sweeps.run(continued | {"adapter.train_tokens": [*tokens, *NEW], "optimizer.lr": 1e-9}, "more")
    assert more.metrics["eval_loss"] == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)


def test_only_tokens_that_the_model_has_can_be_swept(sweeps):
    trials = sweeps.run(GRID | {"space.adapter.train_tokens": [[], ["<end>"]]})
    assert len({trial.metrics["eval_loss"] for trial in trials}) == 2
    assert len({trial.metrics["base_eval_loss"] for trial in trials}) == 1
    with pytest.raises(InputError, match=r"cannot be swept here, .* lacks <new0>"):
        sweeps.run(GRID | {"space.adapter.train_tokens": [[], NEW[:1]]}, "other")


def test_a_token_with_no_row_is_refused_until_it_is_trained(sweeps, tiny, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*NEW, "please"])
    tokenizer.save_pretrained(shutil.copytree(tiny, tmp_path / "model"))
    with pytest.raises(InputError, match=r"no rows for: please\. List them in adapter\.train_tokens"):
        sweeps.run({"model.name": str(tmp_path / "model")})
    (trial,) = sweeps.run({"model.name": str(tmp_path / "model"), "adapter.train_tokens": ["please"]})
    assert trial.metrics["eval_loss"] < trial.metrics["base_eval_loss"]
