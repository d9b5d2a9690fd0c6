"""Doing a Python program's calls in a child process, so that none of its own state changes.

MLflow, Optuna and the Hugging Face libraries are steered through environment variables and other globals. A process
has only one set of those, whatever thread asks, so we can set them only in a process of our own. The child sends back
what it prints, and calls to the program's own metric functions, which then run in the calling thread.
"""

import atexit
import functools
import gc
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, ParamSpec, TypeVar

from engine import QUIET
from engine.errors import FinesweepError
from orchestrator.base.functions import RemoteFunction, source_digest, takes_rows

P = ParamSpec("P")
R = TypeVar("R")

_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_STREAMS = ("stdout", "stderr")
_STOP_SECONDS = 30

_is_our_process = False
_caller: "_Caller | None" = None
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_named: dict[tuple[str, str], Callable[..., Any]] = {}


def own_this_process() -> None:
    """Declare that this process runs no program but ours. It has to come before any library is imported."""
    global _is_our_process
    _is_our_process = True
    os.environ.update(QUIET)
    # Otherwise the collector spends a second or two on the libraries' own objects, as they load and again at exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def hosted(function: Callable[P, R]) -> Callable[P, R]:
    """Run the function in a child process, unless this process is ours."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        if _is_our_process:
            return function(*arguments, **options)
        return _Child().call(function, arguments, options)

    return call


def callers_function(module: str, name: str) -> Callable[..., Any] | None:
    """Return this function of the calling program, if that has imported the module, as it has `__main__`."""
    return _caller.ask("find", module, name) if _caller else _named.get((module, name))


def name_for(function: Callable[..., Any]) -> str:
    """Return a `module:function` under which `callers_function` finds this one, even if it is nested or a lambda."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if not name.isidentifier():
        # A sweep knows its objective by name, so two lambdas must not pass for one.
        code = getattr(function, "func", function).__code__
        constants = [constant for constant in code.co_consts if isinstance(constant, str | int | float)]
        name = f"lambda_{zlib.crc32(code.co_code + repr((code.co_names, constants)).encode()):08x}"
    _named["__main__", name] = function
    return f"__main__:{name}"


@dataclass(frozen=True)
class _CallersFunction(RemoteFunction):
    """Stands for a function that cannot be sent to the child, such as a lambda or one from a notebook."""

    number: int
    takes_rows: bool
    source_digest: str
    __name__: str

    def __call__(self, *arguments: Any) -> Any:
        assert _caller
        return _caller.ask("call", self.number, arguments)


def _sendable(error: Exception) -> Exception:
    """Return the error as a type that the caller can unpickle without importing another library."""
    if isinstance(error, FinesweepError):
        return error
    if type(error).__module__ == "builtins":
        sent = error
    else:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    sent.add_note("".join(traceback.format_exception(error)))
    return sent


class _Child:
    """The calling program's side of one call."""

    def __init__(self) -> None:
        self._functions: list[Callable[..., Any]] = []
        self._named = dict(_named)  # another thread may soon give a name to another function

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kinds = {name: _kind_of(getattr(sys, name)) for name in _STREAMS}
        request = pickle.dumps(
            (function.__module__, function.__name__, self._packed(arguments), self._packed(options), kinds)
        )
        self._connection, theirs = Pipe()
        with self._connection:
            with theirs:
                # Its own session keeps Ctrl-C from reaching it twice.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _CHILD, str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            try:
                self._connection.send_bytes(request)
                return self._answer_until_done()
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                self._show_last_words()
                raise
            finally:
                self._connection.close()  # which ends the child, if nothing else has
                process.wait()

    def _packed(self, value: Any) -> Any:
        if callable(value):
            self._functions.append(value)
            name = getattr(value, "__name__", type(value).__name__)
            return _CallersFunction(len(self._functions) - 1, takes_rows(value), source_digest(value), name)
        if isinstance(value, Mapping):
            return {key: self._packed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._packed(item) for item in value]
        return value

    def _answer_until_done(self) -> Any:
        while True:
            try:
                kind, *details = self._connection.recv()
            except (EOFError, ConnectionError):
                raise FinesweepError("finesweep's process was killed. The same call, made again, goes on") from None
            if kind == "result":
                return details[0]
            if kind == "error":
                raise details[0]
            if kind == "write":
                _write(*details)
                continue
            try:
                value = self._find(*details) if kind == "find" else self._call(*details)
            except Exception as error:
                self._connection.send(("error", _sendable(error)))
            else:
                self._connection.send(("result", value))

    def _find(self, module: str, name: str) -> _CallersFunction | None:
        function = self._named.get((module, name)) or getattr(sys.modules.get(module), name, None)
        return self._packed(function) if callable(function) else None

    def _call(self, number: int, arguments: tuple[Any, ...]) -> float:
        """Call one of the program's metric functions. A float goes back, since a tensor would need its library."""
        return float(self._functions[number](*arguments))

    def _show_last_words(self) -> None:
        """Show what the child still prints, which also gives it time to record its trials as interrupted."""
        try:
            while self._connection.poll(_STOP_SECONDS):
                kind, *details = self._connection.recv()
                if kind != "write":
                    return
                _write(*details)
        except (EOFError, ConnectionError):
            return


def _kind_of(stream: Any) -> str:
    if type(stream).__module__.startswith("ipykernel"):
        return "notebook"
    return "terminal" if stream and stream.isatty() else "file"


def _write(name: str, text: str) -> None:
    print(text, end="", file=getattr(sys, name), flush=True)


class _Caller:
    """The child's side. Any of its threads may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.RLock()
        self._asking = threading.Lock()
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            while True:
                self._replies.put(self._connection.recv())
        finally:
            os._exit(0)  # the program has gone, however it ended

    def send(self, *message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def ask(self, *message: Any) -> Any:
        with self._asking:
            self.send(*message)
            kind, value = self._replies.get()
        if kind == "error":
            raise value
        return value


class _CallersStream(io.TextIOBase):
    """Writes to the program's stream, which may be a notebook's or redirected."""

    encoding = "utf-8"

    def __init__(self, caller: _Caller, name: str, kind: str) -> None:
        self._caller = caller
        self._name = name
        self._is_terminal = kind == "terminal"
        self.is_notebook = kind == "notebook"

    def write(self, text: str) -> int:
        self._caller.send("write", self._name, text)
        return len(text)

    def isatty(self) -> bool:
        return self._is_terminal


def serve(descriptor: int) -> None:
    """Run as the child process: make the one call, and send back its result or its error."""
    global _caller
    own_this_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    connection = Connection(descriptor)
    module, name, arguments, options, kinds = connection.recv()
    _caller = _Caller(connection)
    for stream in _STREAMS:
        setattr(sys, stream, _CallersStream(_caller, stream, kinds[stream]))
    try:
        _caller.send("result", getattr(import_module(module), name)(*arguments, **options))
    except KeyboardInterrupt:
        _caller.send("error", KeyboardInterrupt())
    except Exception as error:
        _caller.send("error", _sendable(error))
