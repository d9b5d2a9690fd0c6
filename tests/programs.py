"""The serving programs that `.ci/install-serving-programs` installs."""

import io
import json
import os
from pathlib import Path

import pytest
import sentencepiece

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("FINESWEEP_TEST_PROGRAMS") or _CACHE / "finesweep-serving")
BINS = [str(FOLDER / "conda" / name / "bin") for name in ("ollama", "llama.cpp")]
LLAMA_CPP, TRANSFORMERS_4 = FOLDER / "llama.cpp", FOLDER / "transformers4"
needs_programs = pytest.mark.skipif(
    not (FOLDER / "installed-by").exists(),
    reason="Ollama, llama.cpp and transformers 4.57 are not installed; .ci/install-serving-programs does that",
)

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<turn>' + message['role'] + '\\n' + message['content'] | trim + '<end>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)


def save_sentencepiece_tokenizer(folder):
    """One of 320 tokens, in Llama 2's files. llama.cpp takes no byte-level tokenizer that it does not know."""
    text = ["Count to 2 3 4 5, please (6 7 8 9 10).", "You are a system, user or assistant", "yes no even odd"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        model_type="bpe",
        vocab_size=318,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {318: "<turn>", 319: "<end>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": True, "chat_template": TEMPLATE}
    settings["added_tokens_decoder"] = {at: {"content": token, "special": True} for at, token in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
