"""The user's program as a running process: its environment, what it writes, and what it uses."""

import codecs
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from engine import AS_INHERITED, QUIET
from engine.command.guardian import OUTPUT_VARIABLE, kill_writers_of
from engine.command.rendering import Launch

METRICS_FILE = "metrics.jsonl"
_HOOK = Path(__file__).with_name("hook")
# The Trainer's own MLflow callback would write into the sweep's store, or end one of its runs.
_OTHERS_QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "DISABLE_MLFLOW_INTEGRATION": "TRUE", "PYTHONUNBUFFERED": "1"}
_LONGEST_LINE = 2**16


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def search_path(own_env: Mapping[str, str]) -> str:
    """Return the program's PATH. It ends with our own folder, whose environment may not have been activated."""
    path = own_env.get("PATH") or os.environ.get("PATH", os.defpath)
    return os.pathsep.join([path, os.path.dirname(sys.executable)])


def environment_of(launch: Launch, output: Path, watch: Path, port: int, gpus: list[int]) -> dict[str, str]:
    """Return the user's own environment, without what was set for our engine."""
    restored = dict(os.environ) | json.loads(os.environ.get(AS_INHERITED, "{}"))
    unwanted = (AS_INHERITED, "MLFLOW_RUN_ID", "USE_HUB_KERNELS")
    env = {name: value for name, value in restored.items() if value is not None and name not in unwanted}
    env |= {name: value for name, value in QUIET.items() if name not in unwanted} | _OTHERS_QUIET
    visible = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index] if any(visible) else str(index) for index in gpus)
    env["MASTER_PORT"] = env["PET_MASTER_PORT"] = str(port)  # the latter is torchrun's default
    env |= launch.env
    env["PATH"] = search_path(launch.env)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HOOK), env.get("PYTHONPATH")]))
    return env | {
        OUTPUT_VARIABLE: str(output),
        "FINESWEEP_WATCH": str(watch),
        "FINESWEEP_METRICS": str(watch / METRICS_FILE),
    }


class Tail:
    """Reads the lines of a file as it grows. A carriage return ends one too, as in a progress bar."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._rest = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def lines(self, is_last: bool) -> list[str]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            content = file.read()
            self._offset += len(content)
            self._rest += self._decoder.decode(content)
        *lines, self._rest = self._rest.replace("\r", "\n").split("\n")
        if is_last or len(self._rest) > _LONGEST_LINE:
            lines.append(self._rest)
            self._rest = ""
        return [line for line in lines if line.strip()]


class Program:
    def __init__(self, words: list[str], folder: str, env: Mapping[str, str], log: Path) -> None:
        self._output = env[OUTPUT_VARIABLE]
        with log.open("ab") as output:
            self._guardian = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.command.guardian"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
                start_new_session=True,
            )
        assert self._guardian.stdin
        print(json.dumps({"words": words, "folder": folder, "env": dict(env)}), file=self._guardian.stdin, flush=True)
        self.status: int | None = None
        """Its exit status, once it has ended by itself."""
        self.error: str | None = None
        """Why it could not be started."""

    def has_ended(self) -> bool:
        if self.status is None and self._guardian.poll() is not None:
            assert self._guardian.stdout
            report = json.loads(self._guardian.stdout.read() or "{}")
            self.error = report.get("error")
            self.status = report.get("status", self._guardian.returncode)
        return self.status is not None

    def usage(self) -> tuple[int, float]:
        """Return the resident bytes and the CPU seconds of all of its processes."""
        resident = 0
        seconds = 0.0
        with suppress(psutil.Error):
            for process in psutil.Process(self._guardian.pid).children(recursive=True):
                with suppress(psutil.Error):
                    resident += process.memory_info().rss
                    seconds += sum(process.cpu_times()[:2])
        return resident, seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._guardian, suppress(BrokenPipeError):
            assert self._guardian.stdin
            self._guardian.stdin.close()
        kill_writers_of(self._output)
