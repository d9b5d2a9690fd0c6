"""A chosen and a rejected answer, whether each is the answer alone or the whole conversation."""

import os
import re

from engine.data.conversation import Turn
from engine.data.feedback import is_good
from engine.data.readers.records import BadRecord, listed
from engine.data.rows import Row

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def transcript(text: str) -> list[Turn] | None:
    """Return the turns of `Human: ...`, a blank line, `Assistant: ...`."""
    before, *rest = _SPEAKER.split(text)
    if before or rest[:1] != ["Human"] or "Assistant" not in rest[::2]:
        return None
    turns = zip(rest[::2], rest[1::2], strict=True)
    return [{"role": "user" if who == "Human" else "assistant", "content": said.strip()} for who, said in turns]


def without_prompt(row: Row, chosen: str, rejected: str) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """Split a pair that has no prompt column into the words that both texts begin with, and the two answers."""
    others = [key for key, value in row.unread() if isinstance(value, str) and is_good(value) is None]
    if others:
        raise BadRecord(
            f"the pair has no prompt. If {listed(others)} holds it, say so on the source, with "
            f"`columns: {{prompt: {others[0][:40]}}}`. If each answer begins with it, hide those columns."
        )
    prompt, chosen, rejected = _shared_start(chosen, rejected)
    if prompt:
        row.notes.append("with the words that both answers begin with as the prompt")
    asked = [{"role": "user", "content": prompt}] if prompt else []
    return asked, [{"role": "assistant", "content": chosen}], [{"role": "assistant", "content": rejected}]


def _shared_start(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Return the whole words that both texts begin with, and what is left of each."""
    common = os.path.commonprefix([chosen[:-1], rejected[:-1]])  # noqa: RUF071
    end = max(common.rfind(" "), common.rfind("\n"), 0)
    return chosen[:end].rstrip(), chosen[end:].lstrip(), rejected[end:].lstrip()


def with_chosen(prompt: list[Turn], chosen: list[Turn], row: Row) -> list[Turn]:
    """Return the prompt and the chosen answer as one conversation, with nothing said twice."""
    if chosen and chosen[0]["role"] in ("assistant", "tool"):
        if prompt and prompt[-1]["role"] == "assistant" and chosen[0]["role"] == "assistant":
            if prompt[-1] != chosen[-1]:
                row.notes.append("with the chosen answer in the place of the conversation's last one")
            prompt = prompt[:-1]
        return prompt + chosen
    said = [turn["content"].strip() for turn in chosen]
    missing = [turn for turn in prompt if turn["content"].strip() not in said]
    if missing == prompt and not (prompt and prompt[-1]["role"] == "user"):
        return prompt + chosen
    system = [turn for turn in missing if turn["role"] == "system" and chosen[0]["role"] != "system"]
    if missing != system:
        row.notes.append("without its prompt, as the chosen conversation has another one")
    return system + chosen


def worse_answer(messages: list[Turn], chosen: list[Turn], rejected: list[Turn], row: Row) -> Turn | None:
    """Return the turn that rivals the last of `messages`. None, with a note, if the two do not make a pair."""
    if not (rejected and rejected[-1]["role"] == "assistant" and has_answer(rejected[-1])):
        row.notes.append("as an ordinary example, with no rejected answer")
        return None
    *lead, worse = rejected
    # Steps that only the chosen answer takes, such as a tool call, are not the rejected one's prompt.
    own_steps = len(chosen) > len(rejected) and chosen[0]["role"] in ("assistant", "tool")
    if own_steps or messages[len(messages) - len(rejected) : -1] != lead:
        row.notes.append("as an ordinary example, without a rejected conversation that differs before its last answer")
        return None
    if worse == messages[-1]:
        row.notes.append("as an ordinary example, since the rejected answer equals the chosen one")
        return None
    return {key: value for key, value in worse.items() if key != "weight"}


def has_answer(turn: Turn) -> bool:
    return bool(turn["content"].strip() or turn.get("tool_calls"))
