"""A user's metric function, which always runs in another process than the sweep's.

There it has the main thread for its signals, its own import path, and no way to print into our standard output.
"""

import hashlib
import inspect
import os
import subprocess
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from types import CodeType
from typing import Any

from orchestrator.base import function_process
from orchestrator.base.processes import ending_with_us

_STANDARD_ERROR = 2
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 2


class RemoteFunction(ABC):
    """Stands for a function that another process has."""

    takes_rows: bool
    source_digest: str

    @abstractmethod
    def __call__(self, *arguments: Any) -> float:
        """Call the function in that process."""


def takes_rows(function: Callable[..., Any]) -> bool:
    """Return whether a metric function wants the records that its answers belong to."""
    if isinstance(function, RemoteFunction):
        return function.takes_rows
    return function_process.has_rows_argument(function)


def source_digest(function: Callable[..., Any]) -> str:
    """Return a digest that changes when the function's code does."""
    if isinstance(function, RemoteFunction):
        return function.source_digest
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return hashlib.sha256(_described(code).encode()).hexdigest()[:16]


def _described(value: Any) -> str:
    """Describe compiled code by what it does, and not by its place in a file or a notebook."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_described(constant) for constant in value.co_consts]))
    if isinstance(value, frozenset):  # whose order differs from process to process
        return repr(sorted(map(repr, value)))
    return repr(value)


class ImportedFunction(RemoteFunction):
    """A `module:function` in a child process, which lasts as long as this object. Calls take turns."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder.absolute()
        self._turn = threading.Lock()
        self._is_running = False
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)
        self.takes_rows, self.source_digest = self._start()

    def __call__(self, *arguments: Any) -> float:
        with self._turn:
            if not self._is_running and self._start()[1] != self.source_digest:
                self._stop()
                raise RuntimeError("its code was edited while it was in use")
            with suppress(ConnectionError):  # the reply tells how the process ended
                self._connection.send(arguments)
            return float(self._reply()[0])

    def _start(self) -> list[Any]:
        """Start the child process. Return whether the function takes rows, and the digest of its source."""
        self._connection, theirs = Pipe()
        places = {
            "FINESWEEP_FUNCTION_FOLDER": str(self._folder),
            "FINESWEEP_FUNCTION_PATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with theirs:
            # With -B, no bytecode is left in the user's folder, where it could outlive a quick edit.
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-B", "-u", function_process.__file__, str(theirs.fileno()), self._name],
                env=os.environ | places,
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._resources.enter_context(ending_with_us(process))
        self._resources.callback(_let_exit, process)
        self._resources.callback(self._connection.close)
        self._is_running = True
        return self._reply()

    def _stop(self) -> None:
        self._is_running = False
        self._resources.close()

    def _reply(self) -> list[Any]:
        try:
            # The processes of its pool keep the connection open after it has died.
            while not self._connection.poll(_POLL_SECONDS):
                if self._process.poll() is not None and not self._connection.poll():
                    raise EOFError
            kind, *details = self._connection.recv()
        except (EOFError, ConnectionError):
            self._stop()
            status = self._process.returncode
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise ChildProcessError(f"its process {how}") from None
        except KeyboardInterrupt:
            self._stop()  # or the next call would get this one's reply
            raise
        if kind == "error":
            name, message = details
            # Its class may come from a module that only the child can import.
            raise type(name, (Exception,), {})(message)
        return details


def _let_exit(process: subprocess.Popen[bytes]) -> None:
    """Give the process a moment to close its files and exit."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
