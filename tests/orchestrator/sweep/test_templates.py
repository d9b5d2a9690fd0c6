"""A sweep's chat template, its options and its date stay what they were, and older renderings never mix in."""

import json
import shutil
from datetime import date
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from engine.config import ModelConfig
from engine.errors import InputError
from engine.model.chat_settings import set_template
from engine.model.libraries import transformers
from engine.model.tiny import byte_tokenizer
from finesweep.cli import app
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine import preflight

TURNS = "{% for m in messages %}{{ '<turn>' + m.role + '\\n' + m.content + '<end>' }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}THINK{% endif %}"
PLAIN = TURNS + PROMPT.replace("THINK", "")
THINKING = TURNS + PROMPT.replace("THINK", "<think>")
DATED = "{{ strftime_now('%d %b %Y') }} {{ 'loud' if loud else 'quiet' }}" + PLAIN
SEARCH = {"space.optimizer.lr": {"low": 1e-3, "high": 1e-2}, "search.pruner": "none", "train.steps": 1}


@pytest.fixture
def command(sweeps, monkeypatch):
    monkeypatch.chdir(sweeps.folder)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def model_with(template, tiny, folder):
    shutil.copytree(tiny, folder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return str(folder)


def write_reasoning(path):
    turns = ([{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": "a"}] for n in range(10))
    records = ({"messages": [q, a | {"reasoning_content": "hm"} if n < 7 else a]} for n, (q, a) in enumerate(turns))
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")
    return path


def test_a_template_file_its_options_and_the_first_day_hold_for_resuming_replays_and_exports(
    sweeps, command, monkeypatch
):
    def run(file, trials, day):
        monkeypatch.setattr(preflight, "date", SimpleNamespace(today=lambda: date(2024, 2, day)))
        settings = {"model.chat_template": file, "model.template_options": {"loud": False}, "search.trials": trials}
        return sweeps.run(SEARCH | settings)

    (file := sweeps.folder / "chat.jinja").write_text(DATED, encoding="utf-8")
    run("chat.jinja", 1, day=9)
    file = file.rename(file.with_name("moved.jinja"))
    first, second = run("moved.jinja", 2, day=10)
    assert first.metrics["base_eval_loss"] == second.metrics["base_eval_loss"]
    assert "pinned to 2024-02-09" in sweeps.output
    file.write_text(f"!{DATED}", encoding="utf-8")
    with pytest.raises(InputError, match=r"model\.chat_template: a template with digest \w+ before"):
        run("moved.jinja", 3, day=10)

    file.unlink()
    command("replay", "sweep", "--trial", 0)
    replay = StoredSweep("sweep", sweeps.store).runs[-1][1]
    assert replay.replay == {} and replay.config_digest == first.config_digest
    assert replay.metrics["eval_loss"] == pytest.approx(first.metrics["eval_loss"], abs=1e-6)
    with pytest.raises(InputError, match="changes what is scored"):
        command("replay", "sweep", "--set", "model.template_options={loud: true}")
    command("export", "sweep", "--out", "out")
    exported = transformers.AutoTokenizer.from_pretrained("out")
    prompt = exported.apply_chat_template(
        [{"role": "user", "content": "q"}], tokenize=False, add_generation_prompt=True
    )
    assert prompt == "09 Feb 2024 quiet<turn>user\nq<end><turn>assistant\n"


def test_data_prints_what_is_trained_in_a_borrowed_template(sweeps, command, tiny):
    lender, data = model_with(THINKING, tiny, sweeps.folder / "lender"), write_reasoning(sweeps.folder / "r.jsonl")
    own = command("data", data, "--model", tiny, "--set", "model.template_options={loud: true}")
    assert json.loads(own.stdout.splitlines()[0]) == {
        "text": "<begin><turn>user\nq0<end>\n<turn>assistant\na<end>",
        "trained": ["a<end>"],
    }
    assert "7 records: their reasoning is not trained" in own.stderr and "loud has no effect" in own.stderr
    borrowed = command("data", data, "--model", tiny, "--set", f"model.chat_template={lender}")
    assert json.loads(borrowed.stdout.splitlines()[0])["trained"] == ["\nhm\n</think>\n\na<end>"]
    assert "not trained" not in borrowed.stderr

    (sweeps.folder / "new.jinja").write_text(PLAIN.replace("<end>", "<|stop|>"), encoding="utf-8")
    for tokens, trained in (("[]", "a<|stop|><end>"), ("['<|stop|>']", "a<|stop|>")):
        settings = ("--set", "model.chat_template=new.jinja", "--set", f"adapter.train_tokens={tokens}")
        shown = command("data", data, "--model", tiny, *settings)
        assert json.loads(shown.stdout.splitlines()[0])["trained"] == [trained]
    with pytest.raises(InputError, match="there is no file"):
        command("data", data, "--model", tiny, "--set", "model.chat_template=gone.jinja")


def test_reasoning_that_is_left_out_is_counted_once_over_both_sides_of_the_split(sweeps):
    sweeps.run({"data.train": str(write_reasoning(sweeps.folder / "r.jsonl")), "train.steps": 1})
    assert sweeps.output.count("reasoning is not trained") == sweeps.output.count("7 records: their reasoning") == 1


def test_a_template_that_only_the_processor_would_read_is_used(sweeps, tiny):
    folder = shutil.copytree(tiny, sweeps.folder / "multimodal")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert sweeps.run({"model.name": str(folder)})[0].evaluations == sweeps.run(name="usual")[0].evaluations
    assert "no chat template" not in sweeps.output
    bare = shutil.copytree(folder, sweeps.folder / "bare", ignore=shutil.ignore_patterns("chat_template.*"))
    sweeps.run({"model.name": str(bare)}, name="bare")
    assert "The model has no chat template" in sweeps.output


def test_continuing_an_adapter_under_another_template_gets_a_notice(sweeps, tiny):
    own = {"model.chat_template": (tiny / "chat_template.jinja").read_text().replace("assistant", "bot")}
    start = {"adapter.init_from": str(sweeps.adapter(sweeps.run(own)[0]))}
    for name, settings, noticed in (("forgot", start, True), ("same", start | own, False)):
        sweeps.run(settings, name=name)
        assert ("trained with another model.chat_template" in sweeps.output) == noticed


def test_a_token_cannot_be_added_to_some_trials_only(sweeps):
    with pytest.raises(InputError, match="nor differ between trials"):
        sweeps.run(SEARCH | {"search.start_with": [{"adapter.train_tokens": ["<new>"]}]})


def test_a_new_date_replaces_the_one_in_an_exported_template():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y') }}"
    for year in (2001, 2002):
        set_template(tokenizer, ModelConfig(name="any", template_date=f"{year}-02-03"))
        assert tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == str(year)
