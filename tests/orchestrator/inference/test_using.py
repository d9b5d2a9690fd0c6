"""A winner is used as it was trained: on its own base, with its system prompt and tokens, and on all of the data."""

import json
import shutil

import pytest

import finesweep
from engine.errors import FinesweepError, InputError
from engine.model.libraries import peft, transformers
from engine.model.tiny import byte_tokenizer, save_random_model
from orchestrator.results.stored import StoredSweep
from orchestrator.store.ledger import read_trials
from tests.support import read_jsonl, write_data, write_jsonl

GRID = {"search.sampler": "grid", "search.pruner": "none", "optimizer.lr": None}
SYSTEM = "Count {aloud}."


def counting(numbers, **more):
    return [{"prompt": f"After {n}?", "completion": str(n + 1)} | more for n in numbers]


def test_an_adapter_that_rewrites_its_base_is_refused(sweeps, tiny):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    peft.get_peft_model(model, settings).save_pretrained(sweeps.folder / "start")
    with pytest.raises(InputError, match=r"'pissa'.*path_initial_model_for_weight_conversion"):
        sweeps.run({"adapter.init_from": "./start"})
    assert not sweeps.store.names()


def test_another_base_model_is_refused(sweeps, command, tiny, data):
    base = shutil.copytree(tiny, sweeps.folder / "base")
    sweeps.run({"model.name": "./base", "generation.max_new_tokens": 2})
    shutil.copytree(base, sweeps.folder / "moved")
    save_random_model(base, initializer_range=0.021)
    for arguments in (
        ["predict", "sweep", data, "--out", "a.csv"],
        ["evaluate", "sweep", "--data", data],
        ["generate", "sweep", "Hi"],
    ):
        for option in ([], ["--set", f"model.name={shutil.copytree(base, sweeps.folder / arguments[0])}"]):
            with pytest.raises(InputError, match="is not the base model that trial 0 was trained on"):
                command(*arguments, *option)
        assert not (sweeps.folder / "a.csv").exists()
    assert finesweep.predict("sweep", data, "a.csv", overrides={"model.name": "./moved"})["rows"] == 40


def test_a_base_that_its_files_cannot_vouch_for_is_checked_by_the_adapters_loss(sweeps, command):
    (start,) = sweeps.run(name="start")
    shutil.copytree(sweeps.adapter(start, "start"), sweeps.folder / "start")
    sweeps.run({"adapter.init_from": "./start", "generation.max_new_tokens": 2})
    shutil.rmtree(sweeps.folder / "start")
    asking = ["generate", "sweep", "Hi", "--store", "empty", "--tracking", f"sqlite:///{sweeps.store.mlflow_db}"]
    assert "adapter (trial 0)" in command(*asking)
    with pytest.raises(InputError, match="training recorded"):
        command(*asking, "--set", f"model.name={save_random_model(sweeps.folder / 'other', initializer_range=0.1)}")


def test_bare_prompts_get_the_system_prompt_that_all_of_training_had(sweeps, command):
    save_random_model(sweeps.folder / "sharp", initializer_range=0.2)
    write_jsonl(sweeps.folder / "train.jsonl", counting(range(30), system=SYSTEM))
    files = {"bare": {}, "same": {"system": SYSTEM}, "own": {"system": "Other."}}
    for name, more in files.items():
        write_jsonl(sweeps.folder / f"{name}.jsonl", counting(range(28, 36), **more))
    sweeps.run({"model.name": "./sharp", "data.train": "train.jsonl", "generation.max_new_tokens": 6})
    (sweeps.folder / "train.jsonl").unlink()
    answers, losses = {}, {}
    for name in files:
        finesweep.predict("sweep", f"{name}.jsonl", f"{name}-out.jsonl")
        answers[name] = [row["answer"] for row in read_jsonl(f"{name}-out.jsonl")]
        losses[name] = finesweep.evaluate("sweep", f"{name}.jsonl")["metrics"]["eval_loss"]["adapter"]
    assert answers["bare"] == answers["same"] != answers["own"]
    assert losses["bare"] == losses["same"] != losses["own"]
    assert json.loads(command("generate", "sweep", "Hi", "--json"))["messages"][0]["content"] == SYSTEM
    assert len(json.loads(command("generate", "sweep", "Hi", "--json", "--raw"))["messages"]) == 1


def test_one_groups_system_prompt_is_not_served_to_everyone(sweeps, command):
    rows = [
        row for shop in range(2) for row in counting(range(9 * shop, 9 * shop + 9), system=f"Shop {shop}.", shop=shop)
    ]
    write_jsonl(sweeps.folder / "shops.jsonl", rows)
    sweeps.run({"data.train": "shops.jsonl", "data.group_by": "shop", "data.eval": 0.5})
    assert "varied in training" in command("export", "sweep", "--out", "out", "--merged")
    assert not any("Shop" in (sweeps.folder / "out" / name).read_text() for name in ("Modelfile", "README.md"))


def test_groups_and_an_input_in_the_system_prompt_tell_examples_apart(sweeps, command):
    def rows(numbers):
        return [{"text": f"Ticket {n}", "reply": f"Fixed {n}", "shop": n % 20} for n in numbers]

    write_jsonl(sweeps.folder / "train.jsonl", rows(range(40)))
    write_jsonl(sweeps.folder / "test.jsonl", rows(range(40, 80)))
    templates = {"data.system": "{text}", "data.prompt": "Answer it.", "data.response": "{reply}"}
    files = {"data.train": "train.jsonl", "data.test": "test.jsonl", "data.group_by": "shop", "data.eval": 0.3}
    (trial,) = sweeps.run(templates | files | {"generation.max_new_tokens": 1})
    stored = StoredSweep("sweep", sweeps.store)
    (test,) = stored.eval_results(trial)
    assert len(set(stored.row_scores(trial).held_out.groups)) == 6
    assert test.overlap == 28 and "the 'shop' of 28 of 40 examples is in both" in sweeps.output
    assert "the prompt of" not in sweeps.output
    assert finesweep.evaluate("sweep", "test.jsonl")["metrics"] == test.public()["metrics"]
    assert test.metrics["eval_loss"].interval
    assert "the 'shop' of 40 of 40 examples is in both" in command("final", "sweep")


@pytest.mark.parametrize("reserved", [False, True], ids=["new", "special before"])
def test_trained_tokens_appear_in_answers(sweeps, command, reserved):
    labels, folder = ["<|yes|>", "<|no|>"], save_random_model(sweeps.folder / "base")
    if reserved:
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"extra_special_tokens": labels})
        tokenizer.save_pretrained(folder)
    rows = [{"prompt": f"{n} {'aabb'[n % 4] * 6}", "completion": labels[n % 4 // 2]} for n in range(60)]
    write_jsonl(sweeps.folder / "labels.jsonl", rows)
    settings = {"model.name": "./base", "data.train": "labels.jsonl", "adapter.train_tokens": labels}
    (trial,) = sweeps.run(
        settings | {"train.steps": 80, "search.objective": "accuracy", "generation.max_new_tokens": 3}
    )
    assert trial.metrics["accuracy"] == 1
    command("export", "sweep", "--out", "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(sweeps.folder / "out")
    assert tokenizer.decode(tokenizer("<|yes|><end>")["input_ids"], skip_special_tokens=True) == "<|yes|>"


def test_predict_refuses_an_output_that_would_become_its_input(sweeps, command):
    sweeps.run()
    write_jsonl(sweeps.folder / "new" / "a.jsonl", counting(range(2)))
    for source, out in [("new", "new/out.csv"), ("new/*.jsonl", "new/out.jsonl"), ("**/a*.jsonl", "b/c/all.jsonl")]:
        with pytest.raises(InputError, match="would be read as one of them"):
            finesweep.predict("sweep", source, out)
        assert not (sweeps.folder / out).exists()
    assert (
        finesweep.predict("sweep", "new/*.jsonl", "new/out.csv", overrides={"generation.max_new_tokens": 1})["rows"]
        == 2
    )


def test_a_quantized_checkpoint_is_held_to_the_tolerance_of_fp32(sweeps, command, tiny):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.AutoModelForCausalLM.from_pretrained(tiny, quantization_config=bits).save_pretrained(
        sweeps.folder / "nf4"
    )
    byte_tokenizer().save_pretrained(sweeps.folder / "nf4")
    (trial,) = sweeps.run({"model.name": "./nf4", "data.eval": "none"})
    command("export", "sweep", "--out", "right")
    (file,) = (path for path in sweeps.adapter(trial).glob("*.json") if "loss" in json.loads(path.read_bytes()))
    saved = json.loads(file.read_bytes())
    file.write_text(json.dumps(saved | {"loss": saved["loss"] * 1.005}))
    with pytest.raises(FinesweepError, match="Nothing was exported"):
        command("export", "sweep", "--out", "wrong")


def test_final_sees_every_example_and_says_what_that_takes(sweeps, command):
    write_data(sweeps.folder / "many.jsonl", 161)
    sweeps.run({"data.train": "many.jsonl"})
    before, _, _ = command("final", "sweep").partition("Starting sweep-final")
    assert "all of data.train (161 examples, 1.0 epochs)" in before and "41 steps: about " in before
    assert "10 times as long as the 4 steps that the learning rate was tuned on" in before
    assert finesweep.trials("sweep-final")[0]["metrics"]["steps"] == 41

    assert "on 8 of the 161 examples" in command("final", "sweep", "--restart", "--set", "train.steps=2")
    assert finesweep.trials("sweep-final")[0]["metrics"]["steps"] == 2


def test_final_keeps_a_length_that_covers_the_data(sweeps, command):
    sweeps.run({"train.steps": 12})
    assert "times as long" not in command("final", "sweep")
    assert read_trials(sweeps.store, "sweep-final")[0].config.train.steps == 12


def test_commands_say_when_final_is_not_todays_winner(sweeps, command, data, capsys):
    settings = GRID | {"train.steps": 10, "generation.max_new_tokens": 1}
    sweeps.run(settings | {"space.optimizer.lr": [1e-5]})
    command("final", "sweep")
    said = "not trained from today's winner of sweep, trial 1, which has optimizer.lr 0.01, not 1e-05"
    assert "today's winner" not in command("best", "sweep-final")
    sweeps.run(settings | {"space.optimizer.lr": [1e-5, 1e-2]})
    assert said in command("best", "sweep-final")
    assert said in finesweep.export("sweep-final", "out")["warnings"][0]
    for call in (
        lambda: finesweep.predict("sweep-final", data, "a.csv"),
        lambda: finesweep.evaluate("sweep-final", data),
    ):
        capsys.readouterr()
        call()
        assert said in capsys.readouterr().err
    command("final", "sweep", "--restart")
    assert "today's winner" not in command("best", "sweep-final")
