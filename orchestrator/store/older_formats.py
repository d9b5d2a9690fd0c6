"""How a sweep from an older store differs. Nothing else compares the number of a format with a constant."""

from typing import Annotated

from pydantic import AliasChoices, Field

MadeInFormat = Annotated[int, Field(validation_alias=AliasChoices("made_in_format", "reading"))]
"""The store's format when a sweep was created. Format 2 kept the same number under another name."""


def computed_in_stored_type(made_in_format: int) -> bool:
    """Return whether a quantized checkpoint computed in its own type, whatever `model.precision` said."""
    return made_in_format < 2


def has_exact_split(made_in_format: int) -> bool:
    """Return whether its held-out share kept only identical prompts together, or only identical cells."""
    return made_in_format < 3


def split_ignores_start(made_in_format: int) -> bool:
    """Return whether its held-out share was drawn with no regard to what `adapter.init_from` was trained on."""
    return made_in_format < 4


def reading_hint(made_in_format: int) -> str:
    """Return what to add to a message about another data digest. Data has been read as it is now since format 4."""
    if made_in_format >= 4:
        return ""
    return (
        ". An earlier release made this sweep. If the files are unchanged, this one reads them differently: "
        "CHANGELOG.md lists how"
    )
