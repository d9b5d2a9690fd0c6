"""What every job needs of its worker. A command needs no more, so this imports no torch."""

import shutil
import uuid
from pathlib import Path

from engine.facts import Device
from engine.runtime.channel import Channel


class Workspace:
    def __init__(self, device: Device, channel: Channel, scratch: Path) -> None:
        self.device = device
        self.channel = channel
        self._outputs = scratch / "outputs"

    def output(self) -> Path:
        """Return a new path for a file or folder that the orchestrator will fetch."""
        self._outputs.mkdir(parents=True, exist_ok=True)
        return self._outputs / uuid.uuid4().hex

    def clear_outputs(self) -> None:
        shutil.rmtree(self._outputs, ignore_errors=True)
