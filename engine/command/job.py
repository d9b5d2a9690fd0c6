"""The worker's job for one attempt at the user's own program."""

import json
import math
import re
import shutil
import signal
import time
from pathlib import Path

from engine import protocol
from engine.command.fields import FieldCheck
from engine.command.following import Follower, Stopped
from engine.command.guardian import kill_writers_of, oom_kills
from engine.command.outputs import Outputs, checkpoints_in, step_of
from engine.command.program import METRICS_FILE, Program, environment_of, free_port
from engine.command.rendering import Launch, launch_of
from engine.command.tails import MetricsTail, PrintedOutput, Tail
from engine.errors import InputError
from engine.failures.logs.diagnosis import diagnose
from engine.failures.logs.settings import Settings
from engine.failures.modes import Finding, TrialError
from engine.failures.remedies import advise
from engine.failures.signatures import match_signal
from engine.runtime.workspace import Workspace
from engine.units import parse_seconds

_POLL_SECONDS = 0.05
_MEASURE_SECONDS = 0.5
# While it loads or saves, a busy program is not stalled. A rank that spins as it waits is busy too, hence the limit.
_LONGEST_SILENT_WORK_SECONDS = 3600
_KILLED = re.compile(
    r"(?i)sig(kill|term|hup)\b|killed|\bterminated$|death signal|signal:? (9|15|1)\b|code\W{1,5}(-9|-15|137|143)\b"
)


def run_command(job: protocol.RunCommand, worker: Workspace) -> protocol.Result:
    return _Attempt(job, worker).run()


class _Attempt:
    def __init__(self, job: protocol.RunCommand, worker: Workspace) -> None:
        self.job = job
        self.worker = worker
        self.channel = worker.channel
        self.outputs = Outputs(Path(job.folder))
        self.folder = job.config.command.folder or "."
        self.watch = worker.output()
        self.watch.mkdir()
        self.log = self.watch / "log.txt"
        self.printed = PrintedOutput(self.log)
        self.follower = Follower(job, self.channel, self.watch, self.outputs)
        self.settings = Settings(own_words=True)

    def run(self) -> protocol.Result:
        job = self.job
        if not Path(job.folder).is_dir():
            raise InputError(f"the worker on {self.worker.device.host} does not see {job.folder}; share that folder")
        try:
            return self._run_program()
        except Stopped:
            return protocol.Trained(state="stopped", metrics=self._metrics())
        except TrialError as error:
            return self._failed(error.finding)
        finally:
            self.log.unlink(missing_ok=True)  # it may be very large

    def _run_program(self) -> protocol.Result:
        port = free_port()
        launch = launch_of(self.job.config, self.outputs.folder, port)
        self._prepare(launch)
        self.follower.fields = FieldCheck(launch.fields)
        env = environment_of(
            launch, folder=self.folder, outputs=self.outputs, watch=self.watch, port=port, gpus=self._gpus()
        )
        kills = oom_kills()
        try:
            with Program(launch.words, self.folder, env, self.log) as program:
                self._follow(program)
        finally:
            self.printed.flush()
        if program.error:
            remedy = "Correct `command.run`. A program in another environment needs its whole path."
            return self._failed(Finding("environment", program.error, remedy))
        if program.status:
            return self._diagnosed(program.status, ran_out_of_memory=oom_kills() > kills)
        return self._finished()

    def _gpus(self) -> list[int]:
        if self.worker.device.backend != "cuda":
            return []
        gpus = list(self.worker.device.indices[: self.job.config.devices])
        if len(gpus) < self.job.config.devices:
            raise InputError(
                f"execution.devices_per_trial is {self.job.config.devices}, and this worker has {len(gpus)}"
            )
        return gpus

    def _prepare(self, launch: Launch) -> None:
        job = self.job
        outputs = self.outputs
        kill_writers_of(str(outputs.output))
        checkpoint = Path(job.checkpoint) if job.checkpoint else None
        if checkpoint and (checkpoint / "trainer_state.json").exists():
            for other in checkpoints_in(checkpoint.parent):
                if other.step > (step_of(checkpoint) or 0):  # it was cut short
                    shutil.rmtree(other.folder)
        else:
            checkpoint = None
            if job.is_watched:  # any other program may resume by itself, from what it left there
                shutil.rmtree(outputs.output, ignore_errors=True)
                shutil.rmtree(outputs.copies, ignore_errors=True)
        outputs.output.mkdir(exist_ok=True)
        if launch.config_path:
            launch.config_path.touch(mode=0o600)  # it may hold a token
            launch.config_path.write_text(launch.config_text or "", encoding="utf-8")
        orders = {
            "folder": str(Path(self.folder).absolute()),
            "own_folder": str(outputs.folder),
            "copies": str(outputs.copies),
            "fields": launch.fields,
            "run_started": job.run_started,
            "made": job.made,
            "checkpoint": checkpoint and str(checkpoint),
            "needs_evaluation": job.needs_evaluation,
            "wants_answers": job.wants_answers,
            "save_seconds": parse_seconds(job.config.execution.save_every),
        }
        (self.watch / "orders.json").write_text(json.dumps(orders), encoding="utf-8")
        # One flag a line, since a line that reads like a complaint is skipped, and a value may read so.
        flags = re.split(r" (?=--)", " ".join(launch.words))
        for line in (*flags, *(launch.config_text or "").splitlines()):
            self.settings.add(line)

    def _follow(self, program: Program) -> None:
        follower = self.follower
        printed = self.printed
        events = Tail(self.watch / "events.jsonl", longest_line=math.inf)
        metrics = MetricsTail(self.watch / METRICS_FILE)
        measured_at = cpu_seconds = 0.0
        silent_since = time.monotonic()
        while not follower.has_ended or printed.is_behind:
            if not printed.is_behind:
                time.sleep(_POLL_SECONDS)
            follower.has_ended = program.has_ended()
            now = time.monotonic()
            is_busy = False
            if now - measured_at > _MEASURE_SECONDS:
                resident, seconds = program.usage()
                follower.host_peak = max(follower.host_peak, resident)
                is_busy = seconds - cpu_seconds > 0.1 * _MEASURE_SECONDS
                measured_at = now
                cpu_seconds = seconds
            # Read the output before the events, so that the hook's report that it is watching is handled before any
            # loss that was printed after it.
            lines = printed.lines(follower.has_ended)
            for line in events.lines(is_last=False):
                follower.add_event(line)
            for line in metrics.lines(follower.has_ended):
                follower.add_metrics_line(line)
            for line in lines:
                follower.add_printed_line(line)

            if printed.has_grown or follower.is_training:
                silent_since = now
            is_working = is_busy and not follower.is_training and now - silent_since < _LONGEST_SILENT_WORK_SECONDS
            # While a Trainer trains, only its steps count: other ranks may print on while one is stuck.
            if is_working or (printed.has_grown and not (follower.is_watched and follower.is_training)):
                self.channel.heartbeat()

    def _metrics(self) -> dict[str, float]:
        return {"steps": self.follower.step, "peak_memory_gib": self.follower.peak_gib}

    def _failed(self, finding: Finding, is_lost: bool = False) -> protocol.Failed:
        if self.follower.is_watched:
            self.settings.facts.add("Trainer")
        return protocol.Failed(
            finding=Finding(finding.mode, finding.evidence, advise(finding, self.settings)),
            phase=self.channel.phase,
            step=self.follower.step,
            cause="lost" if is_lost else "trial",
        )

    def _diagnosed(self, status: int, ran_out_of_memory: bool) -> protocol.Failed:
        with self.printed.kept.open(encoding="utf-8", errors="replace", newline="\n") as log:
            found = diagnose(log, self.settings).error
        is_killed = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP) or status in (137, 143)
        if is_killed or (found and found.mode in ("oom_host", "crash", "unknown") and _KILLED.search(found.evidence)):
            if ran_out_of_memory:
                return self._failed(Finding("oom_host", "the system killed the program for memory"))
            return self._failed(Finding("crash", "the program was killed from outside"), is_lost=True)
        if not found or found.mode == "unknown":
            found = match_signal(-status) or found
        if not found:
            evidence = f"the program exited with status {status}"
            if self.printed.last_line:
                evidence += f"; its last line: {self.printed.last_line}"
            found = Finding("unknown", evidence[:400], "Read program.log in the trial's artifacts.")
        return self._failed(found)

    def _finished(self) -> protocol.Result:
        follower = self.follower
        follower.fields.refuse_unset()
        ending = follower.ending
        # A Trainer that ends its loop early was told to, by one of the program's own callbacks.
        if not ending and (follower.is_watched or follower.step < follower.last_step):
            evidence = f"the program exited with status 0 at step {follower.step} of {follower.last_step}"
            remedy = "Find in program.log what ended it. Some programs exit with 0 after an error or an interrupt."
            return self._failed(Finding("crash", evidence, remedy))
        follower.refuse_if_unsound()
        metrics = self._metrics()
        if not ending:
            return protocol.Trained(state="complete", metrics=metrics, adapter=str(self.outputs.collect_plain()))
        result = self.outputs.collect_trainers(ending)
        if result.step == ending.final_step:
            metrics |= follower.final_metrics
        if result.step != ending.step or ending.has_loaded_best:
            metrics["best_step"] = follower.earlier_steps + result.step
        return protocol.Trained(state="complete", metrics=metrics, adapter=str(result.folder))
