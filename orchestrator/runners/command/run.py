"""Taking one of a command's trials through its attempts."""

import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from engine import protocol
from engine.command.outputs import weights_in
from engine.errors import DiskFullError, FinesweepError, InputError, OutsideError
from engine.facts import Device
from engine.failures.modes import Finding, Phase
from engine.failures.remedies import remedy_for
from engine.files import write_whole
from engine.scores import rung_step
from orchestrator.metrics.scoring import refuse_unfit_metrics
from orchestrator.metrics.table import METRICS
from orchestrator.runners.command.comparability import check_trainer, edits_since, has_results
from orchestrator.runners.command.effect import check_settings, differing_keys, name_of, observe
from orchestrator.runners.command.examples import HeldOutExamples, StartScores, default_answers, known_start
from orchestrator.runners.command.inputs import RecordedInputs, made_by, named_files
from orchestrator.runners.command.recipe import recipe_for, without_trainer
from orchestrator.runners.command.scores import Scores, unscored_weights
from orchestrator.runners.interface import Supervisor
from orchestrator.runners.trial_run import TrialRun
from orchestrator.spec.hyperparameters import PROGRAM_NAMES, hyperparameter_of
from orchestrator.spec.secrets import without_secrets
from orchestrator.store.identity import config_digest
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import PROGRAM_LOG, SYSTEM_PROMPT, TrialFiles
from orchestrator.workers.interface import Worker

if TYPE_CHECKING:
    from orchestrator.runners.command.runner import CommandRunner

_LOG_SECONDS = 2
_STOPS_INSTEAD = "so a short run that does not lead at a rung is stopped for good, and the others go straight on"
# These do not change how many steps a training has.
_SAME_LENGTH_NAME = re.compile(
    r"seed|rank|alpha|wd|momentum|optim(izer)?|.*(weight_decay|dropout|scheduler(_type)?|grad_norm|beta[12]|epsilon)"
)


def _expected_steps(trial: Trial, trials: Sequence[Trial]) -> int:
    """Return the length of a complete trial that must be as long as this one, or 0."""
    for other in reversed(trials):
        keys = differing_keys(trial, other)
        is_as_long = all(hyperparameter_of(key) or _SAME_LENGTH_NAME.fullmatch(name_of(key)) for key in keys)
        if other.state == "complete" and is_as_long:
            return other.total_steps
    return 0


class CommandRun(TrialRun):
    loading_stall_seconds = 0  # the worker tells a busy program from a stuck one

    def __init__(
        self, runner: "CommandRunner", trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor
    ) -> None:
        super().__init__(trial, recorder, worker, supervisor)
        self.runner = runner
        self.objectives = runner.spec.search.objectives
        self.metric = self.objectives[0].metric
        """What its rungs follow."""
        self.generation = runner.live_config(trial).generation
        self.examples: HeldOutExamples | None = None
        self.start_scores: StartScores | None = None
        if trial.trained:  # whatever the program has reported by itself stays
            self.answer_metrics = [metric for metric in runner.metrics if metric.name not in trial.metrics]
        self.started: protocol.CommandStarted | None = None
        self.started_at = self.logged_at = time.monotonic()
        self.scores = Scores()
        self.inputs = RecordedInputs()
        self.at_rung: dict[str, float] = {}
        """What an evaluation found that was made only for a rung."""
        self.unwritten = ""

    def attempt(self, device: Device) -> None:
        trial = self.trial
        runner = self.runner
        config = runner.live_config(trial)
        runner.refuse_changed_config()
        self.recipe = recipe_for(config, has_gpus=device.backend == "cuda")
        self._refuse_edits()
        made = made_by(map(TrialFiles, self.files.folder.parent.iterdir()))
        self._adopt_todays_settings()
        self.inputs = RecordedInputs.read(self.files) or RecordedInputs.begin(runner.command)
        self._record_reading([path for path in named_files(config, before=runner.started_at) if str(path) not in made])
        trial.hardware = (
            runner.hardware or (f"{self.config.devices}× " if self.config.devices > 1 else "") + device.name
        )
        self.device = device.model_copy(update={"versions": {"finesweep": device.versions.get("finesweep", "")}})
        self.recorder.attempt(trial, self.device, None)
        self.files.program_files.mkdir(exist_ok=True)
        self.started = None
        job = protocol.RunCommand(
            attempt=f"{trial.number}.{trial.losses_of_worker}",
            config=config,
            folder=str(self.files.program_files.absolute()),
            checkpoint=self._checkpoint(),
            is_watched=trial.had_trainer,
            objective=self.objectives[0].name,
            needs_evaluation=self.objectives[0].name.startswith("eval") or self.objectives[0].scored_as.is_generated,
            wants_answers=bool(runner.metrics or runner.samples or self.generation.examples),
            run_started=runner.started_at,
            made=made,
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

    def _refuse_edits(self) -> None:
        if self.trial.replay is not None:
            return
        ranked = list(filter(has_results, self.supervisor.trials))
        edits = edits_since(self.runner.spec, ranked, self.files.folder.parent)
        if edits:
            raise InputError(f"the sweep has stopped, since {edits}. Otherwise put it back as it was, and run again")

    def _adopt_todays_settings(self) -> None:
        """Record a corrected command, and drop the checkpoint that the old one saved."""
        digest = config_digest(self.config, self.trial.data_digest)
        recorded = RecordedInputs.read(self.files)
        is_edited = recorded and not has_results(self.trial) and recorded.changes(self.runner.command)
        if is_edited or digest != self.trial.config_digest:
            self.files.drop_checkpoint()
            self.files.inputs.unlink(missing_ok=True)
        if digest != self.trial.config_digest:
            self.trial.config_digest = digest
            self.recorder.record_settings(self.trial)

    def _record_reading(self, paths: Sequence[Path]) -> None:
        self.inputs.add(paths, self.runner.command)
        self.inputs.write(self.files)

    def _checkpoint(self) -> str | None:
        if not self.files.checkpoint.exists():
            return None
        return str(self.files.program_files.absolute() / self.files.checkpoint.read_text(encoding="utf-8"))

    def _masked(self, text: str) -> str:
        return without_secrets(text, known=self.runner.secrets)

    def _keep_log(self, is_last: bool = False) -> None:
        """Append the program's output to its log in whole lines, since half of a secret would not be masked."""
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
        elif isinstance(event, protocol.ExamplesScored):
            self._on_examples(event)
        elif isinstance(event, protocol.CheckpointOutdated):
            self.files.checkpoint.unlink(missing_ok=True)
        elif isinstance(event, protocol.FileRead):
            self._record_reading([Path(event.path)])
        elif isinstance(event, protocol.FileMade):
            self.inputs.made.append(event.path)
            self.inputs.write(self.files)
        elif isinstance(event, protocol.Noticed):
            self.runner.reporter.notify(self._masked(event.text))
        if time.monotonic() - self.logged_at > _LOG_SECONDS:
            self._keep_log()

    def _on_start(self, event: protocol.CommandStarted) -> None:
        trial = self.trial
        is_first = not event.earlier_steps
        if is_first:
            self.scores = Scores(event.is_watched)
            self.scores.restore(self.files.journal, event.first_step - 1, [one.name for one in self.objectives])
            (self.recipe if event.is_watched else without_trainer(self.recipe)).write(self.files)
            shown = event.hyperparameters
            trial.hyperparameters = trial.hyperparameters | {
                name: shown[name] for name in PROGRAM_NAMES if name in shown
            }
        self.scores.earlier_steps = event.earlier_steps
        self.started = event
        self.started_at = time.monotonic()
        trial.total_steps = event.steps or _expected_steps(trial, list(self.supervisor.trials))
        trial.versions = self.device.versions | event.versions
        self._check_trainer(event)
        if event.example:
            write_whole(self.files.training_example, event.example.model_dump_json())
        self.recorder.attempt(trial, self.device.model_copy(update={"versions": trial.versions}), None)
        self.recorder.tag({"trial.total_steps": trial.total_steps})

        shares = self.supervisor.rungs_ahead(trial) if is_first else []
        rungs = sorted({rung_step(share, trial.total_steps) for share in shares} - {trial.total_steps})
        examples = self.examples = self._held_out_examples(event)
        orders = protocol.CommandOrders(
            attempt=event.attempt,
            rungs=rungs,
            last_step=trial.total_steps,
            scores_start=event.first_step == 1 and self._needs_start_scores(event, examples),
            answers=examples.count,
            needs_answers=bool(self.answer_metrics),
            max_new_tokens=examples.max_new_tokens,
        )
        self.worker.send(orders)
        if is_first and event.is_watched and event.first_step > 1:
            self.progress.say(trial, f"continuing from its checkpoint at step {event.first_step - 1}")
        if shares and not event.can_resume:
            why = "cannot resume from its checkpoints" if event.is_watched else "has no Trainer and cannot resume"
            self.runner.reporter.notify(f"The program {why}, {_STOPS_INSTEAD}")

    def _held_out_examples(self, event: protocol.CommandStarted) -> HeldOutExamples:
        """Settle which metrics we score. Refuse an objective that neither we nor the program will."""
        runner = self.runner
        found = event.held_out
        metrics = runner.metrics if self.generation.examples != 0 else ()
        if runner.spec.origin.final_of and not event.has_held_out:
            metrics = ()
        # The first trial settles it, since all have to answer the same examples.
        earlier = next((one.default_answers for one in self.supervisor.trials if one.default_answers), 0)
        runner.default_answers = runner.default_answers or earlier or default_answers(event.examples_seen)
        count = self.trial.default_answers = runner.default_answers
        examples = HeldOutExamples(found, metrics, self.generation, samples=runner.samples, default_count=count)
        why_not = found.why_not or found.why_no_answers
        try:
            if metrics and why_not:
                raise InputError(f"search.objective: {metrics[0].name} cannot be scored on held-out answers: {why_not}")
            if metrics and not runner.has_tried_metrics:
                refuse_unfit_metrics(metrics, examples.right_answers(), trained=(), where="search.objective")
                runner.has_tried_metrics = True
        except InputError as error:
            # A program with no Trainer can only mean its own score by such a name.
            ours = [one for one in self.objectives if one.metric.is_generated]
            if any(event.is_watched or not one.is_built_in or one.pattern for one in ours):
                raise InputError(f"{error}. If the program reports it by itself, add `reported: true`") from None
            if event.is_watched:
                runner.reporter.notify(f"{error}. So the program has to report it")
            metrics = ()
            examples = HeldOutExamples(found, metrics, self.generation, samples=runner.samples, default_count=count)
        self.answer_metrics = metrics
        if metrics and self.objectives[0].scored_as.is_generated:  # generating at each rung would cost too much
            self.metric = METRICS["eval_loss"]
        return examples

    def _needs_start_scores(self, event: protocol.CommandStarted, examples: HeldOutExamples) -> bool:
        """Return whether to score the model before training. Trials that start from the same model share that."""
        if event.held_out.why_not:
            return False
        wanted = examples.start()
        known = known_start(wanted, self.files.folder.parent, list(self.supervisor.trials))
        self.start_scores = known or wanted
        self._keep_start(self.start_scores.metrics)
        return not known

    def _keep_start(self, metrics: dict[str, float]) -> None:
        before = {f"base_{name}": value for name, value in metrics.items()}
        self.trial.metrics |= before
        self.recorder.measure(0, before)
        if self.start_scores:
            self.start_scores.metrics |= metrics
            write_whole(self.files.start_scores, self.start_scores.model_dump_json())

    def _on_examples(self, event: protocol.ExamplesScored) -> None:
        if event.step == 0 and self.start_scores:
            self.start_scores.scored = event
            self._keep_start({})
        elif self.examples:
            self.examples.add(event)

    def _check_trainer(self, event: protocol.CommandStarted) -> None:
        trial = self.trial
        spec = self.runner.spec
        trial.observed = observe(trial.params, event, trial.observed if event.earlier_steps else None)
        if trial.replay is None:
            others = [other for other in self.supervisor.trials if other is not trial]
            check_settings(spec, trial, others)
            for notice in check_trainer(spec, trial, others):
                self.runner.reporter.notify(notice)

    def _on_step(self, event: protocol.Stepped) -> None:
        self.runner.has_trained = True
        peak = max(self.trial.metrics.get("peak_memory_gib", 0), event.metrics["memory_gib"])
        self.on_step(event)
        self.trial.metrics["peak_memory_gib"] = peak
        self.scores.add_step(event.step, event.metrics)
        self.at_rung = {}

    def _latest(self, name: str) -> float | None:
        if name == "peak_memory_gib":
            return self.trial.metrics.get(name)
        return self.at_rung.get(name, self.scores.latest(name))

    def _on_evaluation(self, event: protocol.Evaluated) -> None:
        trial = self.trial
        name = self.metric.name
        if event.step == 0 and self.started and (self.started.is_watched or trial.total_steps > 1):
            self._keep_start(event.metrics)
            self._only_record(event, {})
            return
        trial.metrics["steps"] = max(event.step, trial.metrics.get("steps", 0))
        if not event.extra:
            self.at_rung = {}
            self.scores.add(event.step, event.metrics)
        elif event.metrics:
            self.at_rung = self.at_rung | event.metrics  # named sets are evaluated one by one
            self.progress.evaluated(trial, event.step, event.metrics)
            self._only_record(event, {f"rung_{key}": value for key, value in event.metrics.items()})
            return
        value = self._latest(name) if event.rung else event.metrics.get(name)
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
        """Return whether pausing would save more training time than starting the program again would cost."""
        started = self.started
        if not (started and started.can_resume):
            return False
        pace = (time.monotonic() - self.started_at) / max(1, step - started.first_step + 1)
        if pace * (started.steps - step) > started.startup_seconds:
            self.runner.reporter.notify("Trials pause at rungs, and the best resume from the Trainer's checkpoints")
            return True
        self.runner.reporter.notify(f"Starting the program takes longer than the rest of a trial, {_STOPS_INSTEAD}")
        return False

    def _succeed(self, result: protocol.Trained) -> None:
        trial = self.trial
        peak = max(trial.metrics.get("peak_memory_gib", 0), result.metrics["peak_memory_gib"])
        measured = result.metrics | {"peak_memory_gib": peak, "train_seconds": trial.seconds}
        if not result.adapter:
            trial.metrics |= self.scores.so_far() | measured | self.at_rung
            trial.move("pause" if trial.at_rung and trial.pauses else "prune")
            return
        last_step = int(measured["steps"])
        kept_step = int(measured["best_step"]) if "best_step" in measured else None
        figures = self.scores.final(last_step, kept_step) | measured
        before = {name: value for name, value in trial.metrics.items() if name.startswith("base_")}
        trial.metrics = before | figures  # not what it had when it last paused
        weights_step = kept_step or last_step
        if any(one.name in figures for one in self.objectives if one.scored_as.is_generated):
            # A score that the program reports by itself is the one that was meant.
            self.answer_metrics = [metric for metric in self.answer_metrics if metric.name not in figures]
        missing = self._missing_score(weights_step)
        if missing and not self.runner.spec.origin.final_of:  # `final` may train with nothing held out
            self._fail(missing, "save", last_step)
            return
        trial.total_steps = max(1, last_step)
        trial.promoted_at = max(trial.rungs, default=0)
        if self.examples:
            is_ranked = self.objectives[0].name in [metric.name for metric in self.answer_metrics]
            self.examples.keep(self.files, weights_step, figures.get("eval_loss"), is_ranked)
        self._keep_outputs(Path(result.adapter))
        self._make_checkable()
        trial.trained = bool(self.answer_metrics)
        self.score_answers()

    def _missing_score(self, weights_step: int) -> Finding | None:
        examples = self.examples
        ours = [metric.name for metric in self.answer_metrics]
        if ours and examples and not examples.has_answers(weights_step):
            return unscored_weights(ours[0], weights_step, scored_at=examples.last_step())
        for objective in self.objectives:
            if objective.name not in self.trial.metrics and objective.name not in ours:
                return self.scores.why_missing(objective.name, self.trial.metrics, weights_step)
        return None

    def _keep_outputs(self, result: Path) -> None:
        files = self.files
        for folder in (files.adapter, files.written):  # from an attempt that was killed at this point
            shutil.rmtree(folder, ignore_errors=True)
        files.checkpoint.unlink(missing_ok=True)
        result.rename(files.adapter)
        for folder in files.program_files.iterdir():
            if folder.is_dir() and any(path.is_file() for path in folder.rglob("*")):
                files.written.mkdir(exist_ok=True)
                folder.rename(files.written / folder.name)
        if self.started and self.started.is_watched and not any(weights_in(files.adapter)):
            self.runner.reporter.notify("The program saves no weights, so there will be nothing to export")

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
        found = failed.finding
        finding = Finding(found.mode, self._masked(found.evidence), self._masked(found.remedy))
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
            self._fail(finding, failed.phase, failed.step)

    def _fail(self, finding: Finding, phase: Phase, step: int) -> None:
        self.trial.metrics = {
            name: value for name, value in self.trial.metrics.items() if name != self.objectives[0].name
        }
        self.fail(finding, phase, step)

    def remedy(self, finding: Finding) -> str:
        """Return advice that names none of the engine's settings, which mean nothing to the program."""
        return remedy_for(finding, None)

    def _is_environment(self, finding: Finding) -> bool:
        """Return whether the environment is at fault, and not this trial's settings.

        Once other trials have trained, a swept choice, such as an optimizer, may be what needs the missing part.
        """
        has_choice = any(type(value) not in (int, float) for value in self.trial.params.values())
        return finding.mode in ("environment", "bad_model") and not (self.runner.has_trained and has_choice)
