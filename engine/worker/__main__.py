"""The worker process: `python -m engine.worker DEVICE SCRATCH CACHE JOBS`. It runs jobs, and never retries one.

JOBS is `all`, or `commands` for a worker that only runs the user's program. That one has no torch and no CUDA context.
"""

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
from engine.command.job import run_command
from engine.errors import InputError
from engine.failures.modes import FastPathError, Finding, TrialError, outside_cause
from engine.failures.signatures import match_error
from engine.runtime.channel import Channel
from engine.runtime.workspace import Workspace
from engine.worker.survey import survey

if TYPE_CHECKING:
    from engine.runtime.cache import WorkerCache

_WATCH_SECONDS = 0.05


def _failed(error: BaseException, channel: Channel, peak: int = 0, training: bool = False) -> protocol.Failed:
    trace = "".join(traceback.format_exception(error))
    summary = f"{type(error).__name__}: {error}".strip()
    step = channel.step
    cause = "error"
    if isinstance(error, TrialError):
        finding = error.finding
        cause = "trial"
        step = step if error.step is None else error.step
    elif training and (outside := outside_cause(error)):
        finding = Finding("environment", f"{type(outside).__name__}: {outside}"[:500])
        cause = "outside"
    elif isinstance(error, InputError):
        finding = Finding("bad_config", str(error))
        cause = "input"
    elif isinstance(error, FastPathError):
        finding = Finding("unknown", str(error))
        cause = "suspect" if error.needs_plain_plan else "fast_path"
    else:
        finding = match_error(summary) or match_error(trace) or Finding("unknown", summary[:500])
    fields = {"finding": finding, "phase": channel.phase, "step": step, "traceback": trace, "peak_bytes": peak}
    return protocol.Failed.model_validate(fields | {"cause": cause})


def _watch_memory(worker: "WorkerCache") -> None:
    while not (error := worker.meter.watch()):
        time.sleep(_WATCH_SECONDS)
    worker.meter.cap(None)
    worker.channel.send(_failed(error, worker.channel, worker.meter.peak()))
    os._exit(1)


def _next_job(worker: Workspace) -> protocol.Message:
    job = worker.channel.receive()
    worker.channel.attempt = job.attempt
    worker.channel.enter("load")
    worker.clear_outputs()
    return job


def _serve_commands(channel: Channel, device: str, scratch: Path) -> None:
    worker = Workspace(survey(device), channel, scratch)
    channel.send(protocol.Ready(device=worker.device))
    while True:
        job = _next_job(worker)
        assert isinstance(job, protocol.RunCommand)
        try:
            result = run_command(job, worker)
        except Exception as error:
            result = _failed(error, channel)
        channel.send(result)


def _serve(channel: Channel, device: str, scratch: Path, cache: Path) -> None:
    gc.disable()  # the imports make many objects and hardly any garbage
    # Imported here, once the channel is listening, so that a worker orphaned during these seconds still exits.
    from engine.evaluation import jobs as evaluation_jobs
    from engine.evaluation.fingerprint import take_fingerprint
    from engine.export.job import export
    from engine.runtime import hardware
    from engine.runtime.cache import WorkerCache
    from engine.training.loop import train
    from engine.worker import jobs

    def run_command_alone(job: protocol.RunCommand, worker: WorkerCache) -> protocol.Result:
        worker.drop_base()
        return run_command(job, worker)

    handlers: dict[type, Callable[[Any, WorkerCache], protocol.Result]] = {
        protocol.Train: train,
        protocol.RunCommand: run_command_alone,
        protocol.ScoreCheckText: evaluation_jobs.score_check_text,
        protocol.Describe: jobs.describe,
        protocol.Inspect: jobs.inspect,
        protocol.TakeFingerprint: take_fingerprint,
        protocol.Show: jobs.show,
        protocol.CutText: jobs.cut_text,
        protocol.Export: export,
        protocol.Check: evaluation_jobs.check,
        protocol.Generate: evaluation_jobs.generate,
        protocol.Assess: evaluation_jobs.assess,
        protocol.AssessBaselines: evaluation_jobs.assess_baselines,
        protocol.Predict: evaluation_jobs.predict,
        protocol.Clock: jobs.clock,
        protocol.MakeTinyModel: jobs.make_tiny_model,
    }
    worker = WorkerCache(hardware.choose(device), channel, scratch, cache)
    gc.freeze()  # collecting between trials need not walk the libraries
    gc.enable()
    threading.Thread(target=_watch_memory, args=(worker,), daemon=True).start()
    channel.send(protocol.Ready(device=worker.device))
    while True:
        job = _next_job(worker)
        try:
            result = handlers[type(job)](job, worker)
        except Exception as error:
            worker.meter.cap(None)  # reporting takes memory too
            result = _failed(error, channel, worker.meter.peak(), isinstance(job, protocol.Train))
            if result.finding.mode == "oom_device":
                result = result.model_copy(update={"taken": worker.meter.taken()})
        worker.meter.cap(None)
        channel.send(result)


def main() -> None:
    # The protocol gets the real standard streams. Whatever libraries print goes to the log, and they can read nothing.
    channel = Channel(open(os.dup(0), encoding="utf-8"), open(os.dup(1), "w", encoding="utf-8"))  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    device, scratch, cache, jobs = sys.argv[1:]
    try:
        if jobs == "commands":
            _serve_commands(channel, device, Path(scratch))
        else:
            _serve(channel, device, Path(scratch), Path(cache))
    except Exception as error:
        channel.send(_failed(error, channel))
    os._exit(1)


if __name__ == "__main__":
    main()
