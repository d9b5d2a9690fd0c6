"""Text to token ids, and where in the text each token ends."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

# A tokenizer takes some hundreds of bytes for each token of its input, so longer text goes through it in windows.
_WINDOW = 2**16
_OVERLAP = 2**11
# Characters on each side of the end of a prompt that are tried for a token across it.
_BEFORE = 24
_AFTER = 16

Encoded = tuple[np.ndarray, np.ndarray]


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.greedy = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.rstrip]
        self._prompt_end = lru_cache(maxsize=256)(self.ids)

    def ids(self, text: str) -> list[int]:
        # The template writes any BOS itself.
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def lead_in(self, prompt: str, answer: str) -> str | None:
        """Return the text to encode the answer after, if it has to be encoded apart from its prompt. Else None.

        The two are encoded apart if the answer would change the prompt's tokens, since at generation the prompt is
        encoded alone. The lead-in's own tokens are dropped: it keeps a tokenizer from putting a space in front.
        """
        before = prompt[-_BEFORE:]
        after = answer[:_AFTER]
        own = self._prompt_end(before)
        together = self._short_ids(before + after)
        decode = self._tokenizer.decode
        if together[: len(own)] == own:
            return None
        return next((lead for lead in ("", "\n") if decode(own + self.after(lead, after)) == decode(together)), None)

    def _short_ids(self, text: str) -> list[int]:
        """Tokenize a short text with the backend directly, since `transformers`' wrapper is several times slower."""
        if not self._tokenizer.is_fast:
            return self.ids(text)
        return self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def after(self, lead_in: str, text: str) -> list[int]:
        return self.ids(lead_in + text)[len(self.ids(lead_in)) :]

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """Return each text's token ids, and where each token ends. This needs a fast tokenizer."""
        short = iter(self._whole([text for text in texts if len(text) <= _WINDOW]))
        return [next(short) if len(text) <= _WINDOW else self._in_windows(text) for text in texts]

    def _whole(self, texts: list[str]) -> list[Encoded]:
        if not texts:
            return []
        found = self._tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=True, return_attention_mask=False, verbose=False
        )
        encoded = []
        for text, tokens, offsets in zip(texts, found["input_ids"], found["offset_mapping"], strict=True):
            ids = np.array(tokens, np.int32)
            ends = np.array([end for _, end in offsets], np.int32)
            # Phi-3's `<|end|>` swallows the space after it, which is no part of the turn.
            for at in np.flatnonzero(np.isin(ids, self.greedy)) if self.greedy else ():
                start, end = offsets[at]
                ends[at] = start + len(text[start:end].rstrip())
            encoded.append((ids, ends))
        return encoded

    def _window(self, text: str, start: int, stop: int) -> Encoded:
        ((ids, ends),) = self._whole([text[start:stop]])
        return ids, ends + start

    def _in_windows(self, text: str) -> Encoded:
        """Encode long text in overlapping windows. Where two disagree on the overlap's tokens, the window grows."""
        done: list[Encoded] = []
        start = 0
        kept = -1
        stop = _WINDOW
        ids, ends = self._window(text, start, stop)
        while stop < len(text):
            again = int(ends[ends <= stop - _OVERLAP].max(initial=start))
            following = self._window(text, again, stop + _WINDOW)
            low = stop - _OVERLAP * 3 // 4
            high = stop - _OVERLAP // 4
            ours, theirs = (_between(found, low, high) for found in ((ids, ends), following))
            if len(ours[0]) and all(map(np.array_equal, ours, theirs)):
                done.append(_between((ids, ends), kept, low))
                (ids, ends) = following
                start = again
                kept = low
                stop = stop + _WINDOW
            else:
                stop += stop - start
                ids, ends = self._window(text, start, stop)
        done.append(_between((ids, ends), kept, len(text)))
        return np.concatenate([ids for ids, _ in done]), np.concatenate([ends for _, ends in done])


def _between(encoded: Encoded, low: int, high: int) -> Encoded:
    """Return the tokens that end after `low`, and no later than `high`."""
    ids, ends = encoded
    first, last = ends.searchsorted((low, high), side="right")
    return ids[first:last], ends[first:last]
