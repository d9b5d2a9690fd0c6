"""What `stop` and `add` ask of a sweep. Each request is a file, which the process that runs the sweep takes."""

import time
import uuid
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from engine.files import write_whole
from orchestrator.store.store import Store


class TrialRequest(BaseModel):
    sweep_id: str
    """A request does not pass on to a later sweep of the same name."""
    prune: int | None = None
    add: dict[str, Any] | None = None


class Requests:
    def __init__(self, store: Store, name: str) -> None:
        self._folder = store.root / "requests" / name
        self.stop = self._folder / "stop"
        """While this file exists, the whole run is to end."""

    def ask_to_stop(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self.stop.touch()

    def put(self, request: TrialRequest) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{time.time_ns()}-{uuid.uuid4().hex[:6]}.json"
        write_whole(path, request.model_dump_json())
        return path

    def waiting(self) -> dict[Path, TrialRequest]:
        """Return the requests, oldest first. Whoever has dealt with one removes its file."""
        paths = sorted(self._folder.glob("[0-9]*.json"))
        return {path: TrialRequest.model_validate_json(path.read_bytes()) for path in paths}
