"""The process between a worker and the user's program. It ends all that the program has started, whoever dies first.

A signal to the program's group would not do: torchrun starts each rank in a session of its own.
"""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

OUTPUT_VARIABLE = "FINESWEEP_OUTPUT"
_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 30
_NOT_FOUND_STATUS = 127


def oom_kills() -> int:
    """Return how many processes the kernel has killed for memory: in this container if it says, else on the machine."""
    for path in map(Path, ("/sys/fs/cgroup/memory.events", "/proc/vmstat")):
        for line in path.read_text().splitlines() if path.exists() else ():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    """Kill the processes that `find` returns, and repeat until none is left, since one may have forked meanwhile."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        living = 0
        for process in find():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living += 1
                    process.kill()
        if not living:
            return
        time.sleep(0.01)


def kill_writers_of(output: str) -> None:
    """Kill the processes of a trial by their environment, which finds them even after their guardian was killed."""

    def writers() -> list[psutil.Process]:
        everyone = psutil.process_iter(["environ"])
        return [one for one in everyone if (one.info["environ"] or {}).get(OUTPUT_VARIABLE) == output]

    _kill_all(writers)


def main() -> None:
    """Read what to run from standard input, and print its exit status. The end of that input ends the program."""
    order = json.loads(sys.stdin.readline())
    if sys.platform == "linux":  # so that a process whose parent has gone becomes our child
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(
            order["words"],
            cwd=order["folder"],
            env=order["env"],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
        )
    except OSError as error:
        print(json.dumps({"error": f"{order['words'][0]} cannot be run: {error.strerror}"}), flush=True)
        sys.exit(_NOT_FOUND_STATUS)

    ended = threading.Event()

    def set_after(wait: Callable[[], object]) -> None:
        wait()
        ended.set()

    for wait in (program.wait, sys.stdin.read):
        threading.Thread(target=set_after, args=(wait,), daemon=True).start()
    ended.wait()
    _kill_all(lambda: psutil.Process().children(recursive=True))
    kill_writers_of(order["env"][OUTPUT_VARIABLE])
    with suppress(BrokenPipeError):
        print(json.dumps({"status": program.wait()}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
