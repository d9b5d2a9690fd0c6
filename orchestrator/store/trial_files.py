"""A trial's folder: its journal, its checkpoint and its artifacts."""

import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from engine.files import write_whole
from engine.protocol import Answer, Value
from engine.scores import ExampleScores
from orchestrator.store.journal import Journal

ANSWERS = "answers.json"
BASE_ANSWERS = "base_answers.json"
SAMPLE_ANSWERS = "sample_answers.json"
_ROWS = ".rows.json"
PROGRAM_LOG = "program.log"
SYSTEM_PROMPT = "system_prompt.json"

ROW_SCORES = "row_scores.json"


class Cursor(BaseModel):
    """How much of a journal has reached which tracking store."""

    target: str = ""
    run_id: str | None = None
    offset: int = 0
    artifacts_owed: bool = False
    """The events have arrived, but uploading the files failed."""


class TrialFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.journal = Journal(folder / "journal.jsonl")
        self.checkpoint = folder / "checkpoint.pt"
        """For a command, it holds only the path of a checkpoint in `program_files`."""
        self.program_files = folder / "program"
        self.written = folder / "written"
        """What a command wrote besides its weights. It stays in the store."""
        self.inputs = folder / "inputs.json"
        """Digests of the files that a command read."""
        self.start_scores = folder / "start_scores.json"
        """How a command's model did on its held-out examples before training."""
        self.training_example = folder / "training_example.json"
        """It shows a command's prompt format. It is a row of the user's data, so it is no artifact."""
        self.artifacts = folder / "artifacts"
        self.adapter = self.artifacts / "adapter"

    def answers_at(self, step: int) -> Path:
        """Return where the answers of an evaluation are kept. They are no artifact, and so are never shared."""
        return self.folder / "evaluations" / f"{step}.json"

    def cursor(self) -> Cursor:
        path = self.folder / "sent.json"
        if path.exists():
            return Cursor.model_validate_json(path.read_bytes())
        return Cursor()

    def move_cursor(self, cursor: Cursor) -> None:
        write_whole(self.folder / "sent.json", cursor.model_dump_json())

    def drop_checkpoint(self) -> None:
        self.checkpoint.unlink(missing_ok=True)
        shutil.rmtree(self.program_files, ignore_errors=True)

    def log(self, text: str, name: str = "log.txt") -> None:
        with (self.artifacts / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def keep_answers(self, answers: Sequence[Answer], name: str = ANSWERS) -> None:
        write_answers(self.artifacts / name, answers)


def write_answers(path: Path, answers: Sequence[Answer]) -> None:
    """Write them in the format of MLflow's tables. Their records go beside that, in a file that is never shared."""
    if any(answer.row for answer in answers):
        write_whole(path.with_suffix(_ROWS), json.dumps([answer.row for answer in answers]))
    dumped = [answer.model_dump() for answer in answers]
    table = {"columns": list(dumped[0]), "data": [list(one.values()) for one in dumped]}
    write_whole(path, json.dumps(table, ensure_ascii=False))


def read_answers(path: Path | None) -> list[Answer]:
    if not (path and path.exists()):
        return []
    table = json.loads(path.read_bytes())
    fields = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
    if path.with_suffix(_ROWS).exists():
        rows = json.loads(path.with_suffix(_ROWS).read_bytes())
        fields = [one | {"row": row} for one, row in zip(fields, rows, strict=True)]
    return [Answer(**one) for one in fields]


class GroupedScores(ExampleScores):
    groups: list[str]
    """Equal for the rows that are drawn together, in every trial of the sweep."""

    def with_sizes(self, bits_per_byte: float | None) -> Self:
        """Fill in the sizes that format 2 lacks: the total that the trial's score implies, shared among the groups."""
        if self.sizes or not bits_per_byte:
            return self
        _, group_of, members = np.unique(self.groups, return_inverse=True, return_counts=True)
        bytes_a_group = sum(self.nats) / math.log(2) / bits_per_byte / len(members)
        return self.model_copy(update={"sizes": (bytes_a_group / members[group_of]).tolist()})


class RowScores(Value):
    held_out: GroupedScores | None = None
    retain: GroupedScores | None = None
    answer_groups: list[str] = []
    """For each of the trial's answers."""
    answer_values: dict[str, list[list[float]]] = {}
    """By built-in metric, the numbers that each answer adds to it. With these, a comparison needs no text."""


def read_row_scores(path: Path | None) -> RowScores:
    if path:
        return RowScores.model_validate_json(path.read_bytes())
    return RowScores()
