"""A complete trial's result, example by example: what a comparison with another trial resamples."""

from pathlib import Path

from engine.protocol import Rows, Value

ROW_SCORES = "row_scores.json"


class GroupedRows(Rows):
    groups: list[str]
    """Equal for the rows that are drawn together, in every trial of the sweep."""


class RowScores(Value):
    held_out: GroupedRows | None = None
    retain: GroupedRows | None = None
    answer_groups: list[str] = []
    """For each of the trial's answers."""
    answer_values: dict[str, list[list[float]]] = {}
    """By built-in metric, the numbers that each answer adds to it. With these, a comparison needs no text."""


def read_row_scores(path: Path | None) -> RowScores:
    return RowScores.model_validate_json(path.read_bytes()) if path else RowScores()
