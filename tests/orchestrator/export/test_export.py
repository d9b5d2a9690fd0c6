"""`export`, `generate`, `plan`, `doctor` and `clean`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import finesweep
from engine.config import DataConfig
from engine.errors import FinesweepError, InputError
from engine.model.libraries import transformers
from engine.model.tiny import save_random_model
from orchestrator.inference.generate import messages_for
from orchestrator.tracking.connection import Tracking
from tests.orchestrator.trials import GRID, run_card, stock_loss
from tests.support import write_spec


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({}, []),
        ({}, ["--merged"]),
        ({"model.quantization": "int8"}, []),
        ({"model.quantization": "nf4", "adapter.method": "dora"}, []),
        ({"model.quantization": "nf4", "adapter.method": "prefix"}, []),
        ({"adapter.rslora": True, "optimizer.loraplus_ratio": 2, "train.steps": 8, "optimizer.lr": 0.1}, []),
    ],
    ids=str,
)
def test_the_cards_code_loads_what_was_scored(sweeps, command, settings, flags):
    (trial,) = sweeps.run(settings)
    command("export", "sweep", "--out", "out", *flags)
    loaded = run_card(sweeps.folder / "out")
    loss = stock_loss(loaded["model"], loaded["tokenizer"], sweeps.store.sweep("sweep") / "held_out.jsonl")
    assert loss == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
    places = {key: sweeps.basics[key] for key in ("model.name", "data.train")}
    assert finesweep.load_spec(sweeps.folder / "out" / "spec.yaml", places).trial({}) == trial.config


@pytest.mark.parametrize("method", ["lora", "dora"])
def test_a_merge_from_a_4_bit_base_keeps_the_score(sweeps, command, method):
    save_random_model(sweeps.folder / "sharp", initializer_range=0.2)
    (trial,) = sweeps.run({"model.name": "./sharp", "model.quantization": "fp4", "adapter.method": method})
    assert "Warning" not in command("export", "sweep", "--out", "out", "--merged")
    loaded = run_card(sweeps.folder / "out")
    assert {parameter.dtype for parameter in loaded["model"].parameters()} == {torch.float32}
    loss = stock_loss(loaded["model"], loaded["tokenizer"], sweeps.store.sweep("sweep") / "held_out.jsonl")
    assert loss == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)


def test_nothing_is_exported_if_the_loss_is_not_reproduced(sweeps, command):
    sweeps.run()
    other = save_random_model(sweeps.folder / "other", initializer_range=0.1)
    with pytest.raises(FinesweepError, match="Nothing was exported"):
        command("export", "sweep", "--out", "out", "--set", f"model.name={other}")
    assert not (sweeps.folder / "out").exists()
    assert not list(sweeps.folder.glob(".finesweep-*"))


def test_a_folder_is_never_overwritten_unasked(sweeps, command):
    sweeps.run({"data.eval": "none", "data.prompt": "``` {prompt}", "data.response": "{completion}"})
    with pytest.raises(InputError, match="not an earlier export"):
        command("export", "sweep", "--out", ".", "--force")
    assert "the text saved with it" in command("export", "sweep", "--out", "out")
    assert "````text\n<begin><turn>user\n``` (your prompt)" in (sweeps.folder / "out" / "README.md").read_text()
    (sweeps.folder / "out" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        command("export", "sweep", "--out", "out")
    command("export", "sweep", "--out", "out", "--force", "--merged")
    names = {path.name for path in (sweeps.folder / "out").iterdir()}
    assert {"notes.txt", "model.safetensors"} <= names
    assert not any(name.startswith((".", "adapter")) for name in names)


def test_registered_versions_outlive_cleaning(sweeps, command):
    trials = sweeps.run(GRID | {"space.optimizer.lr": [1e-4, 1e-2, 1e-3], "search.objective": "eval_loss"})
    assert "version 1" in command("export", "sweep", "--out", "a", "--register", "counter", "--trial", 0)
    assert "version 2" in command("export", "sweep", "--out", "b", "--register", "counter")
    assert "trials 0\n" in command("clean", "sweep", "--keep", 2, "--dry-run")
    assert "trials 0, 2\n" in command("clean", "sweep", "--keep", 1)
    assert [sweeps.adapter(trial).exists() for trial in trials] == [False, True, False]
    assert len(list(sweeps.store.root.rglob("adapter/adapter_model.safetensors"))) == 2  # one file, linked twice
    with pytest.raises(FinesweepError, match="cleaned away"):
        command("export", "sweep", "--out", "c", "--trial", 2)
    command("clean", "sweep", "--all")
    assert json.loads(command("trials", "--json")) == []
    from mlflow.artifacts import download_artifacts

    with Tracking(sweeps.store).errors():
        version = download_artifacts("models:/counter/1", dst_path=str(sweeps.folder / "fetched"))
    assert (Path(version) / "adapter_model.safetensors").exists()
    assert len(sweeps.run({"train.steps": 1})) == 1


def test_several_objectives_export_the_best_on_the_first_and_show_the_front(sweeps, command):
    sweeps.run(
        {"search.sampler": "grid", "space.adapter.rank": [1, 8], "search.objective": ["eval_loss", "peak_memory_gib"]}
    )
    printed = command("export", "sweep", "--out", "out")
    assert "Pareto front" in printed
    assert "Exported trial 1" in printed


def test_generate_answers_through_the_template(sweeps, command):
    sweeps.run({"data.prompt": "Q: {prompt}", "data.response": "yes", "train.steps": 40})
    found = json.loads(command("generate", "sweep", "Count {x}", "--json", "--set", "generation.max_new_tokens=8"))
    assert found["messages"] == [{"role": "user", "content": "Q: Count {x}"}]
    assert found["adapter"] == "yes" != found["base"]


def test_prompts_and_fields_fill_templates():
    data = DataConfig(train="x", system="Be {mood}", prompt="{first name} and {b}", response="{c}")
    messages = messages_for(data, "B", ["Mood=kind", "first name=a=1"])
    assert [message["content"] for message in messages] == ["Be kind", "a=1 and B"]
    assert messages_for(data, "whole", ["mood=x"])[1]["content"] == "whole"
    with pytest.raises(InputError, match="--field b=TEXT"):
        messages_for(data, None, ["mood=x", "first name=a"])
    with pytest.raises(InputError, match="the templates use mood, first name, b"):
        messages_for(data, None, ["c=1"])


def test_plan_needs_no_weights_and_fits_a_long_context_on_a_small_card(sweeps, command, tiny):
    folder = shutil.copytree(tiny, sweeps.folder / "8b", ignore=shutil.ignore_patterns("*.safetensors"))
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    transformers.LlamaConfig(**shape, vocab_size=128256, max_position_embeddings=131072).save_pretrained(folder)
    (sweeps.folder / "long.txt").write_text("".join(f"Line {n}.\n\n" for n in range(30_000)))
    settings = {"model.name": "./8b", "data.train": "long.txt", "data.eval_cutoff_len": 512, "train.batch_size": 1}
    settings |= {"space.data.cutoff_len": [1024, 102400], "space.model.quantization": ["nf4", "none"]}
    spec = write_spec(sweeps.folder / "long.yaml", settings)
    found = json.loads(command("plan", spec, "--json", "--memory", "24GiB"))
    by_corner = {(e["params"]["model.quantization"], e["params"]["data.cutoff_len"]): e for e in found["estimates"]}
    assert {corner for corner, e in by_corner.items() if not e["fits"]} == {("none", 102400)}
    long = by_corner["nf4", 102400]
    assert (long["plan"]["checkpointing"], long["host_memory_gib"]) == ("offload", 25)
    assert long["longest_sequence"] >= 102400 > by_corner["none", 102400]["longest_sequence"]
    assert "model.quantization: nf4" in by_corner["none", 102400]["remedy"]
    assert by_corner["none", 1024]["weights_gib"] == pytest.approx(14.96, abs=0.01)


def test_plan_shows_the_data_and_warns_of_adams_epsilon(sweeps, command, basics):
    half = {"model.precision": "fp16", "adapter.precision": "model", "space.data.cutoff_len": [32, 128]}
    printed = command("plan", write_spec(sweeps.folder / "half.yaml", basics | half))
    assert "100.0% at 32, 0.0% at 128" in printed
    assert re.search(r"<turn>assistant\n⟦1 2.*<end>⟧", printed)
    assert "Adam gives NaN" in printed
    assert not sweeps.store.names()


def test_plan_estimates_the_time_of_a_trial_and_of_the_sweep(sweeps, command, basics):
    def forecast(settings, *options):
        grid = {"space.optimizer.lr": [n / 1000 for n in range(1, 17)], "search.sampler": "grid", "train.steps": 400}
        spec = write_spec(sweeps.folder / "timed.yaml", basics | grid | settings)
        return json.loads(command("plan", spec, "--json", *options))

    paused = forecast({"execution.micro_batch_size": 1, "train.batch_size": 4})
    assert paused["estimates"][0]["passes_a_step"] == 4
    assert paused["time"]["assumed_flops"] is None
    assert 4.25 < paused["time"]["sweep_seconds"] / paused["time"]["trial_seconds"] < 5
    whole = forecast({"search.pruner": "none"}, "--memory", "24GiB")["time"]
    assert whole["assumed_flops"] and 16 < whole["sweep_seconds"] / whole["trial_seconds"] < 17


def test_doctor_trains_every_precision_and_quantization(command):
    found = json.loads(command("doctor", "--json", "--devices", "cpu"))
    assert len({(check["precision"], check["quantization"]) for check in found["checks"]}) == 12
    assert all(check["ok"] and check["metrics"]["steps"] == 6 and not check["fell_back"] for check in found["checks"])
    # PyPI's wheels leave the build, such as +cu130, out of their metadata.
    assert found["versions"]["torch"] in (torch.__version__, torch.__version__.partition("+")[0])


def test_doctor_tries_a_specs_model(sweeps, command, basics):
    space = {"model.quantization": "int8", "space.adapter.method": ["lora", "dora"], "space.adapter.rank": [2, 4]}
    lines = command("doctor", write_spec(sweeps.folder / "a.yaml", basics | space)).splitlines()
    assert "adapter.method=lora works" in lines[3]
    assert "adapter.method=dora fails: unsupported" in lines[4]
