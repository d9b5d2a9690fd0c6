"""A trial's folder: its journal, its checkpoint and its artifacts."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from engine.protocol import Answer
from orchestrator.store.journal import Journal
from orchestrator.store.store import write_whole

ANSWERS, BASE_ANSWERS = "answers.json", "base_answers.json"
SYSTEM_PROMPT = "system_prompt.json"


class Cursor(BaseModel):
    """How much of a journal has reached which tracking store."""

    target: str = ""
    run_id: str | None = None
    offset: int = 0
    artifacts_owed: bool = False
    """The events have arrived, but uploading the files failed."""


class TrialFiles:
    def __init__(self, folder: Path) -> None:
        self.folder, self.journal = folder, Journal(folder / "journal.jsonl")
        self.checkpoint, self.artifacts = folder / "checkpoint.pt", folder / "artifacts"
        self.adapter = self.artifacts / "adapter"

    def cursor(self) -> Cursor:
        path = self.folder / "sent.json"
        return Cursor.model_validate_json(path.read_bytes()) if path.exists() else Cursor()

    def move_cursor(self, cursor: Cursor) -> None:
        write_whole(self.folder / "sent.json", cursor.model_dump_json())

    def log(self, text: str) -> None:
        with (self.artifacts / "log.txt").open("a", encoding="utf-8") as file:
            file.write(text)

    def keep_answers(self, answers: Sequence[Answer], name: str = ANSWERS) -> None:
        """In the format of MLflow's tables."""
        table = {"columns": list(Answer.model_fields), "data": [list(a.model_dump().values()) for a in answers]}
        write_whole(self.artifacts / name, json.dumps(table, ensure_ascii=False))


def read_answers(path: Path | None) -> list[Answer]:
    table = json.loads(path.read_bytes()) if path and path.exists() else {"data": []}
    return [Answer(**dict(zip(table["columns"], row, strict=True))) for row in table["data"]]
