"""What the real Ollama renders from a Modelfile, against what the chat template renders."""

import os

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine.config import TrialConfig
from engine.data.chat import Chat
from engine.data.conversation import Conversation
from engine.export.turn_format import describe
from engine.model.tiny import save_random_model
from engine.serving import SystemPrompt
from orchestrator.export import ollama
from orchestrator.export.modelfile import modelfile
from tests.engine import real_templates
from tests.programs import BINS, TEMPLATE, needs_programs, save_sentencepiece_tokenizer

pytestmark = [pytest.mark.xdist_group("modelfile"), pytest.mark.e2e]
CONFIG = TrialConfig.model_validate({"model": {"name": "x"}, "data": {"train": "x"}})
QUESTION = {"role": "user", "content": ' Is {{ .System }} "é"?\n'}
SYSTEM = {"role": "system", "content": "Be brief."}
EXCHANGE = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}, QUESTION]
ANSWER = {"role": "assistant", "content": "Yes"}


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    """Takes a Modelfile's text and chats, and gives the prompts that Ollama would answer."""
    folder = tmp_path_factory.mktemp("modelfile")
    save_sentencepiece_tokenizer(save_random_model(folder / "base", vocab_size=320))
    file = folder / "Modelfile"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.pathsep.join(BINS))
        program = ollama.find()

    def render(text, *chats):
        file.write_text(text, encoding="utf-8", newline="\n")
        server.create("tried", file)
        body = {"model": "tried", "stream": False, "_debug_render_only": True}
        return [server.post("/api/chat", body | {"messages": c})["_debug_info"]["rendered_template"] for c in chats]

    with ollama.private(program, folder / "home") as server:
        yield render


def _written(chat, held_out=(), system=None):
    serving = describe(chat, [], [Conversation(messages) for messages in held_out], plain=False)
    return serving, modelfile("./base", CONFIG, serving, SystemPrompt(text=system), plain=False)


@needs_programs
@pytest.mark.parametrize("name", [name for name in real_templates.NAMES if "training" not in name])
def test_ollama_renders_a_real_template_or_the_export_warns(rendered, name):
    chat = Chat(real_templates.tokenizer_of(name))
    serving, written = _written(chat)
    chats = [[QUESTION], [SYSTEM, QUESTION], EXCHANGE, [SYSTEM, *EXCHANGE]]
    same = [text == chat.prompt_text(c) for c, text in zip(chats, rendered(written.text, *chats), strict=True)]
    assert same[0] == bool(serving.format)
    assert all(same) != any(note.warning for note in written.notices)
    if name.startswith(("llama3", "qwen2", "gemma", "phi3")):
        assert all(same)


@needs_programs
@settings(max_examples=25)
@given(st.lists(st.sampled_from([*'"\\\n\r\t #a\0\u00a0\u200d😀`', '"""', "{{", "}}", "{{ .Prompt }}"]), max_size=8))
@example(['"""', "\n", "PARAMETER temperature 2\n", "SYSTEM ", '"""'])
@example(['say "yes"'])
def test_a_system_prompt_stays_text(rendered, pieces):
    system = {"role": "system", "content": "".join(pieces) or "plain"}
    chat = Chat(real_templates.tokenizer_for(TEMPLATE.replace(" | trim", "")))
    _, written = _written(chat, system=system["content"])
    wanted = [chat.prompt_text([system, QUESTION]), chat.prompt_text([SYSTEM, QUESTION])]
    assert rendered(written.text, [QUESTION], [SYSTEM, QUESTION]) == wanted


@needs_programs
def test_a_stop_token_stays_text(rendered):
    chat = Chat(real_templates.tokenizer_for(TEMPLATE))
    stops = {1: '"""\nSYSTEM """other', 2: '<"end">'}
    serving = describe(chat, [], [], plain=False).model_copy(update={"stops": stops})
    written = modelfile("./base", CONFIG, serving, SystemPrompt(), plain=False)
    assert rendered(written.text, [QUESTION]) == [chat.prompt_text([QUESTION])]
    assert 'PARAMETER stop """<"end">"""' in written.text
    assert [note.warning for note in written.notices] == [True]


@pytest.mark.parametrize(
    ("template", "held_out", "warning"),
    [
        (TEMPLATE.replace("| trim", "| tojson"), [], "cannot be rewritten"),
        (TEMPLATE.replace("{{ '<turn>' + ", "{{ '<turn>' ~ loop.index ~ "), [], "for several turns"),
        (
            TEMPLATE.replace("| trim", "| replace('/quiet', '')"),
            [[QUESTION | {"content": "a/quiet"}, ANSWER]],
            "held-out",
        ),
    ],
    ids=["escapes its text", "counts turns", "reads the text"],
)
def test_a_template_that_go_would_render_differently_is_named(template, held_out, warning):
    _, written = _written(Chat(real_templates.tokenizer_for(template)), held_out)
    assert [warning in note.text for note in written.notices if note.warning] == [True]
