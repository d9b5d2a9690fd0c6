"""A trial's folder: its journal of what MLflow should be told, its checkpoint, and its artifacts."""

import json
import math
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from engine.facts import Device
from engine.failures.modes import Failure
from engine.protocol import Answer, Plan, Value
from engine.units import GIB
from orchestrator.records import Trial
from orchestrator.spec.schema import Objective
from orchestrator.spec.writing import dump_trial
from orchestrator.tracking.store import write_whole

ANSWERS = "answers.json"
_STATUSES = {"running": "RUNNING", "failed": "FAILED", "interrupted": "KILLED"}
_RUN_NAME_CHARACTERS = 200
_TAG_CHARACTERS = 5000


class Entry(Value):
    time: int
    step: int = 0
    metrics: dict[str, float] = {}
    params: dict[str, str] = {}
    tags: dict[str, str] = {}
    status: str | None = None


class Cursor(BaseModel):
    """How much of a journal has reached which tracking store."""

    target: str = ""
    run_id: str | None = None
    offset: int = 0


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def short(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(short, value))
    return f"{value:.3g}" if isinstance(value, float) else as_text(value)


def metric_key(name: str) -> str:
    return name.replace(":", ".")  # MLflow refuses a colon on some systems


def _markdown(text: str) -> str:
    return re.sub(r"([\\<>\[\]*_!#&`])", r"\\\1", text)


def _failure_note(failure: Failure) -> str:
    """MLflow shows it at the top of the run's page. Only a remedy's code spans are markup."""
    parts = re.split(r"(`[^`\n]+`)", failure.remedy)
    remedy = "".join(part if index % 2 else _markdown(part) for index, part in enumerate(parts))
    where = f"**{_markdown(failure.mode)}** in {failure.phase}, step {failure.step}"
    return f"{where}: {_markdown(failure.evidence)}\n\n**Remedy:** {remedy}"


def _run_name(trial: Trial) -> str:
    # `optimizer.name` goes by its section, since `name=adamw` says little.
    changed = trial.params | (trial.replay or {})
    values = (f"{key.removesuffix('.name').rpartition('.')[2]}={short(value)}" for key, value in changed.items())
    number = str(trial.number) if trial.replay is None else f"replay of {trial.number}"
    return " ".join([number, *values])[:_RUN_NAME_CHARACTERS]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path, self.checkpoint = folder / "journal.jsonl", folder / "checkpoint.pt"
        self.artifacts = folder / "artifacts"
        self.adapter = self.artifacts / "adapter"
        self._last_steps: dict[str, int] = {}

    def entries(self, offset: int = 0) -> Iterator[tuple[Entry, int]]:
        """Each whole entry from this offset on, with the offset that follows it."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if line.endswith(b"\n"):
                    offset += len(line)
                    yield Entry.model_validate_json(line), offset

    def cursor(self) -> Cursor:
        path = self.folder / "sent.json"
        return Cursor.model_validate_json(path.read_bytes()) if path.exists() else Cursor()

    def move_cursor(self, cursor: Cursor) -> None:
        write_whole(self.folder / "sent.json", cursor.model_dump_json())

    def open(self) -> str | None:
        """Makes it ready to be written to, after whatever ended its last writer. Returns its trial's last state."""
        self.artifacts.mkdir(parents=True, exist_ok=True)
        state, end = None, 0
        for entry, end in self.entries():  # noqa: B007
            state = entry.tags.get("trial.state", state)
            self._last_steps |= dict.fromkeys(entry.metrics, entry.step)
        with self.path.open("ab") as file:
            file.truncate(end)
        return state

    def _append(self, **fields: Any) -> None:
        entry = Entry(time=int(time.time() * 1000), **fields)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{entry.model_dump_json(exclude_defaults=True)}\n")

    def begin(self, trial: Trial, sweep: str, sweep_id: str, key: str, objectives: Sequence[Objective]) -> None:
        """`key` is unique to this run, so that it can be found again if a crash loses its id."""
        if self.open():
            return
        name = f"{sweep[:150]}-trial-{trial.number}"
        write_whole(self.artifacts / "spec.yaml", dump_trial(trial.config, name, objectives))
        kind = "trial" if trial.replay is None else "replay"
        tags = {
            "mlflow.runName": _run_name(trial),
            "run.key": key,
            "run.kind": kind,
            "sweep.id": sweep_id,
            "trial.number": str(trial.number),
            "trial.params": as_text(trial.params),
            "trial.start_with": as_text(trial.start_with),
            "trial.state": "running",
            "failure.mode": "none",
            "config.digest": trial.config_digest,
            "data.digest": trial.data_digest,
        }
        # Params are cut short and lose their types, so readers take the settings from here.
        settings = json.dumps(trial.config.flat())
        for index, start in enumerate(range(0, len(settings), _TAG_CHARACTERS)):
            tags[f"trial.config.{index}"] = settings[start : start + _TAG_CHARACTERS]
        if trial.replay is not None:
            tags |= {"replay.changes": as_text(trial.replay), "replay.of": trial.replay_of or ""}
        self._append(params={key: as_text(value) for key, value in trial.config.flat().items()}, tags=tags)

    def attempt(self, trial: Trial, device: Device, plan: Plan | None) -> None:
        tags = {
            "trial.state": "running",
            "hardware": trial.hardware,
            "hardware.backend": device.backend,
            "hardware.memory": f"{device.memory / GIB:.1f}GiB",
            "hardware.capability": device.capability,
            "hardware.driver": device.driver or "none",
            "hardware.host": device.host,
        }
        tags |= {f"version.{name}": version for name, version in device.versions.items()}
        if plan:
            tags |= {f"execution.{key}": as_text(value) for key, value in plan.model_dump().items()}
            tags |= {"execution.attempts": str(len(trial.attempts)), f"attempt.{len(trial.attempts)}": str(plan)}
        self._append(tags=tags, status="RUNNING")

    def tag(self, tags: dict[str, Any]) -> None:
        self._append(tags={key: as_text(value) for key, value in tags.items()})

    def measure(self, step: int, metrics: dict[str, float]) -> None:
        """Skips steps that an earlier attempt has logged: they were taken again with the same result."""
        if fresh := {name: value for name, value in metrics.items() if step > self._last_steps.get(name, -1)}:
            self._last_steps |= dict.fromkeys(fresh, step)
            self._append(step=step, metrics=fresh)

    def log(self, text: str) -> None:
        with (self.artifacts / "log.txt").open("a", encoding="utf-8") as file:
            file.write(text)

    def keep_answers(self, answers: Sequence[Answer]) -> None:
        """In the format of MLflow's tables."""
        table = {"columns": list(Answer.model_fields), "data": [list(a.model_dump().values()) for a in answers]}
        write_whole(self.artifacts / ANSWERS, json.dumps(table, ensure_ascii=False))

    def end(self, trial: Trial) -> None:
        """Also for an interrupted trial, which keeps its checkpoint."""
        tags: dict[str, str] = {"trial.state": trial.state}
        metrics = {}
        if trial.state != "complete":
            shutil.rmtree(self.adapter, ignore_errors=True)
        if trial.finished:
            self.checkpoint.unlink(missing_ok=True)
            metrics = {metric_key(name): value for name, value in trial.metrics.items()}
            tags["trial.metrics"] = as_text(trial.metrics)
        if failure := trial.failure:
            # MLflow sorts by a metric's last value, and NaN comes last in both directions.
            # So does no value, which its parallel coordinates cope with better.
            metrics |= {name: math.nan for name in ("eval_loss", "eval_bits_per_byte") if name in self._last_steps}
            tags |= {f"failure.{key}": as_text(value) for key, value in failure.model_dump().items()}
            tags["mlflow.note.content"] = _failure_note(failure)
        elif trial.state == "pruned":  # MLflow has no such status, and shows the run as finished
            tags["mlflow.note.content"] = (
                f"**Pruned** at step {trial.metrics.get('steps', 0):.0f}: it trailed other trials."
            )
        if (self.artifacts / ANSWERS).exists():
            tags["mlflow.loggedArtifacts"] = as_text([{"path": ANSWERS, "type": "table"}])
        # One step past the curves, so that the result, not the last evaluation, is what MLflow shows and sorts by.
        step = max(self._last_steps.values(), default=0) + 1
        self._append(step=step, metrics=metrics, tags=tags, status=_STATUSES.get(trial.state, "FINISHED"))
