"""Divides anyone's training log into runs, and names the first cause of failure in each."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from engine.errors import InputError
from engine.failures.lines import read_lines
from engine.failures.logs.loss_lines import LossLine, LossLineReader, is_bar
from engine.failures.logs.runs import Position, PositionReader, Run, RunDiagnosis
from engine.failures.logs.settings import Settings
from engine.failures.sieve import sieve

_OVERFLOW = re.compile(
    r"(?i)overflow.{0,120}(?:reducing to|loss scale to:?) (\d{1,20}(?:\.\d{1,40})?(?:e[-+]?\d{1,3})?)"
)
_LAUNCH = re.compile(
    r"(?:.{0,200}?[$#%>] |[!+] ?)?(?:\w{1,40}=\S{1,200} |nohup |srun ){0,9}"
    r"(?:(?:python[\d.]{0,5}|torchrun|deepspeed) (?:-|\S{1,200}\.py)|accelerate launch"
    r"|(?:llamafactory-cli|axolotl) train|swift (?:sft|rlhf|pt) )"
)
_STARTED = "***** Running training"
_FINISHED = re.compile(
    r"Training (?:[Cc]ompleted?|[Ff]inished)\b|Finished [Tt]raining(?! (?:epoch|step))|\*{5} train metrics"
    r"|`Trainer\.fit` stopped: `max_"
)
_PART_FINISHED = re.compile(
    r"(?i)\bepoch\W{0,3}\d{1,9}\W{1,5}(?:training|finished)"
    r"|(?:completed?|finished|training) (?:for|of) (?:epoch|step)\b"
)
_RECAP = re.compile(r"wandb:|\s*train_loss\s+=|.{0,200}\b(?:[Ff]inal|[Aa]verage|[Mm]ean)\b")
_TRAINING = re.compile(r"(?i)trainable param|\bepoch\W{0,3}\d|saving model checkpoint")
_ALARM = re.compile(r"Error|Exception|ERROR|Killed|Traceback")
_MILESTONE = sieve([_OVERFLOW, _LAUNCH, _FINISHED, _TRAINING, re.compile(re.escape(_STARTED))])
# A script that counts its steps anew again and again reads as one run after another, without end.
_MOST_RUNS = 1000
_NO_TRAINING = RunDiagnosis(
    "unknown",
    "The text shows no error, and no sign of training.",
    "Pass the run's whole output, standard error included, as UTF-8 text.",
)


@dataclass(frozen=True)
class Diagnosis(RunDiagnosis):
    """The first failure's verdict, or the last run's if none failed.

    Its `error` is the last failure, for a caller that knows that the program has failed.
    """

    runs: tuple[RunDiagnosis, ...] = ()

    def public(self) -> dict[str, Any]:
        return super().public() | {"runs": tuple(run.public() for run in self.runs)}

    def __str__(self) -> str:
        lines = [f"mode:     {self.mode}", f"evidence: {self.evidence}", f"remedy:   {self.remedy}"]
        if len(self.runs) > 1:
            lines.append(f"\nThe log holds {len(self.runs)} runs.")
            for number, run in enumerate(self.runs, 1):
                lines.append(f"run {number}: {run.mode}. {run.evidence}")
                if run.mode != "none" and run.remedy != self.remedy:
                    lines.append(f"  {run.remedy}")
        return "\n".join(lines)


class _Log:
    def __init__(self, settings: Settings) -> None:
        self._known = settings
        self._reader = LossLineReader()
        self._positions = PositionReader()
        self._run = Run(Settings().over(settings))
        self._diagnoses: list[RunDiagnosis] = []
        self._previous: LossLine | None = None
        self._relaunched = False
        self._training = False

    def add(self, number: int, line: str) -> None:
        entry = self._reader.add(line)
        if entry:
            self._add_entry(number, entry, line)
        else:
            self._positions.add_text(line)
        # Nearly all of a long log is entries and bars, and the signatures are the slow part.
        if (entry or is_bar(line)) and not _ALARM.search(line):
            self._training |= line.lstrip()[:1].isdigit() or bool(_TRAINING.search(line))
        elif not _MILESTONE.search(line.lower()) and not self._relaunched:
            self._run.add_text(line)
        elif overflow := _OVERFLOW.search(line):
            self._training = True
            self._run.curve.add_overflow(float(overflow[1]))
        elif _FINISHED.search(line) and not _PART_FINISHED.search(line):
            self._finish()
        else:
            self._add_text(line)

    def _add_text(self, line: str) -> None:
        self._training = self._training or _STARTED in line or bool(_TRAINING.search(line))
        # A command may be quoted below the error that it gave, so it takes more output to make it a run.
        if self._run.under_way and (_STARTED in line or (self._relaunched and _ALARM.search(line))):
            self._next_run()
        self._relaunched = self._relaunched or (self._run.under_way and bool(_LAUNCH.match(line)))
        self._run.add_text(line)

    def _add_entry(self, number: int, entry: LossLine, line: str) -> None:
        self._training = True
        position = self._positions.of(entry, line)
        # Compared as text, because NaN is not equal to itself.
        if (entry.bar or entry.step is not None) and repr(entry) == repr(self._previous):
            return
        self._previous = entry
        if entry.summary:
            self._finish()
        elif self._run.finished and _RECAP.match(line):
            entry = replace(entry, summary=True)
        elif entry.loss is not None and (self._relaunched or self._run.excludes(position)):
            self._next_run()
        if line.lstrip().startswith("{'loss': ") and "'learning_rate'" in line:
            self._run.settings.facts.add("Trainer")
        self._run.settings.add_entry(line)
        self._run.add_entry(number, entry, position)

    def _finish(self) -> None:
        self._training = True
        if self._relaunched or (not self._run.finished and self._run.excludes(Position())):
            self._next_run()
        self._run.finish()

    def _next_run(self) -> None:
        diagnosis = self._run.diagnosis()
        if len(self._diagnoses) < _MOST_RUNS:
            self._diagnoses.append(diagnosis)
        elif diagnosis.error:  # Beyond the limit, only the first failure and the latest are kept.
            self._diagnoses[_MOST_RUNS + 1 :] = [diagnosis]
        self._run = Run(self._run.later_settings.over(self._known))
        self._relaunched = False

    def diagnoses(self) -> tuple[RunDiagnosis, ...]:
        self._run.settings = self._run.settings.over(self._run.later_settings)
        last = self._run.diagnosis()
        return (*self._diagnoses, last if last.error or self._training else _NO_TRAINING)


def diagnose(stream: TextIO, known: Settings | None = None) -> Diagnosis:
    """Diagnose each run in a log. `known` are settings that the log may not state."""
    log = _Log(known or Settings())
    for number, line in read_lines(stream):
        log.add(number, line)
    runs = log.diagnoses()
    failed = [run for run in runs if run.error]
    if not failed:
        return Diagnosis(runs[-1].mode, runs[-1].evidence, runs[-1].remedy, runs=runs)
    return Diagnosis(failed[0].mode, failed[0].evidence, failed[0].remedy, error=failed[-1].error, runs=runs)


def diagnose_file(log: str | Path) -> Diagnosis:
    """Diagnose this file, or standard input for `-`."""
    is_piped = log == "-"
    try:
        # A killed process leaves half a character behind, and that must not hide the rest.
        # Only \n ends a line, so that progress bars do not shift the line numbers in the evidence.
        with open(
            0 if is_piped else log, encoding="utf-8-sig", errors="replace", newline="\n", closefd=not is_piped
        ) as file:
            return diagnose(file)
    except OSError as error:
        name = "standard input" if is_piped else log
        raise InputError(f"cannot read {name}: {error.strerror}; name a log file") from error
