"""Fitting examples to a `cutoff_len`, so that the template stays whole and some answer survives."""

from dataclasses import dataclass

import numpy as np

# A token's kind. The last two are trained.
TEMPLATE, CONTEXT, ANSWER, CLOSING = range(4)


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    kinds: np.ndarray
    rejected: "Example | None" = None
    """Makes this a pair: the same prompt with a worse answer."""
    bad: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def sides(self) -> tuple["Example | None", "Example | None"]:
        """The tokens with the `GOOD` answer, and those with the `BAD` one."""
        return (None, self) if self.bad else (self, self.rejected)

    @property
    def predicting(self) -> np.ndarray:
        """The positions whose next token is trained."""
        return np.flatnonzero(self.kinds[1:] >= ANSWER)


def floor(kinds: np.ndarray, answer: int = 1) -> int:
    """Return the shortest length that an example can be cut to.

    That keeps its chat template's tokens, `answer` tokens of the answer, and as many of the prompt.
    """
    prompt = kinds[: np.argmax(kinds >= ANSWER)]
    return max(2, int((prompt == TEMPLATE).sum()) + min(int((prompt == CONTEXT).sum()), answer) + answer)


def cut(example: Example, cutoff: int) -> Example:
    """Share the room between the prompt and the first answer. Later turns get what is left.

    The prompt loses the middle of its longest message, and an answer its end. A cut answer has no end-of-turn token,
    which would teach the model to stop in mid-sentence.
    """
    if len(example) <= cutoff:
        return example
    example = _within_reach(example, cutoff)
    trained = example.kinds >= ANSWER
    first = int(np.argmax(trained))
    answer = int(np.argmin(np.append(trained[first:], False)))
    context = np.flatnonzero(example.kinds[:first] == CONTEXT)
    room = cutoff - (first - len(context))
    answer_room = min(answer, max(room - len(context), room // 2))
    keep = np.ones(len(example), bool)
    keep[_middles(context, len(context) - (room - answer_room))] = False
    kept = np.flatnonzero(keep)[:cutoff]
    kept = kept[: np.flatnonzero(trained[kept])[-1] + 1]
    return Example(example.ids[kept], example.kinds[kept])


def _within_reach(example: Example, cutoff: int) -> Example:
    """Drop the tokens that no cut could keep, so that a huge record costs no more work than a long one."""
    first = int(np.argmax(example.kinds >= ANSWER))
    keep = np.ones(min(len(example), first + cutoff), bool)
    is_context = np.concatenate([[False], example.kinds[:first] == CONTEXT, [False]])
    for start, end in np.flatnonzero(np.diff(is_context)).reshape(-1, 2):
        keep[start + cutoff : max(end - cutoff, 0)] = False
    return Example(example.ids[: len(keep)][keep], example.kinds[: len(keep)][keep])


def _middles(positions: np.ndarray, excess: int) -> np.ndarray:
    """Return `excess` of these positions, taken from the middles of their longest unbroken runs."""
    if excess <= 0:
        return positions[:0]
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    # Distance from the nearer end of the run: the deepest go first.
    depth = np.concatenate([np.minimum(np.arange(len(run)), np.arange(len(run))[::-1]) for run in runs])
    return positions[np.argsort(-depth, kind="stable")[:excess]]


@dataclass(frozen=True)
class Layout:
    """The examples that a cutoff makes of tokenized records."""

    records: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    cut: int
    skipped: int


def lay_out(lengths: np.ndarray, floors: np.ndarray, plain: np.ndarray, cutoff: int) -> Layout:
    """Long plain text is not cut but split, into windows that share a token so that each token is predicted once."""
    pieces = np.where(plain, -(-(lengths - 1) // (cutoff - 1)), floors <= cutoff)
    records = np.repeat(np.arange(len(lengths)), pieces)
    starts = (np.arange(len(records)) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * (cutoff - 1)
    return Layout(
        records,
        starts,
        np.minimum(lengths[records] - starts, cutoff),
        cut=int((~plain & (lengths > cutoff) & (pieces > 0)).sum()),
        skipped=int((pieces == 0).sum()),
    )
