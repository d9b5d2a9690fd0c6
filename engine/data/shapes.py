"""The shapes that a record can have, recognised by its columns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from engine.data.feedback import MARK_NAMES
from engine.data.readers.records import fold


@dataclass(frozen=True)
class Shape:
    name: str
    needs: tuple[str, ...]
    """One column that holds it all; or the prompt's and the response's; or the chosen and the rejected answer's."""
    kind: Literal["turns", "exchange", "pair", "spans", "labelled", "text"] = "exchange"
    context: str | None = None
    """The shape's own column for a passage, which joins the prompt even if the prompt already has its words."""


_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_answer", "rejected_answer"),
    ("preferred", "dispreferred"),
    ("preferred", "rejected"),
    ("accepted", "rejected"),
)
TEXT = Shape("text", ("text",), "text")
VERTEX = Shape("vertex", ("contents",), "turns")
# The first that fits wins: many data sets carry a `text` or `prompt` column beside the fuller form.
SHAPES = (
    *(Shape("pair", names, "pair") for names in _PAIRS),
    Shape("messages", ("messages",), "turns"),
    Shape("sharegpt", ("conversations",), "turns"),
    Shape("alpaca", ("instruction", "output"), context="input"),
    Shape("instruction/response", ("instruction", "response"), context="context"),
    Shape("prompt/completion", ("prompt", "completion")),
    Shape("prompt/response", ("prompt", "response")),
    Shape("question/answer", ("question", "answer")),
    Shape("query/response", ("query", "response")),
    Shape("input/output", ("input", "output")),
    VERTEX,
    Shape("question/answers", ("question", "answers"), "spans"),
    Shape("text/label", ("text", "label"), "labelled"),
    Shape("text/label", ("text", "labels"), "labelled"),
    TEXT,
)
TURN_KEYS = ("from", "value")
CONVERSATION_NAMES = ("messages", "conversations", "contents")
PROMPT_NAMES = (*CONVERSATION_NAMES, "instruction", "prompt", "question", "query", "input", "context")
CONTEXT_NAMES = ("input", "context", "passage")
CHOSEN_NAMES = {chosen for chosen, _ in _PAIRS}
REJECTED_NAMES = tuple(dict.fromkeys(rejected for _, rejected in _PAIRS))
SYSTEM_NAMES = ("system", "system_prompt", "systeminstruction", "system_instruction")
TOOL_NAMES = ("tools", "functions", "toolconfig")
KNOWN_NAMES = {name for shape in SHAPES for name in shape.needs}
KNOWN_NAMES |= {"history", *TURN_KEYS, *CONTEXT_NAMES, *SYSTEM_NAMES, *TOOL_NAMES, *MARK_NAMES}


def recognise(columns: Iterable[str]) -> str | None:
    """Return the name of the shape that these columns have, or None if they need templates."""
    names = set(map(fold, columns))
    return next((shape.name for shape in SHAPES if names.issuperset(shape.needs)), None)


def usual_columns() -> str:
    """Return for a message: one spelling of each shape."""
    spellings = {shape.name: " + ".join(shape.needs) for shape in reversed(SHAPES)}
    return ", ".join(spellings[name] for name in dict.fromkeys(shape.name for shape in SHAPES))
