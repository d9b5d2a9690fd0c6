"""The chat templates that `trl` ships, each on a byte-level tokenizer that has its special tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from engine.model.libraries import transformers

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^<>｜]+｜>|<(?:start|end)_of_\w+>|</?assistant>|</?think>|\[/?(?:INST|THINK|TOOL_\w+)\]"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template, greedy=False):
    """As in real vocabularies, two line breaks are one token. `greedy` tokens swallow the space after them."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    found = sorted(set(SPECIAL.findall(template)))
    backend.add_special_tokens([AddedToken(token, rstrip=greedy, normalized=False) for token in found])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


@cache
def tokenizer_of(name):
    return tokenizer_for(source(name), greedy=name.startswith("phi3"))
