"""A real Dask scheduler and its workers, as processes on loopback."""

import contextlib
import json
import os
import subprocess
import sys

import psutil

from tests.support import wait_for

_ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def engines(pid):
    """The living engine processes under this one."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * ("engine.worker" in child.cmdline())
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Cluster:
    def __init__(self, folder, protocol="tcp"):
        self.folder, self.protocol, self.processes = folder, protocol, {}
        self._family = []

    def __enter__(self):
        file = self.folder / "scheduler.json"
        self._start("scheduler", ["scheduler", "--port", "0", "--scheduler-file", file])
        try:
            wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        except BaseException:
            self.__exit__()
            raise
        self.address = json.loads(file.read_text())["address"]
        return self

    def __exit__(self, *_):
        self.end(list(self.processes))

    def end(self, names):
        """These processes, and all their children."""
        for name in names:
            self.kill(name)
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _start(self, name, arguments, python=(), environment=None):
        command = [sys.executable, "-P", *python, "-m", "dask", *arguments, *_ON_LOOPBACK, "--protocol", self.protocol]
        inherited = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
        own = {"CUDA_VISIBLE_DEVICES": "", "DASK_TEMPORARY_DIRECTORY": str(self.folder / name)}
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.folder, env=inherited | own | (environment or {})
            )

    def add(self, name, *options, nanny=False, threads=1, **how):
        """Returns once the worker has joined."""
        options = ["--name", name, "--nthreads", str(threads), "--nanny" if nanny else "--no-nanny", *options]
        self._start(name, ["worker", self.address, *options], **how)
        wait_for(lambda: "Registered to" in self.log(name) or self.processes[name].poll() is not None)
        assert "Registered to" in self.log(name), self.log(name)

    def kill(self, name):
        """Only that process: its children must notice by themselves."""
        process = self.processes[name]
        if process.poll() is None:
            self._family += psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def engines(self, name):
        found = engines(self.processes[name].pid)
        self._family += found  # one that a test suspends cannot exit with its parent
        return found

    def leases(self, name):
        return list((self.folder / name).glob("*/*/finesweep-*"))
