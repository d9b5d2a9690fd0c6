"""The shapes that a record can have, recognised by its columns."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from itertools import product
from typing import Literal

from engine.data.choices import LIST_NAMES, option_names
from engine.data.feedback import MARK_NAMES
from engine.data.readers.records import fold


@dataclass(frozen=True)
class Shape:
    name: str
    needs: tuple[str, ...]
    """One column that holds it all; or the prompt's and the response's; or the chosen and the rejected answer's."""
    kind: Literal["turns", "exchange", "pair", "spans", "choices", "message rows", "labelled", "text"] = "exchange"
    context: str | None = None
    """The shape's own column for a passage, which joins the prompt even if the prompt already has its words."""
    by_cells: bool = False
    """Its column's name is a common word, so only cells that hold turns make it this shape."""

    def fits(self, names: Set[str]) -> bool:
        return all(name in names for name in self.needs) and (self.kind != "choices" or bool(option_names(names)))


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
VERTEX = Shape("vertex", ("contents",), "turns", by_cells=True)
_QUIZZES = product(
    ("question", "prompt", "query", "instruction"),
    ("answer", "answerkey", "answer_key", "answer_idx", "answer_index", "correct_answer", "correct", "label"),
)
_MESSAGE_ROWS = product(
    ("conversation_id", "conv_id", "chat_id", "dialogue_id", "dialog_id", "session_id", "thread_id"),
    ("role", "from", "speaker"),
    ("content", "text", "message", "value", "utterance"),
)
# The first that fits wins: many data sets carry a `text` or `prompt` column beside the fuller form.
SHAPES = (
    *(Shape("pair", names, "pair") for names in _PAIRS),
    Shape("messages", ("messages",), "turns"),
    Shape("sharegpt", ("conversations",), "turns"),
    *(Shape("multiple choice", names, "choices") for names in _QUIZZES),
    Shape("alpaca", ("instruction", "output"), context="input"),
    Shape("instruction/response", ("instruction", "response"), context="context"),
    Shape("prompt/completion", ("prompt", "completion")),
    Shape("prompt/response", ("prompt", "response")),
    Shape("question/answer", ("question", "answer")),
    Shape("query/response", ("query", "response")),
    Shape("input/output", ("input", "output")),
    VERTEX,
    Shape("conversation", ("conversation",), "turns", by_cells=True),
    *(Shape("one message a row", names, "message rows") for names in _MESSAGE_ROWS),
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
KNOWN_NAMES |= {"history", *TURN_KEYS, *CONTEXT_NAMES, *SYSTEM_NAMES, *TOOL_NAMES, *MARK_NAMES, *LIST_NAMES}


def recognise(columns: Iterable[str]) -> str | None:
    """Return the name of the shape that these columns have, or None if they need templates."""
    names = set(map(fold, columns))
    return next((shape.name for shape in SHAPES if shape.fits(names)), None)


def usual_columns() -> str:
    """List one spelling of each shape's columns, for an error message."""
    spellings = {shape.name: " + ".join(shape.needs) for shape in reversed(SHAPES)}
    spellings["multiple choice"] = "question + choices + answer"
    return ", ".join(spellings[name] for name in dict.fromkeys(shape.name for shape in SHAPES))
