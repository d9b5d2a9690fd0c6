"""The keys and values of answers in progress. The prefix that all of their prompts share is kept once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_GROWTH = 32


@dataclass
class _Kept:
    start: Tensor
    """The shared prefix, of shape (heads, tokens, width)."""
    own: Tensor
    """The rest, of shape (answers, heads, slots, width). All prompts end at the same slot."""


class AnswerCache:
    def __init__(self, lengths: Sequence[int], common: int, device: torch.device) -> None:
        """Make room for prompts of these lengths, whose first `common` tokens are the same."""
        self._lengths = list(lengths)
        self._common = common
        self._device = device
        self._slots = max(lengths) - common
        self._layers: dict[nn.Module, list[_Kept]] = {}
        self._distance = self._unseen = torch.zeros(0)
        self.reading: Sequence[int] = ()
        """The prompts that the next packed pass has, in its order."""

    def keep(self, layer: nn.Module, *given: Tensor) -> None:
        """Take the keys and the values of the whole prompts that are being read."""
        common = self._common
        slots = self._slots
        if layer not in self._layers:
            self._layers[layer] = [
                _Kept(
                    t[0, :, :common].clone(), t.new_zeros(len(self._lengths), t.shape[1], slots + _GROWTH, t.shape[3])
                )
                for t in given
            ]
        for kept, tensor in zip(self._layers[layer], given, strict=True):
            for row, whole in zip(
                self.reading, tensor[0].split([self._lengths[r] for r in self.reading], 1), strict=True
            ):
                kept.own[row, :, slots + common - whole.shape[1] : slots] = whole[:, common:]

    def advance(self, going: Sequence[int]) -> tuple[list[int], Tensor]:
        """Make room for a token in these rows, and drop the others. Return where each row was, and its position."""
        # The last rows move into the gaps, so that nothing else is copied.
        staying = set(going)
        last = iter(row for row in going if row >= len(going))
        rows = [row if row in staying else next(last) for row in range(len(going))]
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        for kept in (kept for both in self._layers.values() for kept in both):
            for new, old in moves:
                kept.own[new] = kept.own[old]
            kept.own = kept.own[: len(rows)]
            if kept.own.shape[2] == self._slots:
                kept.own = pad(kept.own, (0, 0, 0, _GROWTH))
        positions = torch.tensor([self._lengths[row] for row in rows], device=self._device)[:, None]
        self._lengths = [self._lengths[row] + 1 for row in rows]
        self._slots = self._slots + 1
        to_start = positions - torch.arange(self._common, device=self._device)
        to_own = torch.arange(self._slots - 1, -1, -1, device=self._device).expand(len(rows), -1)
        self._distance = torch.cat([to_start, to_own], 1)[:, None, None]
        self._unseen = pad(to_own > positions - self._common, (self._common, 0))[:, None, None]
        return rows, positions.T

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        """Attend for one new token of each answer. It works in fp32, as fused kernels do inside."""
        keys, values = self._layers[layer]
        for kept, new in ((keys, key), (values, value)):
            kept.own[:, :, self._slots - 1] = new[0].transpose(0, 1)
        # Answers, heads of keys, the queries' heads of each, tokens of the start or slots, width: a, h, g, t, w.
        queries = query[0].unflatten(0, (key.shape[1], -1)).float() * scale
        on_start = torch.einsum("hgaw,htw->ahgt", queries, keys.start.float())
        on_own = torch.einsum("hgaw,ahtw->ahgt", queries, keys.own[:, :, : self._slots].float())
        scores = torch.cat([on_start, on_own], -1)
        if cap:
            scores = torch.tanh(scores / cap) * cap
        unseen = self._unseen | (self._distance >= window) if window else self._unseen
        shares = scores.masked_fill(unseen.to(scores.device), -torch.inf).softmax(-1)
        on_start, on_own = shares.split([self._common, self._slots], -1)
        output = torch.einsum("ahgt,htw->ahgw", on_start, values.start.float())
        output += torch.einsum("ahgt,ahtw->ahgw", on_own, values.own[:, :, : self._slots].float())
        return output.flatten(1, 2).to(query.dtype).contiguous()[None]
