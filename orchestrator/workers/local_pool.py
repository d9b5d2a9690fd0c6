"""This machine's workers: one for each device, or for each group of GPUs that a trial needs."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.errors import FinesweepError, InputError, OutsideError
from engine.facts import Device
from orchestrator.workers.interface import Pool, Worker, WorkerLostError
from orchestrator.workers.local import LocalWorker


def _name(indices: Sequence[int]) -> str:
    return ",".join(f"cuda:{index}" for index in indices)


def _groups(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[start : start + size] for start in range(0, len(indices) - size + 1, size)]


class _FirstWorker(LocalWorker):
    """Finds the roomiest GPUs and keeps those of one trial, leaving the rest for other workers."""

    def __init__(self, scratch: Path, cache: Path, size: int) -> None:
        super().__init__("auto", scratch, cache)
        self._size = size
        self.spare: Sequence[int] = ()
        """The other GPUs of its model that are at least half free."""

    def ready(self) -> Device:
        device = super().ready()
        if self.name == "auto" and device.indices:
            if len(device.indices) < self._size:
                raise InputError(
                    f"execution.devices_per_trial is {self._size}, and the free GPUs of one model are only "
                    f"{_name(device.indices)}"
                )
            self.spare = device.indices[self._size :]
            self.device = device = device.first_gpus(self._size)
            self.name = _name(device.indices)
        return device


class _OptionalWorker(LocalWorker):
    """A worker that the user did not ask for by name, so the sweep goes on if it does not start."""

    def ready(self) -> Device:
        try:
            device = super().ready()
        except WorkerLostError:
            raise
        except FinesweepError as error:
            self.leave_out(str(error))
            raise WorkerLostError(str(error)) from None
        if device.is_mostly_taken:
            self.leave_out(device.describe_taken())
            raise WorkerLostError(device.describe_taken())
        return device


class LocalPool(Pool):
    """Workers on the named devices, or else on every GPU. `note` may get the same message many times."""

    def __init__(
        self,
        devices: Sequence[str],
        scratch: Path,
        cache: Path,
        devices_per_trial: int = 1,
        note: Callable[[str], None] = lambda _: None,
        only_commands: bool = False,
    ) -> None:
        """With `only_commands`, workers start without the engine. One that gets an engine's job starts anew."""
        self._only_commands = only_commands
        self._size = devices_per_trial
        self._scratch = scratch
        self._cache = cache
        self._note = note
        self._scout = None if devices else _FirstWorker(scratch, cache, devices_per_trial)
        self._workers: list[LocalWorker]
        if self._scout:
            self._workers = [self._scout]
        else:
            self._workers = [LocalWorker(name, scratch, cache) for name in self._named(devices)]
        for worker in self._workers:
            worker.only_commands = only_commands
            worker.launch()  # importing torch takes seconds, which we spend reading the data

    def _named(self, devices: Sequence[str]) -> Sequence[str]:
        if self._size == 1 or not all(re.fullmatch(r"cuda:\d+", device) for device in devices):
            return devices
        if len(devices) < self._size:
            raise InputError(f"execution.devices_per_trial is {self._size}, and there are only {', '.join(devices)}")
        indices = [int(device.removeprefix("cuda:")) for device in devices]
        return [_name(group) for group in _groups(indices, self._size)]

    def workers(self) -> list[Worker]:
        self._add_other_gpus()
        present: list[Worker] = [worker for worker in self._workers if not worker.gone]
        known = len(self._workers)
        self._regroup()
        present += self._workers[known:]
        reasons = [f"{worker.name} is left out: {worker.unfit}" for worker in self._workers if worker.unfit]
        if not present:
            raise OutsideError("; ".join(reasons), "Wait until the GPU is free, or name another with --devices.")
        for reason in reasons:
            self._note(reason)
        return present

    def _add(self, groups: Sequence[Sequence[int]]) -> None:
        for group in groups:
            worker = _OptionalWorker(_name(group), self._scratch, self._cache)
            worker.only_commands = self._only_commands
            self._workers.append(worker)

    def _add_other_gpus(self) -> None:
        scout = self._scout
        if not scout or not scout.device or (scout.device.indices and scout.name == "auto"):
            return
        self._scout = None
        if self._size == 1:
            self._add([[index] for index in scout.device.gpus if index not in scout.device.indices])
        else:
            self._add(_groups(scout.spare, self._size))

    def _gpus_like(self, device: Device) -> list[int]:
        """Return the GPUs of this model that any worker has had, and that were not left out."""
        usable: dict[int, bool] = {}
        for worker in self._workers:
            if worker.device and worker.device.name == device.name:
                usable |= dict.fromkeys(worker.device.indices, not worker.unfit)
        return [index for index, is_usable in usable.items() if is_usable]

    def _regroup(self) -> None:
        """Once a trial has asked for more GPUs, retire the workers of that model, and start fewer and larger ones."""
        for worker in list(self._workers):
            if not worker.device or worker.device.backend != "cuda":
                continue
            gpus = self._gpus_like(worker.device)
            worker.most_devices = len(gpus)
            if worker.wanted_devices <= len(worker.device.indices):
                continue
            alike = [other for other in self._workers if other.device and other.device.name == worker.device.name]
            for other in alike:
                other.retiring = True
            if all(other.gone for other in alike):
                size = max(1, min(len(gpus), max(other.wanted_devices for other in alike)))
                for other in alike:
                    other.wanted_devices = 1
                self._add(_groups(gpus, size))
                self._note(f"a trial needs {size} GPUs, so {len(gpus) // size} can run at once from now on")

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


@contextmanager
def temporary_pool(
    devices: Sequence[str], cache: Path | None = None, near: Path | None = None, **options: Any
) -> Iterator[tuple[LocalPool, Path]]:
    """Yield the pool, and a temporary folder inside `near` or the system's own. `options` are the pool's."""
    with TemporaryDirectory(prefix=".finesweep-", dir=near) as name:
        folder = Path(name).absolute()
        with LocalPool(devices, folder, cache or folder / "cache", **options) as pool:
            yield pool, folder
