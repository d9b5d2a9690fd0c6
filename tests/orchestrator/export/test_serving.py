"""Exports in the programs that serve them."""

import json
import os
import re
import shlex
import shutil
import stat
import sys

import pandas
import pytest

import finesweep
from engine.config import ModelConfig
from engine.data.chat import Chat
from engine.errors import FinesweepError, InputError
from engine.export.turn_format import describe
from engine.model.chat_settings import set_template
from engine.model.libraries import transformers
from engine.model.tiny import save_random_model
from orchestrator.base.processes import private_server
from orchestrator.export import ollama, vllm
from orchestrator.export.gguf_template import as_trained
from orchestrator.export.llama_cpp import SERVER_OPTIONS, LlamaCpp
from orchestrator.results.stored import StoredSweep
from orchestrator.store.store import Store
from tests.engine import real_templates
from tests.programs import BINS, LLAMA_CPP, TEMPLATE, needs_programs, save_sentencepiece_tokenizer
from tests.servers import free_port
from tests.support import use_pool, write_jsonl
from tests.sweeps import Sweeps

pytestmark = pytest.mark.xdist_group("serving")
DATED = "{{ bos_token }}{{ strftime_now('%Y') }}{% if enable_thinking %} think{% endif %}"
SYSTEM = 'Say "{{{{ .Prompt }}}}"'


@pytest.fixture(scope="module")
def trained(tmp_path_factory, basics, warm_pool, empty_store):
    """A sweep whose model is sharp enough that another RoPE base, or one more token, changes its answers."""
    folder = tmp_path_factory.mktemp("serving")
    rope = {"rope_type": "default", "rope_theta": 50.0}
    shape = {"vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2, "hidden_size": 128, "head_dim": 32}
    save_sentencepiece_tokenizer(
        save_random_model(folder / "base", initializer_range=0.1, rope_parameters=rope, **shape)
    )
    sweeps = Sweeps(folder, Store(shutil.copytree(empty_store, folder / "mlruns")), basics)
    settings = {"model.name": "./base", "train.steps": 60, "optimizer.lr": 0.002, "adapter.rslora": True}
    settings |= {"data.system": SYSTEM, "data.prompt": "Q: {prompt}", "data.response": "{completion}"}
    settings |= {
        "model.chat_template": TEMPLATE.replace("{{ bos_token }}", DATED),
        "model.template_options": {"enable_thinking": False},
    }
    settings |= {"model.template_date": "2020-02-03"}
    with pytest.MonkeyPatch.context() as patch:
        use_pool(patch, warm_pool)
        patch.setenv("PATH", os.pathsep.join([*BINS, os.environ["PATH"]]))
        patch.setenv("LLAMA_CPP_DIR", str(LLAMA_CPP))
        patch.setenv("LLAMA_ARG_THREADS", "1")
        sweeps.run(settings | {"search.objective": "rouge_l", "generation.max_new_tokens": 12})
        yield sweeps


def exported(sweeps, out, **options):
    return finesweep.export("sweep", out, sweeps.store.root, **options)


def scored_answers(sweeps):
    stored = StoredSweep("sweep", sweeps.store)
    answers = {answer.prompt: answer.answer for answer in stored.answers(stored.winner())}
    assert len(set(answers.values())) > 1
    return answers


@needs_programs
def test_ollama_gives_the_scored_answers_from_a_merged_export(trained, tmp_path):
    found = exported(trained, tmp_path / "my model", merged=True)
    command = re.search(r"^ollama create .*", (tmp_path / "my model" / "README.md").read_text(), re.M)[0]
    *_, name, _, modelfile = shlex.split(command)
    with ollama.private(ollama.find(), tmp_path / "home") as server:
        server.create(name, tmp_path / "my model" / modelfile)
        for prompt, answer in scored_answers(trained).items():
            body = {"model": name, "prompt": prompt, "stream": False, "options": {"num_predict": 12, "num_thread": 1}}
            assert server.post("/api/generate", body)["response"].strip() == answer.strip()
    assert not found["warnings"]


@needs_programs
def test_a_gguf_file_is_checked_in_llama_cpp_and_ollama(trained, tmp_path):
    found = exported(trained, tmp_path / "out", gguf="Q4_K_M", check_ollama=True)
    half, quantized, in_ollama = found["served"]
    assert half["same_answers"] == half["questions"] == 8
    assert half["misread_prompts"] == quantized["misread_prompts"] == in_ollama["misread_prompts"] == 0
    assert half["metrics"]["rouge_l"]["served"] == half["metrics"]["rouge_l"]["adapter"] > 0
    losses = found["gguf_losses"]
    assert losses["merged"] == pytest.approx(found["loss"], abs=1e-4)
    assert abs(losses["f16"] - losses["merged"]) < min(0.002, abs(losses["q4_k_m"] - losses["f16"]))
    assert [path.name for path in (tmp_path / "out").glob("model*")] == ["model-q4_k_m.gguf"]
    assert f"changes it by {losses['q4_k_m'] - losses['f16']:+.4f}" in (tmp_path / "out" / "README.md").read_text()
    exported(trained, tmp_path / "out", force=True)
    assert not [*(tmp_path / "out").glob("[mM]odel*")]


@needs_programs
def test_plain_text_with_a_new_token_and_nothing_held_out_is_served(trained, tmp_path):
    (trained.folder / "plain.txt").write_text("Count to 5 <new> 2 3 4 5, please.\n\n" * 20)
    settings = {"model.name": "./base", "data.train": "plain.txt", "data.eval": "none", "data.cutoff_len": 64}
    trained.run(settings | {"adapter.train_tokens": ["<new>"], "generation.max_new_tokens": 4}, name="plain")
    found = finesweep.export("plain", tmp_path / "out", trained.store.root, gguf="q8_0")
    assert found["gguf_losses"]["f16"] == pytest.approx(found["gguf_losses"]["merged"], abs=0.01)
    assert "vLLM does not load an adapter's trained tokens" in (tmp_path / "out" / "README.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("Count to 5<new>")["input_ids"]
    with ollama.private(ollama.find(), tmp_path / "home") as server:
        server.create("plain", tmp_path / "out" / "Modelfile")
        body = {"model": "plain", "prompt": "Count to 5<new>", "stream": False, "options": {"num_predict": 1}}
        assert server.post("/api/generate", body)["prompt_eval_count"] == len(tokens)


@needs_programs
def test_trained_tokens_appear_in_served_answers(trained, tmp_path):
    labels = ["<|yes|>", "<|no|>"]
    rows = [{"prompt": f"{n} {('even', 'odd')[n % 2] * 3}", "completion": labels[n % 2]} for n in range(40)]
    settings = {"model.name": "./base", "data.train": str(write_jsonl(tmp_path / "labels.jsonl", rows))}
    settings |= {"adapter.train_tokens": labels, "train.steps": 60, "search.objective": "accuracy"}
    (trial,) = trained.run(settings | {"generation.max_new_tokens": 3}, name="labels")
    assert trial.metrics["accuracy"] == 1
    for options in ({"gguf": "f16"}, {"merged": True}):
        found = finesweep.export(
            "labels", tmp_path / "out", trained.store.root, check_ollama=True, force=True, **options
        )
        assert {served["metrics"]["accuracy"]["served"] for served in found["served"]} == {1}


@needs_programs
@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3", {"enable_thinking": False}), ("gemma4", None), ("llama3_1", None), ("gemma", None), ("phi3", None)],
)
def test_llama_server_renders_the_trained_prompt_whatever_the_caller_asks(trained, tmp_path, name, options):
    """From 0.30, Ollama hands a GGUF's own template to the same renderer, and turns thinking on."""
    model = ModelConfig(name="unused", template_options=options)
    tokenizer = real_templates.tokenizer_for(real_templates.source(name))
    set_template(tokenizer, model)
    chat, system = Chat(tokenizer), "Say \"é\" \\n {{ x }} %} {% y %}\n\tand 'this'."
    template = as_trained(tokenizer.chat_template, model, system, describe(chat, [], [], plain=False).takes_system)
    (tmp_path / "template.jinja").write_text(template.replace("bos_token", "'<bos>'").replace("eos_token", "'<eos>'"))
    tools, port = LlamaCpp.find(), free_port()
    if not (gguf := trained.folder / "base.gguf").exists():
        tools.convert(trained.folder / "base", "base", gguf)
    command = [tools.server, "--offline", *SERVER_OPTIONS, "--port", str(port), "--model", gguf]
    command += ["--chat-template-file", tmp_path / "template.jinja"]
    question = {"role": "user", "content": "Why?"}
    with private_server("llama-server", command, os.environ, port, "/health", tmp_path) as post:
        for thinking in (True, False):
            body = {"messages": [question], "chat_template_kwargs": {"enable_thinking": thinking}}
            assert post("/apply-template", body)["prompt"] == chat.prompt_text(
                [{"role": "system", "content": system}, question]
            )


@needs_programs
def test_nothing_is_exported_if_llama_cpp_runs_another_model(trained, tmp_path, monkeypatch):
    def convert_with_another_base(self, model, name, out, convert=LlamaCpp.convert):
        (model / "config.json").write_text((model / "config.json").read_text().replace("50.0", "10000.0"))
        convert(self, model, name, out)

    monkeypatch.setattr(LlamaCpp, "convert", convert_with_another_base)
    with pytest.raises(FinesweepError, match=r"in llama\.cpp.*Nothing was exported"):
        exported(trained, tmp_path / "out", gguf="f16")
    assert not list(tmp_path.iterdir())


def test_missing_programs_are_named_before_any_work(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("LLAMA_CPP_DIR")
    for options, message in [
        ({"gguf": "q8_0"}, r"convert_hf_to_gguf.py, llama-quantize, llama-server(.|\n)*LLAMA_CPP_DIR"),
        ({"gguf": "q3"}, "not one of f16, q8_0, q4_k_m"),
        ({"check_ollama": True}, "needs --merged or --gguf"),
        ({"check_ollama": True, "merged": True}, "no `ollama` on your PATH"),
    ]:
        with pytest.raises(InputError, match=message):
            exported(trained, tmp_path / "new" / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("merged", [False, True])
def test_a_registered_version_gives_the_scored_answers(trained, tmp_path, merged, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{trained.store.mlflow_db}")
    version = exported(trained, tmp_path / "out", merged=merged, register="counter")["version"]
    model, scored = mlflow.pyfunc.load_model(f"models:/counter/{version}"), scored_answers(trained)
    cells, answers = [prompt.removeprefix("Q: ") for prompt in scored], list(scored.values())
    chat = [{"role": "user", "content": next(iter(scored))}]
    assert model.predict(pandas.DataFrame({"id": 1, "Prompt": cells})) == answers
    assert model.predict(cells[:2]) == model.predict({"prompt": cells[:2]}) == answers[:2]
    assert model.predict({"messages": chat}) == model.predict(cells[0]) == answers[:1]
    assert len(model.predict(cells[0], params={"max_new_tokens": 1})[0]) < len(answers[0])
    with pytest.raises(mlflow.MlflowException, match="the column 'prompt'"):
        model.predict([{"question": "?"}])


def test_mlflow_serves_a_registered_version(trained, tmp_path):
    version = exported(trained, tmp_path / "out", register="served")["version"]
    shutil.rmtree(tmp_path / "out")
    port, (prompt, answer) = free_port(), next(iter(scored_answers(trained).items()))
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", f"models:/served/{version}"]
    command += ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{trained.store.mlflow_db}"}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
    cell = prompt.removeprefix("Q: ")
    with private_server("MLflow", command, env, port, "/ping", tmp_path) as post:
        for body in ({"dataframe_records": [{"prompt": cell}]}, {"inputs": [cell]}, {"inputs": {"prompt": [cell]}}):
            assert post("/invocations", body) == {"predictions": [answer]}
        chat = {"messages": [{"role": "user", "content": prompt}]}
        assert post("/invocations", {"dataframe_records": [chat]}) == {"predictions": [answer]}
        assert post("/invocations", {"inputs": [chat]}) == {"predictions": [answer]}


def test_the_card_asks_a_made_up_question_and_gives_vllms_command(trained, tmp_path):
    before = os.umask(0o027)
    try:
        exported(trained, tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {0o640}
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o750
    stored = trained.adapter(StoredSweep("sweep", trained.store).winner())
    assert len({path.stat().st_mode for path in stored.glob("adapter_*")}) == 1
    card = (tmp_path / "out" / "README.md").read_text()
    assert "'content': 'Q: (your prompt)'" in card
    command = shlex.split(re.search(r"^vllm serve .*", card, re.M)[0])
    assert command[command.index("--max-lora-rank") + 1] == "8"
    assert command[command.index("--dtype") + 1] == "bfloat16"
    assert (tmp_path / "out" / command[command.index("--chat-template") + 1]).exists()
    assert not json.loads((tmp_path / "out" / "adapter_config.json").read_text())["use_rslora"]


def test_a_written_spec_finds_a_custom_metric(sweeps):
    (sweeps.folder / "my_counts.py").write_text("def rows(answers, references):\n    return len(answers)\n")
    (trial,) = sweeps.run({"search.objective": "my_counts:rows", "generation.max_new_tokens": 2})
    out = sweeps.folder / "exports" / "out"
    exported(sweeps, out)
    for file in (sweeps.adapter(trial).parent / "spec.yaml", out / "spec.yaml"):
        spec = finesweep.load_spec(file, {key: sweeps.basics[key] for key in ("model.name", "data.train")})
        (again,) = finesweep.run(spec, sweeps.store.root, restart=True)
        assert again["metrics"]["my_counts:rows"] == 8


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"r": 8, "use_dora": True}, "DoRA"), ({"r": 513}, "up to 512"), ({"peft_type": "PREFIX_TUNING"}, "prefix")],
)
def test_the_card_says_what_vllm_cannot_load(settings, said):
    assert said in vllm.obstacle({"peft_type": "LORA"} | settings)
    assert vllm.obstacle({"peft_type": "LORA", "r": 512}) is None
