"""The connection to a Dask scheduler. Calls to workers go through it too, since we may have no route to them."""

import asyncio
import contextlib
import ipaddress
import logging
import ssl
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Coroutine, Sequence
from concurrent import futures
from typing import Any
from urllib.parse import urlsplit

from engine.errors import FinesweepError, InputError
from orchestrator.spec.secrets import public_address
from orchestrator.workers.interface import POLL_SECONDS

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60
# Two, so that one always waits behind the other. Together they stay under the 5 s of work at which Dask adds a worker.
_TASKS_A_WORKER = 2
_TASK_SECONDS = 2
_LOGGERS = ("distributed", "distributed.client", "tornado.application", "tornado.general")
_TLS_SETTINGS = "distributed.comm.tls.ca-file, .client.cert and .client.key in Dask's configuration"


class SchedulerLostError(FinesweepError):
    def __init__(self, address: str) -> None:
        super().__init__(
            f"the Dask scheduler at {address} has stopped answering. Nothing that finished is lost. "
            "Run the same command again to resume, on this cluster or anywhere else."
        )


class NoAnswerError(Exception):
    """The scheduler is there, but the worker is not."""


def full_address(given: str) -> str:
    address = given if "://" in given else f"tcp://{given}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        extra = parts.path.strip("/") or parts.query or parts.fragment or "@" in address or " " in address
        if parts.scheme in ("tcp", "tls") and parts.hostname and parts.port and not extra:
            return f"{parts.scheme}://{parts.netloc}"
    shown = public_address(given)
    raise InputError(
        f"--cluster: {shown!r} is not a Dask scheduler's address. Write tls://HOST:PORT or tcp://HOST:PORT, "
        "as `dask scheduler` prints it"
    )


def is_exposed(address: str) -> bool:
    """Return whether traffic to this address would leave the machine unencrypted."""
    parts = urlsplit(address)
    if parts.scheme == "tls":
        return False
    try:
        return not ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return parts.hostname != "localhost"


class Scheduler:
    """Dask's client on an event loop of its own, so that any thread can wait for an answer, and give up."""

    def __init__(self, address: str) -> None:
        try:
            import dask
            import distributed
        except ImportError as error:
            raise InputError(
                f"--cluster needs Dask ({error}). Install finesweep with its extra: pip install 'finesweep[cluster]'"
            ) from None
        self.address = address
        self.lease_seconds = float(
            dask.utils.parse_timedelta(dask.config.get("distributed.scheduler.locks.lease-timeout"))
        )
        self._lost = False
        self._client: Any = None
        self.held: Sequence[str] = ()
        """The addresses of the workers that this sweep has."""
        # Dask logs every broken connection with a traceback. We say what it means for the sweep instead.
        self._levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
        for logger in self._levels:
            logger.setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", category=distributed.versions.VersionMismatchWarning)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda loop, context: None)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self._wait(self._connect(distributed), 3 * _CONNECT_SECONDS)
        except BaseException as error:
            self.close()
            if isinstance(error, Exception):  # whatever else listens there can cause any error
                raise InputError(f"--cluster: cannot connect to {address}: {_explain(address, error)}") from None
            raise

    async def _connect(self, distributed: Any) -> None:
        security = distributed.Security()
        if self.address.startswith("tls:") and not (security.tls_ca_file and security.tls_client_cert):
            raise InputError(f"TLS needs {_TLS_SETTINGS}")
        self._client = distributed.Client(
            self.address,
            timeout=_CONNECT_SECONDS,
            security=security,
            asynchronous=True,
            set_as_default=False,
            name="finesweep",
        )
        await self._client
        self._keeper = asyncio.ensure_future(self._keep_busy())

    async def _keep_busy(self) -> None:
        """Keep short tasks on the workers that we hold, or ask for any worker while we hold none.

        Trials are not Dask tasks. Without these, adaptive clusters would scale down under them, and the scheduler's
        `idle-timeout` would close it.
        """
        tasks: dict[str | None, list[Any]] = {}
        while True:
            wanted: Sequence[str | None] = self.held or [None]
            # Dropping a future cancels its task.
            tasks = {address: [task for task in tasks.get(address, ()) if not task.done()] for address in wanted}
            for address, pending in tasks.items():
                while len(pending) < _TASKS_A_WORKER:
                    key = f"finesweep-holds-{uuid.uuid4().hex}"
                    pending.append(self._client.submit(time.sleep, _TASK_SECONDS, key=key, workers=address))
            await asyncio.sleep(_TASK_SECONDS / 8)

    def _wait(self, work: Coroutine[Any, Any, Any], seconds: float, check: Callable[[], None] = lambda: None) -> Any:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            # Counted in polls, so that time for which this process was suspended is not held against the cluster.
            for _ in range(int(seconds / POLL_SECONDS)):
                if futures.wait([future], POLL_SECONDS).done:
                    return future.result()
                if not self._thread.is_alive():
                    break
                check()
            raise TimeoutError(f"no answer in {seconds:.0f} s")
        finally:
            future.cancel()

    def check(self) -> None:
        if self._lost:
            raise SchedulerLostError(self.address)

    def workers(self) -> dict[str, dict[str, Any]]:
        """Return what the scheduler knows of each worker, by address."""

        async def ask() -> dict[str, dict[str, Any]]:
            return (await self._client.scheduler.identity(n_workers=-1))["workers"]

        deadline = time.monotonic() + _CONNECT_SECONDS
        while not self._lost:
            try:
                return self._wait(ask(), _ANSWER_SECONDS)
            except Exception:  # a client that has closed itself raises more than OSError
                self._lost = time.monotonic() > deadline
                time.sleep(POLL_SECONDS)
        raise SchedulerLostError(self.address)

    def run(self, worker: str, check: Callable[[], None], function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the function's result, or its exception as a value. `check` may raise to end the wait."""

        async def ask() -> Any:
            try:
                return (await self._client.run(function, *arguments, workers=[worker], on_error="return"))[worker]
            except Exception as error:
                raise ConnectionError(str(error)) from error

        try:
            answer = self._wait(ask(), _ANSWER_SECONDS, check)
        except (OSError, futures.CancelledError) as error:
            answer = ConnectionError(str(error))
        if isinstance(answer, OSError):
            self.workers()  # raises if it is the scheduler that has gone
            raise NoAnswerError(str(answer))
        return answer

    def close(self) -> None:
        async def finish() -> None:
            if self._client:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(self._client.close(), 2)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0)

        self._lost = True
        with contextlib.suppress(TimeoutError):
            self._wait(finish(), _CONNECT_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        for logger, level in self._levels.items():
            logger.setLevel(level)


def _explain(address: str, error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    reason = str(chain[-1]).partition("\n")[0][:200] or type(chain[-1]).__name__
    if any(isinstance(link, ssl.SSLError | FileNotFoundError) for link in chain):
        return f"{reason}. Check {_TLS_SETTINGS}"
    if any(isinstance(link, ConnectionRefusedError) for link in chain):
        return "nothing is listening there. Start `dask scheduler`, and give the address that it prints"
    if address.startswith("tls:"):
        other = "uses TLS, with the same CA"
    else:
        other = "does not expect tls://"
    return f"{reason}. Check that a Dask scheduler is listening there, and that it {other}"
