"""Conversations written to disk, with the little about each that the split needs in memory."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from engine.config import DataConfig
from engine.data.conversation import Conversation
from engine.data.groups import ORIGIN, Keys, Mask, Origins, key_of, origin_of, prompt_keys
from engine.data.labels import Labels
from engine.serving import SystemPrompt

_PROGRESS_EVERY = 1000

Kind = Literal["good", "bad", "pair"]


@dataclass(frozen=True)
class Spool:
    path: Path
    prompts: Keys
    groups: Keys
    """This and `prompts` are seeded keys of the text as it is written. They shuffle the examples for the split."""
    origins: Origins
    answers: Keys
    """0 for plain text and for an answer marked bad."""
    kinds: NDArray[np.uint8]
    goes_on: bool
    """Some conversation has a second prompt."""
    labelled: bool
    system_prompt: SystemPrompt

    def everything(self) -> Mask:
        return np.ones(len(self.prompts), dtype=bool)

    def count_kinds(self, among: Mask) -> dict[Kind, int]:
        return {kind: int((self.kinds[among] == code).sum()) for code, kind in enumerate(get_args(Kind))}


def spool(
    conversations: Iterable[Conversation], path: Path, config: DataConfig, progress: Callable[[int], None]
) -> Spool:
    seed = config.seed
    prompts = array("Q")
    groups = array("Q")
    answers = array("Q")
    kinds = array("B")
    origins = array("Q")
    labels = Labels()
    goes_on = False
    system_prompts: set[str | None] = set()
    with path.open("wb") as file:
        for conversation in conversations:
            file.write(f"{conversation.to_json()}\n".encode())
            keys = prompt_keys(conversation.messages, seed)
            prompts.append(next(keys))
            goes_on = goes_on or next(keys, None) is not None
            groups.append(key_of(f"{seed}\0group\0{conversation.group}") if conversation.group else 0)
            origins.extend(origin_of(conversation, config.group_by))
            if not conversation.plain and len(system_prompts) < 2:
                system_prompts.add(conversation.system_prompt)
            answers.append(0 if conversation.plain or conversation.bad else _answer_key(conversation))
            kinds.append(2 if conversation.rejected else conversation.bad)
            labels.add(conversation)
            if len(prompts) % _PROGRESS_EVERY == 0:
                progress(len(prompts))
    progress(len(prompts))
    varies = len(system_prompts) > 1
    return Spool(
        path=path,
        prompts=np.frombuffer(prompts, np.uint64),
        groups=np.frombuffer(groups, np.uint64),
        origins=np.frombuffer(origins, ORIGIN),
        answers=np.frombuffer(answers, np.uint64),
        kinds=np.frombuffer(kinds, np.uint8),
        goes_on=goes_on,
        labelled=labels.found,
        system_prompt=SystemPrompt(text=None if varies else next(iter(system_prompts), None), varies=varies),
    )


def _answer_key(conversation: Conversation) -> int:
    """Return a key of all of its answers: many conversations end with the same farewell."""
    answers = [conversation.messages[at] for at in conversation.answers]
    calls = [call["function"] for answer in answers for call in answer.get("tool_calls", ())]
    return key_of("\0".join(answer["content"].strip() for answer in answers) + repr(calls))
