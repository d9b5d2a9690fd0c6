"""Conversations written to disk, with the little about each that the split needs in memory."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from engine.data.conversation import Conversation
from engine.data.groups import Keys, key_of, prompt_keys
from engine.data.labels import Labels

_PROGRESS_EVERY = 1000

Mask = NDArray[np.bool_]
Kind = Literal["good", "bad", "pair"]


@dataclass(frozen=True)
class Spool:
    path: Path
    prompts: Keys
    groups: Keys
    """Of the cell in `data.group_by`; 0 where there is none."""
    answers: Keys
    """0 for plain text and for an answer marked bad."""
    kinds: NDArray[np.uint8]
    goes_on: bool
    """Some conversation has a second prompt."""
    labelled: bool

    def everything(self) -> Mask:
        return np.ones(len(self.prompts), dtype=bool)

    def count_kinds(self, among: Mask) -> dict[Kind, int]:
        return {kind: int((self.kinds[among] == code).sum()) for code, kind in enumerate(get_args(Kind))}


def spool(conversations: Iterable[Conversation], path: Path, seed: int, progress: Callable[[int], None]) -> Spool:
    prompts, groups, answers, kinds = array("Q"), array("Q"), array("Q"), array("B")
    labels, goes_on = Labels(), False
    with path.open("wb") as file:
        for conversation in conversations:
            file.write(f"{conversation.to_json()}\n".encode())
            keys = prompt_keys(conversation.messages, seed)
            prompts.append(next(keys))
            goes_on = goes_on or next(keys, None) is not None
            groups.append(key_of(f"{seed}\0group\0{conversation.group}") if conversation.group else 0)
            answers.append(0 if conversation.plain or conversation.bad else _answer_key(conversation))
            kinds.append(2 if conversation.rejected else conversation.bad)
            labels.add(conversation)
            if len(prompts) % _PROGRESS_EVERY == 0:
                progress(len(prompts))
    progress(len(prompts))
    asked, grouped, answered = (np.frombuffer(keys, np.uint64) for keys in (prompts, groups, answers))
    return Spool(path, asked, grouped, answered, np.frombuffer(kinds, np.uint8), goes_on, labels.found)


def _answer_key(conversation: Conversation) -> int:
    """Of all of its answers: many conversations end with the same farewell."""
    answers = [conversation.messages[at] for at in conversation.answers]
    calls = [call["function"] for answer in answers for call in answer.get("tool_calls", ())]
    return key_of("\0".join(answer["content"].strip() for answer in answers) + repr(calls))
