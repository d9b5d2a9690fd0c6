"""The worker process: `python -m engine.worker DEVICE SCRATCH CACHE`. It runs jobs, and never retries one."""

import faulthandler
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine import protocol
from engine.errors import InputError
from engine.failures.modes import FastPathError, Finding, TrialError
from engine.failures.outside import outside_cause
from engine.failures.signatures import match_error
from engine.worker.channel import Channel

if TYPE_CHECKING:
    from engine.worker.workbench import Workbench

_WATCH_SECONDS = 0.05


def _failed(error: BaseException, channel: Channel, peak: int = 0, training: bool = False) -> protocol.Failed:
    trace = "".join(traceback.format_exception(error))
    summary = f"{type(error).__name__}: {error}".strip()
    step, cause = channel.step, "error"
    if isinstance(error, TrialError):
        finding, cause, step = error.finding, "trial", step if error.step is None else error.step
    elif training and (outside := outside_cause(error)):
        finding, cause = Finding("environment", f"{type(outside).__name__}: {outside}"[:500]), "outside"
    elif isinstance(error, InputError):
        finding, cause = Finding("bad_config", str(error)), "input"
    elif isinstance(error, FastPathError):
        finding, cause = Finding("unknown", str(error)), "fast_path"
    else:
        finding = match_error(summary) or match_error(trace) or Finding("unknown", summary[:500])
    fields = {"finding": finding, "phase": channel.phase, "step": step, "traceback": trace, "peak_bytes": peak}
    return protocol.Failed.model_validate(fields | {"cause": cause})


def _watch_memory(bench: "Workbench") -> None:
    while not (error := bench.meter.watch()):
        time.sleep(_WATCH_SECONDS)
    bench.meter.cap(None)
    bench.channel.send(_failed(error, bench.channel, bench.meter.peak()))
    os._exit(1)


def _serve(channel: Channel, device: str, scratch: Path, cache: Path) -> None:
    # Imported here, once the channel is listening, so that a worker orphaned during these seconds still exits.
    from engine.export.job import export
    from engine.training.loop import train
    from engine.worker import answer_jobs, hardware, jobs, rendering_jobs
    from engine.worker.workbench import Workbench

    handlers: dict[type, Callable[[Any, Workbench], protocol.Result]] = {
        protocol.Train: train,
        protocol.Describe: jobs.describe,
        protocol.Inspect: jobs.inspect,
        protocol.CompareRendering: rendering_jobs.compare_rendering,
        protocol.Show: rendering_jobs.show,
        protocol.CutText: jobs.cut_text,
        protocol.Export: export,
        protocol.Check: answer_jobs.check,
        protocol.Generate: answer_jobs.generate,
        protocol.Assess: answer_jobs.assess,
        protocol.Predict: answer_jobs.predict,
        protocol.Clock: jobs.clock,
        protocol.MakeTinyModel: jobs.make_tiny_model,
    }
    bench = Workbench(hardware.choose(device), channel, scratch, cache)
    gc.freeze()  # collecting between trials need not walk the libraries
    threading.Thread(target=_watch_memory, args=(bench,), daemon=True).start()
    channel.send(protocol.Ready(device=bench.device))
    while True:
        job = channel.receive()
        channel.attempt = job.attempt
        channel.enter("load")
        bench.clear_outputs()
        try:
            result = handlers[type(job)](job, bench)
        except Exception as error:
            bench.meter.cap(None)  # reporting takes memory too
            result = _failed(error, channel, bench.meter.peak(), isinstance(job, protocol.Train))
        bench.meter.cap(None)
        channel.send(result)


def main() -> None:
    # The protocol gets the real standard streams. Whatever libraries print goes to the log, and they can read nothing.
    channel = Channel(open(os.dup(0), encoding="utf-8"), open(os.dup(1), "w", encoding="utf-8"))  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    device, scratch, cache = sys.argv[1:]
    try:
        _serve(channel, device, Path(scratch), Path(cache))
    except Exception as error:
        channel.send(_failed(error, channel))
    os._exit(1)


if __name__ == "__main__":
    main()
