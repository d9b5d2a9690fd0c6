"""The user's program as a running process: its environment, and what it uses."""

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
from engine.command.outputs import Outputs
from engine.command.rendering import Launch

METRICS_FILE = "metrics.jsonl"
_HOOK = Path(__file__).with_name("hook")
_OTHERS_QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}
# With these, the program's own MLflow callback would write into the sweep's experiment, or end one of its runs.
_OUR_MLFLOW = ("MLFLOW_RUN_ID", "MLFLOW_PARENT_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def own_programs(launch: Launch, folder: str) -> str | None:
    """Return the `bin` folder of the environment that the program lives in, if the command names it by its path."""
    home = Path(os.path.abspath(os.path.join(folder, launch.words[0]))).parent
    is_environment = (home.parent / "pyvenv.cfg").exists() or (home.parent / "conda-meta").exists()
    if os.sep in launch.words[0] and is_environment:
        return str(home)
    return None


def search_path(launch: Launch, folder: str) -> str:
    """Return the program's PATH, as if the environment that it lives in had been activated."""
    path = launch.env.get("PATH") or os.environ.get("PATH", os.defpath)
    home = own_programs(launch, folder)
    if home:
        return os.pathsep.join([home, path])
    return os.pathsep.join([path, os.path.dirname(sys.executable)])  # a bare name may be installed beside us


def environment_of(
    launch: Launch, *, folder: str, outputs: Outputs, watch: Path, port: int, gpus: list[int]
) -> dict[str, str]:
    """Return the user's own environment, without what was set for our engine."""
    restored = dict(os.environ) | json.loads(os.environ.get(AS_INHERITED, "{}"))
    unwanted = (AS_INHERITED, "USE_HUB_KERNELS", *_OUR_MLFLOW)
    env = {name: value for name, value in restored.items() if value is not None and name not in unwanted}
    env |= {name: value for name, value in QUIET.items() if name not in unwanted} | _OTHERS_QUIET
    env |= {"MLFLOW_TRACKING_URI": (outputs.copies / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    visible = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index] if any(visible) else str(index) for index in gpus)
    env |= launch.env
    env["MASTER_PORT"] = env["PET_MASTER_PORT"] = str(port)  # the latter is torchrun's default
    env["PATH"] = search_path(launch, folder)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HOOK), env.get("PYTHONPATH")]))
    return env | {
        OUTPUT_VARIABLE: str(outputs.output),
        "FINESWEEP_WATCH": str(watch),
        "FINESWEEP_METRICS": str(watch / METRICS_FILE),
    }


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
