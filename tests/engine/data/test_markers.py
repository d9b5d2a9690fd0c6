"""Text that already has the template's markers is trained as the bare text is."""

import pytest
from tokenizers import processors

from engine.data.chat import Chat
from engine.data.conversation import Conversation
from engine.data.templates.template import say
from tests.engine.real_templates import source, tokenizer_for, tokenizer_of

FAMILIES = ["gemma3", "llama3", "phi3", "qwen2_5", "qwen3"]


def text_of(chat, *messages):
    (rendered,) = chat.render(Conversation(list(messages)))
    return rendered.text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_formatted_prompt_and_a_closed_answer_get_their_markers_once(name):
    chat = Chat(tokenizer_of(name))
    asked = [say("user", "One?"), say("assistant", "One.") | {"weight": 0}, say("user", "Two?")]
    formatted = chat.prompt_text(asked)
    marked = say("user", formatted), say("assistant", f"Two.{chat.end_of_turn}\n")
    assert text_of(chat, *marked) == text_of(chat, *asked, say("assistant", "Two."))
    assert any("trained once" in remark for remark in chat.render(Conversation(list(marked)))[0].remarks)


@pytest.mark.parametrize("name", ["qwen2_5", "phi3"])
def test_a_tagged_tool_result_is_tagged_once(name):
    call = {"type": "function", "function": {"name": "probe", "arguments": {}}}
    turns = [say("user", "Check."), say("assistant", "") | {"tool_calls": [call], "weight": 0}]
    turns += [say("tool", "<tool_response>\nfine\n</tool_response>"), say("assistant", "Fine.")]
    assert text_of(Chat(tokenizer_of(name)), *turns).count("<tool_response>") == 1


def test_a_document_gets_one_bos_and_one_eos():
    tokenizer = tokenizer_for(source("qwen2_5"))
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    chat = Chat(tokenizer)
    ((ids, _),) = chat.tokenize(chat.render(Conversation([say("assistant", "<bos>Text.<eos>\n")], plain="document")))
    assert tokenizer.decode([*chat.document_start, *ids]) == "<bos>Text.<eos>"
