"""What a trial's journal says at each moment of its life."""

import json
import math
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.facts import Counts, Device, Fingerprint
from engine.failures.modes import Failure
from engine.files import write_whole
from engine.protocol import Plan
from engine.units import GIB
from orchestrator.metrics.table import OBJECTIVES, RESOURCES
from orchestrator.spec.objectives import Objective
from orchestrator.spec.writing import as_text, dump_trial, short
from orchestrator.store.journal import metric_key
from orchestrator.store.records import Trial
from orchestrator.store.tags import FINGERPRINT, SHARES_ANSWERS
from orchestrator.store.trial_files import ANSWERS, TrialFiles

_STATUSES = {"running": "RUNNING", "paused": "SCHEDULED", "failed": "FAILED", "interrupted": "KILLED"}
_RUN_NAME_CHARACTERS = 200
_TAG_CHARACTERS = 5000


def markdown(text: str) -> str:
    return re.sub(r"([\\<>\[\]*_!#&`])", r"\\\1", text)


def _failure_note(failure: Failure) -> str:
    """Return the failure as Markdown, for the top of its run's page. Only a remedy's code spans are markup."""
    parts = re.split(r"(`[^`\n]+`)", failure.remedy)
    remedy = "".join(part if index % 2 else markdown(part) for index, part in enumerate(parts))
    where = f"**{markdown(failure.mode)}** in {failure.phase}, step {failure.step}"
    return f"{where}: {markdown(failure.evidence)}\n\n**Remedy:** {remedy}"


def outcome_tags(trial: Trial) -> dict[str, str]:
    """Return why the trial ended early, if it did."""
    if trial.failure:
        tags = {f"failure.{key}": as_text(value) for key, value in trial.failure.model_dump().items()}
        return tags | {"mlflow.note.content": _failure_note(trial.failure)}
    if trial.state == "pruned":  # MLflow has no such status, and shows the run as finished
        step = trial.metrics.get("steps", 0)
        return {"mlflow.note.content": f"**Pruned** at step {step:.0f}: it trailed other trials, or was stopped."}
    return {}


def run_name(trial: Trial, keys: Sequence[str] = ()) -> str:
    """Return the trial's number and its settings, with `keys` first, since MLflow's table cuts names short."""
    changed = (trial.replay or {}) | trial.params | (trial.replay or {})
    changed = {key: changed[key] for key in keys if key in changed} | changed
    # `optimizer.name` goes by its section, since `name=adamw` says little.
    values = (f"{key.removesuffix('.name').rpartition('.')[2]}={short(value)}" for key, value in changed.items())
    number = str(trial.number) if trial.replay is None else f"replay of {trial.number}"
    return " ".join([number, *values])[:_RUN_NAME_CHARACTERS]


def settings_tags(trial: Trial) -> dict[str, str]:
    """Return the settings as tags, which readers use since MLflow's params are cut short and lose their types."""
    settings = json.dumps(trial.config.flat())
    pieces = [settings[start : start + _TAG_CHARACTERS] for start in range(0, len(settings), _TAG_CHARACTERS)]
    return {"config.digest": trial.config_digest} | {f"trial.config.{at}": piece for at, piece in enumerate(pieces)}


class Recorder:
    def __init__(self, folder: Path) -> None:
        """Take the journal up where its last writer left it, however that one ended."""
        self.files = TrialFiles(folder)
        self.files.artifacts.mkdir(parents=True, exist_ok=True)
        self.state: str | None = None
        """What the journal last said of the trial, when it was taken up."""
        self._last_steps: dict[str, int] = {}
        for event in self.files.journal.repair():
            self.state = event.tags.get("trial.state", self.state)
            self._last_steps |= dict.fromkeys(event.metrics, event.step)

    def begin(
        self,
        trial: Trial,
        sweep: str,
        sweep_id: str,
        key: str,
        objectives: Sequence[Objective],
        modules: Path | None = None,
    ) -> None:
        """Begin the journal. `key` is unique to this run, so that it can be found again if a crash loses its id."""
        if self.state:
            return
        name = f"{sweep[:150]}-trial-{trial.number}"
        write_whole(self.files.artifacts / "spec.yaml", dump_trial(trial.config_as_asked, name, objectives, modules))
        kind = "trial" if trial.replay is None else "replay"
        tags = {
            "mlflow.runName": run_name(trial),
            "run.key": key,
            "run.kind": kind,
            "sweep.id": sweep_id,
            "trial.number": str(trial.number),
            "trial.params": as_text(trial.params),
            "trial.start_with": as_text(trial.start_with),
            SHARES_ANSWERS: as_text(trial.shares_answers),
            "trial.state": "running",
            "failure.mode": "none",
            "data.digest": trial.data_digest,
        }
        tags |= settings_tags(trial)
        if trial.draw is not None:
            tags["trial.draw"] = str(trial.draw)
        if trial.runs_whole:
            tags["trial.runs_whole"] = "true"
        if trial.added:
            tags["trial.added"] = "true"
        if trial.retry_of is not None:
            tags["trial.retry_of"] = str(trial.retry_of)
        if trial.replay is not None:
            tags |= {"replay.changes": as_text(trial.replay), "replay.of": trial.replay_of or ""}
        self.files.journal.append(
            params={key: as_text(value) for key, value in trial.config.in_effect().items()}, tags=tags
        )

    def attempt(self, trial: Trial, device: Device, plan: Plan | None) -> None:
        tags = {
            "trial.state": "running",
            "hardware": trial.hardware,
            "hardware.backend": device.backend,
            "hardware.memory": f"{device.if_idle().memory / GIB:.1f}GiB",
            "hardware.capability": device.capability,
            "hardware.driver": device.driver or "none",
            "hardware.host": device.host,
        }
        tags |= {f"version.{name}": version for name, version in device.versions.items()}
        if plan:
            tags |= {f"execution.{key}": as_text(value) for key, value in plan.model_dump().items()}
            tags |= {"execution.attempts": str(len(trial.attempts)), f"attempt.{len(trial.attempts)}": str(plan)}
        self.files.journal.append(tags=tags, status="RUNNING")

    def record_settings(self, trial: Trial) -> None:
        """Record that the settings have changed since `begin`. MLflow's params cannot, and keep the first ones."""
        tags = settings_tags(trial)
        self.tag(tags | {f"trial.config.{len(tags) - 1}": " "})  # the old ones may have had a piece more

    def record_rungs(self, trial: Trial) -> None:
        tags = {"trial.rungs": json.dumps(trial.rungs), "trial.promoted_at": str(trial.promoted_at)}
        if trial.rung_scores:
            tags["trial.rung_scores"] = json.dumps(trial.rung_scores)
        self.tag(tags)

    def started(self, counts: Counts, fingerprint: Fingerprint) -> None:
        self.tag({f"data.{name}": count for name, count in counts} | {FINGERPRINT: fingerprint.model_dump()})

    def tag(self, tags: dict[str, Any]) -> None:
        self.files.journal.append(tags={key: as_text(value) for key, value in tags.items()})

    def measure(self, step: int, metrics: dict[str, float]) -> None:
        """Log a step's metrics, unless an earlier attempt has: a step that is taken again has the same result."""
        named = {metric_key(name): value for name, value in metrics.items()}
        fresh = {name: value for name, value in named.items() if step > self._last_steps.get(name, -1)}
        if fresh:
            self._last_steps |= dict.fromkeys(fresh, step)
            self.files.journal.append(step=step, metrics=fresh)

    def record_state(self, trial: Trial) -> None:
        """Record the trial's state.

        A paused or interrupted trial keeps its checkpoint, or its adapter if it has one.
        """
        tags: dict[str, str] = {"trial.state": trial.state}
        metrics = {}
        if trial.state != "complete" and (trial.finished or not trial.trained):
            shutil.rmtree(self.files.adapter, ignore_errors=True)
        if trial.finished:
            self.files.drop_checkpoint()
            metrics = {metric_key(name): value for name, value in trial.metrics.items()}
        if trial.finished or trial.state == "paused":
            tags["trial.metrics"] = as_text(trial.metrics)
        if trial.failure:
            # MLflow sorts by a metric's last value, and NaN comes last in both directions.
            # So does no value, which its parallel coordinates cope with better.
            metrics |= {name: math.nan for name in OBJECTIVES if name in self._last_steps and name not in RESOURCES}
        tags |= outcome_tags(trial)
        if (self.files.artifacts / ANSWERS).exists():
            tags["mlflow.loggedArtifacts"] = as_text([{"path": ANSWERS, "type": "table"}])
        # One step past the curves, so that the result, not the last evaluation, is what MLflow shows and sorts by.
        step = max(self._last_steps.values(), default=0) + 1
        self.files.journal.append(step=step, metrics=metrics, tags=tags, status=_STATUSES.get(trial.state, "FINISHED"))
