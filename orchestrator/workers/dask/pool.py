"""The workers of a Dask cluster, as they come and go."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator

from engine.errors import FinesweepError, InputError
from orchestrator.workers.dask.remote import RemoteWorker
from orchestrator.workers.dask.scheduler import Scheduler, SchedulerLostError, full_address, is_exposed
from orchestrator.workers.interface import Pool, Worker

_LOOK_SECONDS = 1
_FIRST_CLAIMS_SECONDS = 20
_RELEASE_SECONDS = 5


class ClusterPool(Pool):
    """Takes every Dask worker that no other sweep holds. `note` may get the same message many times."""

    def __init__(self, address: str, note: Callable[[str], None] = lambda _: None) -> None:
        address = full_address(address)
        if is_exposed(address):
            note(
                f"{address} is not encrypted. Your data crosses the network in the clear, and anyone who can reach "
                "that port can run code on the cluster and on this machine. Use TLS and a tls:// address"
            )
        self._scheduler = Scheduler(address)
        self._note = note
        self._sweep = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._known: dict[str, RemoteWorker] = {}
        """The latest attempt at a lease on each Dask worker that the scheduler lists."""
        self._claims: dict[str, threading.Thread] = {}
        self._held: list[RemoteWorker] = []
        try:
            self._look()
            threading.Thread(target=self._watch, daemon=True).start()
            _join(list(self._claims.values()), _FIRST_CLAIMS_SECONDS)
        except BaseException:
            self.close()
            raise

    def _watch(self) -> None:
        with contextlib.suppress(SchedulerLostError):  # `workers` raises it
            while not self._closing.wait(_LOOK_SECONDS):
                self._look()

    def _look(self) -> None:
        listed = self._scheduler.workers()
        with self._lock:
            for address in self._known.keys() - listed.keys():
                self._known.pop(address).gone = True
                del self._claims[address]
            for address, details in listed.items():
                known = self._known.get(address)
                if not self._closing.is_set() and (not known or (known.gone and not known.unfit)):
                    worker = self._known[address] = RemoteWorker(self._scheduler, address, details, self._note)
                    # In its own thread, so that a worker that hangs holds up no other.
                    self._claims[address] = threading.Thread(target=self._claim, args=(worker,), daemon=True)
                    self._claims[address].start()
            held = (address for address, worker in self._known.items() if worker in self._held and not worker.gone)
            self._scheduler.held = list(held)

    def _claim(self, worker: RemoteWorker) -> None:
        with contextlib.suppress(FinesweepError):
            if worker.claim(self._sweep):
                self._held.append(worker)
                return
            if not worker.unfit:
                self._note(f"another sweep holds the worker {worker.name}; this one takes it when it is free")
        worker.gone = True

    def workers(self) -> list[Worker]:
        self._scheduler.check()
        with self._lock:
            reasons = [worker.unfit for worker in self._known.values()]
        # A sweep that has had a good worker waits for another.
        if reasons and all(reasons) and not any(worker.device for worker in self._held):
            raise InputError("\n  ".join(["--cluster: no worker can run trials:", *filter(None, reasons)]))
        for reason in filter(None, reasons):
            self._note(reason)
        present: list[Worker] = [worker for worker in self._held if not worker.gone]
        for notice in _shared_gpus(present):
            self._note(notice)
        return present

    def close(self) -> None:
        with self._lock:
            if self._closing.is_set():
                return
            self._closing.set()
            claims = list(self._claims.values())
        _join(claims, _LOOK_SECONDS)
        releases = [threading.Thread(target=worker.release, daemon=True) for worker in self._held]
        for thread in releases:
            thread.start()
        _join(releases, _RELEASE_SECONDS)  # a lease that this misses runs out by itself
        self._scheduler.close()


def _shared_gpus(workers: Iterable[Worker]) -> Iterator[str]:
    users: dict[tuple[str, str, str], list[str]] = {}
    for worker in workers:
        device = worker.device
        if device and device.uuid:
            users.setdefault((device.host, device.uuid, device.name), []).append(worker.name)
    for (host, _, card), names in users.items():
        if len(names) > 1:
            yield (
                f"the workers {' and '.join(sorted(names))} share one {card} on {host}, and each plans for all of it, "
                "so trials will be slower and may run out of memory. Start one Dask worker for each GPU, with its "
                "own CUDA_VISIBLE_DEVICES"
            )


def _join(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
