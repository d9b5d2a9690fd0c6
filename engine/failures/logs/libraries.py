"""Guesses the cause of an exception that no signature knows, from the library and the code that raised it."""

import re

from engine.failures.messages import REWRITTEN_SOURCE, TOO_LONG
from engine.failures.modes import Finding
from engine.failures.signatures import raising_code, raising_library

_TRAINERS = {"axolotl", "llamafactory", "llmtuner", "openrlhf", "swift", "torchtune", "trl", "verl", "xtuner"}
_REWRITERS = {"unsloth", "unsloth_zoo"}
_LENGTH = re.compile(
    r"max(?:imum)?[_ ]?(?:\w+[_ ])?len|cutoff_len|sequence_len|context (?:length|window)|truncat"
    r"|(?:input|prompt|sequence|sample|example)s? (?:is |are )?too long"
)
_EXCESS = re.compile(r"exceed|longer|larger|greater|more than|too long|too many|increas|\d ?> ?\d")
_DATA_CODE = re.compile(r"[/\\](?:data|datasets?|templates?|prompt_strategies)[/\\.]|collat|preprocess|tokeniz|encode")
_PATCHING_CODE = re.compile(r"patch|compiler")
# No setting and no example makes a released library's own code invalid.
_INVALID_CODE = re.compile(r"\b(?:name|unboundlocal|syntax|indentation)error\b")
_BROKEN_ASSUMPTION = re.compile(r"\b(?:index|key|type|attribute|assertion)error\b")
_ASKS_FOR_A_VERSION = re.compile(
    r"pip install|\b(?:upgrade|downgrade|reinstall)\b|please update|installed version"
    r"|version.{0,80}(?:not (?:yet )?supported|incompatible|required|mismatch)"
    r"|(?:incompatible|unsupported|requires).{0,60}(?:version|[<>=]= ?\d+\.\d)"
)


def guess_from_library(error: Finding, frames: str, while_importing: bool) -> Finding | None:
    """Return a broken installation or unfit data, or None if the traceback points to neither."""
    library = raising_library(frames)
    if not library:
        return None
    message = error.evidence.lower()
    code = raising_code(frames).lower()
    is_trainer = library in _TRAINERS | _REWRITERS
    if not while_importing and _LENGTH.search(message) and _EXCESS.search(message):
        return Finding("bad_data", error.evidence, TOO_LONG)
    is_broken = while_importing or bool(_INVALID_CODE.search(message) or _ASKS_FOR_A_VERSION.search(message))
    is_patching = is_trainer and bool(_PATCHING_CODE.search(code))
    if is_trainer and _DATA_CODE.search(code) and not (is_broken or is_patching):
        return Finding("bad_data", error.evidence)
    if library in _REWRITERS and (is_broken or is_patching or _BROKEN_ASSUMPTION.search(message)):
        return Finding("environment", error.evidence, REWRITTEN_SOURCE)
    if is_broken or is_patching:
        remedy = (
            f"The installed {library} probably does not fit the libraries around it. Install the versions that it "
            "pins, in a fresh virtual environment; `pip check` lists conflicts."
        )
        return Finding("environment", error.evidence, remedy)
    return None
