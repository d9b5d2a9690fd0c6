"""The tokens of `adapter.train_tokens`: adding them, giving them rows, and noticing when a model needs some."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from tokenizers import AddedToken
from torch import nn

from engine.data.chat import Chat
from engine.data.templates.template import source_of
from engine.errors import InputError
from engine.facts import Vocabulary

_MARKER = re.compile(r"<\|[^\s<>]+\|>|<｜[^\s<>]+｜>|<(?:start|end)_of_turn>")
_PROBE = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "REPLY"}]


def token_id(tokenizer: Any, text: str) -> int | None:
    """Return the token's id, or None unless the tokenizer has one token for this text."""
    added = tokenizer.get_added_vocab().get(text)
    if added is not None:
        return added
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
        return ids[0]
    return None


def _rendered_probe(tokenizer: Any) -> str:
    try:
        if tokenizer.chat_template:
            return tokenizer.apply_chat_template(_PROBE, tokenize=False)
        return ""
    except (TemplateError, TypeError):
        return ""


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> tuple[str, ...]:
    """Add the tokens that the tokenizer lacks, and return them. The tokenizer must have its chat template by now.

    Decoding drops special tokens. So only the chat template's markers are special, and not a label like `<|yes|>`.
    """
    new = tuple(token for token in dict.fromkeys(tokens) if token_id(tokenizer, token) is None)
    if not tokens:
        return new
    # Some templates build a marker from the role's name, so it is not in their source.
    template = source_of(tokenizer) + _rendered_probe(tokenizer)
    for token in new:
        is_marker = bool(_MARKER.fullmatch(token)) and token in template
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=is_marker)])
    named = tokenizer.special_tokens_map.values()
    for known in list(tokenizer.added_tokens_decoder.values()):
        if known.special and known.content in tokens and known.content not in template and known.content not in named:
            tokenizer.add_tokens([AddedToken(**known.__getstate__() | {"special": False})])
            tokenizer.extra_special_tokens = [t for t in tokenizer.extra_special_tokens if str(t) != known.content]
    return new


def _visible(tokenizer: Any, ids: dict[str, int]) -> tuple[str, ...]:
    """Return those of these tokens that were added to the vocabulary, and are not special."""
    added = tokenizer.added_tokens_decoder
    return tuple(token for token, number in ids.items() if number in added and not added[number].special)


def _refuse_growing(model: Any, tokens: Sequence[str]) -> None:
    """Refuse new tokens if the model has a second embedding table. `peft` would not save its new rows."""
    own = model.get_input_embeddings()
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module is not own and re.search(r"embed_tokens|word_embed", name):
            raise InputError(
                f"adapter.train_tokens: {', '.join(tokens)} would need new rows in {name} too, which an adapter "
                "cannot hold. Use tokens that the model has to spare, such as <unused0>"
            )


@torch.no_grad()
def grow(model: Any, rows: int) -> None:
    """Grow the embeddings to `rows`. A new row is the mean of the old ones, so it takes little probability."""
    old = len(model.get_input_embeddings().weight)
    if rows <= old:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for tensor in layer.parameters():
            tensor[old:] = tensor[:old].mean(0)


def _untrained(chat: Chat, stops: Collection[int]) -> tuple[str, ...]:
    """Return the markers of a chat template whose turns end on a token that the checkpoint does not stop on.

    That is how a base model looks without its weights: nothing has taught it to write that token.
    """
    tokenizer = chat.tokenizer
    text = _rendered_probe(tokenizer)
    if not text:
        return ()
    known = {*stops, tokenizer.eos_token_id} - {None}
    closing = _MARKER.match(text.rpartition("REPLY")[2].lstrip())
    if token_id(tokenizer, closing[0] if closing else chat.end_of_turn) in known or not (closing or chat.end_of_turn):
        return ()
    markers = [token for token in tokenizer.get_added_vocab() if token.strip() and token in text]
    found = sorted({*markers, *_MARKER.findall(text)}, key=lambda token: (text.find(token), token))
    found += [] if closing else [chat.end_of_turn]
    return tuple(t for t in dict.fromkeys(found) if token_id(tokenizer, t) not in known and t != tokenizer.bos_token)


def describe(model: Any, chat: Chat, tokens: Sequence[str], new: Sequence[str], stops: Collection[int]) -> Vocabulary:
    """Describe the vocabulary. `model` has not been grown yet, and the tokenizer already has the `new` tokens."""
    table = model.get_input_embeddings().weight
    head = model.get_output_embeddings()
    ids = {token: found for token in tokens if (found := token_id(chat.tokenizer, token)) is not None}
    rowless = [token for token in ids if ids[token] >= len(table)]
    if rowless:
        _refuse_growing(model, rowless)
    return Vocabulary(
        stored_rows=len(table),
        width=table.shape[1],
        tied=head is not None and head.weight is table,
        ids=ids,
        added=tuple(dict.fromkeys([*new, *rowless])),
        visible=_visible(chat.tokenizer, ids),
        untrained=_untrained(chat, stops),
    )


def refuse_rowless(ids: np.ndarray, tokenizer: Any, rows: int) -> None:
    if len(tokenizer) > rows and len(ids) and ids.max() >= rows:
        tokens = tokenizer.convert_ids_to_tokens(np.unique(ids[ids >= rows]).tolist())
        raise InputError(
            f"the data has tokens that the tokenizer knows, but the model has no rows for: {', '.join(tokens[:20])}. "
            "List them in adapter.train_tokens, which adds their rows and trains them"
        )
