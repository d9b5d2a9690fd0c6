"""Trials that the user's own program trains."""

import hashlib
import math
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from engine import protocol
from engine.command.rendering import config_values, launch_of, placeholders_of
from engine.config import TrialConfig
from engine.errors import DiskFullError, FinesweepError, InputError, OutsideError
from engine.facts import Device
from engine.failures.modes import Finding
from engine.failures.remedies import remedy_for
from engine.files import write_whole
from orchestrator.base.reporter import Reporter
from orchestrator.runners.command.effect import check_effect, observe
from orchestrator.runners.engine.preflight import Preflight
from orchestrator.runners.interface import Supervisor
from orchestrator.runners.trial_run import TrialRun
from orchestrator.spec.schema import Spec
from orchestrator.spec.secrets import as_recorded, secrets_of, without_secrets
from orchestrator.store.identity import config_digest
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import PROGRAM_LOG, SYSTEM_PROMPT
from orchestrator.workers.interface import Worker

_LOG_SECONDS = 2
# A metric of single training steps, such as a reward, is averaged over this share of the steps so far.
_AVERAGED_SHARE = 0.1
_STOPS_INSTEAD = "so a trial that trails at a rung is stopped for good, and the others go straight on"
_TURN_EVALUATION_ON = (
    "Turn evaluation on: `eval_strategy: steps` with an evaluation set, which is `val_size: 0.1` in LLaMA-Factory and "
    "`val_set_size: 0.1` in Axolotl. Or name a metric that it does report in `search.objective`."
)
_REPORT_IT = (
    'Have it evaluate, and append lines such as {"step": 10, "eval_loss": 1.2} to the file that FINESWEEP_METRICS '
    "names. Or name a metric that it does report in `search.objective`."
)


def config_file_digest(path: str | None) -> str | None:
    """Comments and the order of keys do not count."""
    if not path:
        return None
    return hashlib.sha256(repr(sorted(config_values(path).items())).encode()).hexdigest()[:16]


@dataclass
class CommandRunner:
    """The `TrialRunner` of a spec with a `command`."""

    spec: Spec
    reporter: Reporter
    preflight: Preflight | None = None
    """There is one if the spec also names a model and data."""
    hardware: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    """What a replay sets."""
    has_trained: bool = field(default=False, init=False)
    """Some trial has got as far as its first step in this run."""

    def __post_init__(self) -> None:
        config = self._asked(self.spec.space.sample(lambda case: case.ends[0]))
        self.command = command = config.command
        if not Path(command.folder or "").is_dir():
            raise InputError(f"command.folder: there is no folder {command.folder}")
        self.config_digest = config_file_digest(command.config)
        self.secrets = secrets_of(config)
        self._present_values = self.spec.present_values()
        launch_of(config, Path(), port=0)  # refuses an argument that has no place in the config

    def _asked(self, params: Mapping[str, Any]) -> TrialConfig:
        return self.spec.trial(params).with_values(self.changes)

    def configure(self, params: Mapping[str, Any]) -> TrialConfig:
        """Return the settings as they are recorded, which is without their secrets."""
        config = self._asked(params).with_values({"command.config_digest": self.config_digest})
        return as_recorded(self.preflight.resolve(config) if self.preflight else config)

    def live_config(self, trial: Trial) -> TrialConfig:
        """Return what the program gets. Its command always comes from the user's own spec, and never from a record."""
        config = self._asked(trial.params).with_values({"seed": trial.config.seed})
        is_seeded = config.seed or "seed" in trial.params
        if is_seeded and "seed" not in placeholders_of(config.command):
            return config.with_values({"args.seed": config.seed})
        return config

    def current_config(self, trial: Trial) -> TrialConfig | None:
        return self.configure(trial.params)

    def usual_learning_rate(self, params: dict[str, Any]) -> float | None:
        """Return the one that the user trains with today."""
        given = self._present_values.get(self.spec.learning_rate_key)
        try:
            return float(given) if given else None
        except (TypeError, ValueError):
            return None

    def new_trial(self, number: int, params: dict[str, Any], config: TrialConfig) -> Trial:
        data_digest = self.preflight.data.digest if self.preflight else ""
        digest = config_digest(config, data_digest)
        return Trial(number=number, params=params, config=config, config_digest=digest, data_digest=data_digest)

    def run(self, trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor) -> None:
        _CommandRun(self, trial, recorder, worker, supervisor).run()
        spec = self.spec
        checks = spec.command.check_effect and not any(one.metric.is_resource for one in spec.search.objectives)
        if checks and trial.replay is None and trial.state in ("complete", "paused", "pruned"):
            for notice in check_effect(trial, list(supervisor.trials), spec.space.keys, recorder.files.folder.parent):
                self.reporter.notify(notice)


class _CommandRun(TrialRun):
    loading_stall_seconds = 0  # the worker tells a busy program from a stuck one

    def __init__(
        self, runner: CommandRunner, trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor
    ) -> None:
        super().__init__(trial, recorder, worker, supervisor)
        self.runner = runner
        self.objectives = runner.spec.search.objectives
        self.metric = self.objectives[0].metric
        self.started: protocol.CommandStarted | None = None
        self.started_at = self.logged_at = time.monotonic()
        self.curves: dict[str, dict[int, float]] = {}
        self.stepwise: set[str] = set()
        """The metrics that a Trainer logs with each step."""
        self.at_rung: dict[str, float] = {}
        """What an evaluation found that was made only for a rung."""
        self.unwritten = ""

    def attempt(self, device: Device) -> None:
        trial = self.trial
        runner = self.runner
        if config_file_digest(runner.command.config) != runner.config_digest:
            raise OutsideError(f"{runner.command.config} has changed since the start", "Put it back as it was.")
        self._adopt_todays_settings()
        trial.hardware = (
            runner.hardware or (f"{self.config.devices}× " if self.config.devices > 1 else "") + device.name
        )
        self.device = device.model_copy(update={"versions": {"finesweep": device.versions.get("finesweep", "")}})
        self.recorder.attempt(trial, self.device, None)
        self.files.program_files.mkdir(exist_ok=True)
        self.started = None
        complete = [other for other in self.supervisor.trials if other.state == "complete"]
        job = protocol.RunCommand(
            attempt=f"{trial.number}.{trial.losses_of_worker}",
            config=runner.live_config(trial),
            folder=str(self.files.program_files.absolute()),
            checkpoint=self._checkpoint(),
            rungs=self.supervisor.rungs_ahead(trial),
            objective=self.metric.name,
            expected_steps=complete[-1].total_steps if complete else 0,
        )
        try:
            result = self.watch(job)
        finally:
            self._keep_log(is_last=True)
            trial.total_steps = max(trial.total_steps, int(trial.metrics.get("steps", 0)), *trial.evaluations, 1)
        if isinstance(result, protocol.Trained):
            self._succeed(result)
        else:
            assert isinstance(result, protocol.Failed)
            self._recover(result)

    def _adopt_todays_settings(self) -> None:
        """A sweep's command may be corrected until a trial has succeeded. What the old one saved is then of no use."""
        digest = config_digest(self.config, self.trial.data_digest)
        if digest != self.trial.config_digest:
            self.files.drop_checkpoint()
            self.trial.config_digest = digest
            self.recorder.record_settings(self.trial)

    def _checkpoint(self) -> str | None:
        if not self.files.checkpoint.exists():
            return None
        return str(self.files.program_files.absolute() / self.files.checkpoint.read_text(encoding="utf-8"))

    def _masked(self, text: str) -> str:
        return without_secrets(text, known=self.runner.secrets)

    def _keep_log(self, is_last: bool = False) -> None:
        """Only whole lines are written, since half of a secret would not be recognised."""
        self.logged_at = time.monotonic()
        self.unwritten += self.worker.take_log()
        end = len(self.unwritten) if is_last else self.unwritten.rfind("\n") + 1
        self.files.log(self._masked(self.unwritten[:end]), PROGRAM_LOG)
        self.unwritten = self.unwritten[end:]

    def on_event(self, event: protocol.Message) -> None:
        if isinstance(event, protocol.CommandStarted):
            self._on_start(event)
        elif isinstance(event, protocol.Stepped):
            self._on_step(event)
        elif isinstance(event, protocol.Evaluated):
            self._on_evaluation(event)
        elif isinstance(event, protocol.Checkpointed):
            path = Path(event.path).resolve().relative_to(self.files.program_files.resolve())
            write_whole(self.files.checkpoint, str(path))
            self.supervisor.save(self.trial)
        if time.monotonic() - self.logged_at > _LOG_SECONDS:
            self._keep_log()

    def _on_start(self, event: protocol.CommandStarted) -> None:
        trial = self.trial
        if not self.started:
            self.curves = self._recorded_curves(until=event.first_step - 1)
        self.started = event
        self.started_at = time.monotonic()
        trial.total_steps = event.steps
        trial.versions = self.device.versions | event.versions
        trial.observed = observe(trial.params, event.settings)
        self.recorder.attempt(trial, self.device.model_copy(update={"versions": trial.versions}), None)
        self.recorder.tag({"trial.total_steps": event.steps})
        for notice in event.notices:
            self.runner.reporter.notify(notice)
        if event.first_step > 1:
            self.progress.say(trial, f"continuing from its checkpoint at step {event.first_step - 1}")
        if not event.can_resume and self.supervisor.rungs_ahead(trial):
            why = "saves no optimizer state" if event.is_watched else "uses no transformers.Trainer"
            self.runner.reporter.notify(f"The program {why} and cannot resume, {_STOPS_INSTEAD}")

    def _recorded_curves(self, until: int) -> dict[str, dict[int, float]]:
        curves: dict[str, dict[int, float]] = {}
        for event, _ in self.files.journal.events():
            if 0 < event.step <= until and not event.status:
                for name, value in event.metrics.items():
                    if not name.startswith("rung_"):
                        curves.setdefault(name, {})[event.step] = value
        return curves

    def _add_points(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.curves.setdefault(name, {})[step] = value

    def _on_step(self, event: protocol.Stepped) -> None:
        assert self.started
        self.runner.has_trained = True
        peak = max(self.trial.metrics.get("peak_memory_gib", 0), event.metrics["memory_gib"])
        self.on_step(event)
        self.trial.metrics["peak_memory_gib"] = peak
        self._add_points(event.step, event.metrics)
        if self.started.is_watched:
            self.stepwise |= event.metrics.keys() - {"tokens_per_second"}

    def _latest(self, name: str) -> float | None:
        curve = self.curves.get(name)
        if not curve:
            return self.trial.metrics.get(name) if name == "peak_memory_gib" else None
        last = max(curve)
        if name in self.stepwise:
            return fmean(value for step, value in curve.items() if step > last - math.ceil(_AVERAGED_SHARE * last))
        return curve[last]

    def _on_evaluation(self, event: protocol.Evaluated) -> None:
        trial = self.trial
        name = self.metric.name
        if event.step == 0 and self.started and (self.started.is_watched or self.started.steps):
            trial.metrics |= {f"base_{key}": value for key, value in event.metrics.items()}
            self._only_record(event, {f"base_{key}": value for key, value in event.metrics.items()})
            return
        trial.metrics["steps"] = max(event.step, trial.metrics.get("steps", 0))
        if not event.extra:
            self.at_rung = {}
            self._add_points(event.step, event.metrics)
        elif event.metrics:
            self.at_rung = event.metrics
            self.progress.evaluated(trial, event.step, event.metrics)
            self._only_record(event, {f"rung_{key}": value for key, value in event.metrics.items()})
            return
        value = self.at_rung.get(name, self._latest(name)) if event.rung else event.metrics.get(name)
        if value is None:
            self._only_record(event, event.metrics)
            return
        if event.rung:
            trial.pauses = self._is_worth_pausing(event.step)
            # The program's own evaluation at this step has been recorded, and stays.
            event = event.model_copy(update={"extra": event.step not in trial.evaluations})
        self.on_evaluation(event, self.metric.cost(value))

    def _only_record(self, event: protocol.Evaluated, metrics: dict[str, float]) -> None:
        self.worker.send(protocol.ContinueDecision(attempt=event.attempt, go_on=True))
        self.recorder.measure(event.step, metrics)

    def _is_worth_pausing(self, step: int) -> bool:
        """Each trial that is promoted starts up again, which only a longer stretch of saved training repays."""
        started = self.started
        if not (started and started.can_resume):
            return False
        pace = (time.monotonic() - self.started_at) / max(1, step - started.first_step + 1)
        if pace * (started.steps - step) > started.startup_seconds:
            self.runner.reporter.notify("Trials pause at rungs, and the best resume from the Trainer's checkpoints")
            return True
        self.runner.reporter.notify(f"Starting the program takes longer than the rest of a trial, {_STOPS_INSTEAD}")
        return False

    def _figures(self, result: protocol.Trained) -> dict[str, float]:
        """Return the metrics of the weights that the program ends with."""
        best_step = int(result.metrics.get("best_step", -1))
        figures = {}
        for name, curve in self.curves.items():
            value = curve.get(best_step) if name not in self.stepwise else None
            if name not in ("lr", "memory_gib", "grad_norm"):
                figures[name] = self._latest(name) if value is None else value
        peak = max(self.trial.metrics.get("peak_memory_gib", 0), result.metrics["peak_memory_gib"])
        known = {name: value for name, value in figures.items() if value is not None}
        return known | result.metrics | {"peak_memory_gib": peak, "train_seconds": self.trial.seconds}

    def _succeed(self, result: protocol.Trained) -> None:
        trial = self.trial
        figures = self._figures(result)
        if not result.adapter:
            trial.metrics |= figures | self.at_rung
            trial.move("pause" if trial.at_rung and trial.pauses else "prune")
            return
        missing = [objective.name for objective in self.objectives if objective.name not in figures]
        if missing:
            reported = ", ".join(name for name in figures if name not in ("steps", "train_seconds"))[:300]
            evidence = f"the program ended without reporting {missing[0]}; it has only {reported}"
            remedy = _TURN_EVALUATION_ON if self.started and self.started.is_watched else _REPORT_IT
            self.fail(Finding("bad_config", evidence, remedy), "save", int(result.metrics["steps"]))
            return
        trial.metrics |= figures
        trial.total_steps = max(1, int(figures["steps"]))
        trial.promoted_at = max(trial.rungs, default=0)
        shutil.rmtree(self.files.adapter, ignore_errors=True)  # from an attempt that was killed at this point
        self.files.checkpoint.unlink(missing_ok=True)
        Path(result.adapter).rename(self.files.adapter)
        self._make_checkable()
        trial.move("complete")

    def _make_checkable(self) -> None:
        """Record the adapter's loss on a fixed text, against which its base model and its exports are checked."""
        preflight = self.runner.preflight
        worker = self.worker
        if not preflight or not (self.files.adapter / "adapter_config.json").exists():
            return
        write_whole(self.files.artifacts / SYSTEM_PROMPT, preflight.all_data.system_prompt.model_dump_json())
        job = protocol.ScoreCheckText(
            config=worker.put_config(self.config),
            adapter=str(self.files.adapter.absolute()),
            sample=worker.put_data(preflight.train_file(self.config)),
        )
        try:
            worker.fetch(worker.ask(job, protocol.Made).path, self.files.adapter / protocol.CHECK_FILE)
        except FinesweepError as error:
            self.runner.reporter.notify(
                f"The program's adapter does not load on model.name, so `evaluate` and `predict` cannot use it: {error}"
            )

    def _recover(self, failed: protocol.Failed) -> None:
        finding = Finding(failed.finding.mode, self._masked(failed.finding.evidence), failed.finding.remedy)
        if finding.mode == "disk_full":
            raise DiskFullError(finding.evidence)
        if failed.cause == "input":
            raise InputError(finding.evidence)
        if failed.cause == "lost":
            self.lose_worker(finding, failed.phase, failed.step)
        elif failed.cause in ("error", "outside") or self._is_environment(finding):
            raise OutsideError(
                finding.evidence, f"{finding.remedy} Its output is in {self.files.artifacts / PROGRAM_LOG}."
            )
        else:
            self.trial.metrics = {name: value for name, value in self.trial.metrics.items() if name != self.metric.name}
            self.fail(finding, failed.phase, failed.step)

    def remedy(self, finding: Finding) -> str:
        """The engine's settings mean nothing to the program."""
        return remedy_for(finding, None)

    def _is_environment(self, finding: Finding) -> bool:
        """Once other trials have trained, a swept choice, such as an optimizer, may be what needs the missing part."""
        has_choice = any(type(value) not in (int, float) for value in self.trial.params.values())
        return finding.mode in ("environment", "bad_model") and not (self.runner.has_trained and has_choice)
