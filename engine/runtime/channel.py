"""A worker's connection to the orchestrator."""

import os
import queue
import threading
import time
from typing import TextIO

from engine.failures.modes import Phase
from engine.protocol import Message, Position, decode, encode

_HEARTBEAT_SECONDS = 0.5


class Channel:
    def __init__(self, incoming: TextIO, outgoing: TextIO) -> None:
        self.attempt = ""
        self.phase: Phase = "load"
        self.step = 0
        self._outgoing = outgoing
        self._lock = threading.Lock()
        self._last_sent = 0.0
        self._inbox: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()

    def _listen(self, incoming: TextIO) -> None:
        for line in incoming:
            self._inbox.put(line)
        os._exit(0)  # the orchestrator has gone, however it ended

    def receive(self) -> Message:
        return decode(self._inbox.get())

    def send(self, message: Message) -> None:
        with self._lock:
            self._outgoing.write(encode(message.model_copy(update={"attempt": self.attempt})))
            self._outgoing.flush()
            self._last_sent = time.monotonic()

    def enter(self, phase: Phase, step: int = 0) -> None:
        """Say where the job is, so that even a worker that dies without a word has a phase and a step."""
        self.phase = phase
        self.step = step
        self.send(Position(phase=phase, step=step))

    def heartbeat(self, done: int = 0) -> None:
        """Show that a long phase is not a stall."""
        if time.monotonic() - self._last_sent > _HEARTBEAT_SECONDS:
            self.send(Position(phase=self.phase, step=self.step, done=done))

    def downloaded(self, size: int) -> None:
        self.send(Position(phase=self.phase, step=self.step, downloaded=size))
