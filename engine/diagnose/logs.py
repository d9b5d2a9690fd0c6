"""Names the first cause of failure in anyone's training log."""

import re
from dataclasses import dataclass, replace
from typing import Literal, TextIO

from engine.diagnose.log_curves import LoggedRun
from engine.diagnose.loss_lines import LossLine, LossLineReader, is_bar
from engine.failures.allocations import Shapes, explain_logits
from engine.failures.lines import read_lines
from engine.failures.modes import OUT_OF_MEMORY, Finding, Mode
from engine.failures.remedies import LOGITS_REMEDY, remedy_for
from engine.failures.signatures import ErrorWatch

# Other ranks may log once more while one is dying.
_ENTRIES_TO_RECOVER = 2
_OVERFLOW = re.compile(
    r"(?i)overflow.{0,120}(?:reducing to|loss scale to:?) (\d{1,20}(?:\.\d{1,40})?(?:e[-+]?\d{1,3})?)"
)
_STARTED = "***** Running training"
_FINISHED = re.compile(r"Training (?:completed|complete|finished)\b|\*{5} train metrics")
_TRAINING = re.compile(r"(?i)trainable param|\bepoch\W{0,3}\d|saving model checkpoint")
_NO_LABELS = re.compile(r"will be ignored in loss calculation|[Aa]ll (?:the )?labels .{0,40}-100")
_ALARM = re.compile(r"Error|Exception|ERROR|Killed|Traceback")
_NO_TRAINING = Finding(
    "unknown",
    "The text shows no error, and no sign of training.",
    "Pass the run's whole output, standard error included, as UTF-8 text.",
)


@dataclass(frozen=True)
class Diagnosis:
    mode: Mode | Literal["none"]
    evidence: str
    remedy: str


class _Log:
    """What is known so far. Its size does not grow with the log's."""

    def __init__(self) -> None:
        self._reader = LossLineReader()
        self._errors = ErrorWatch()
        self._run = LoggedRun()
        self._shapes = Shapes()
        self._earlier_run: Finding | None = None
        self._before_error: Finding | None = None
        self._previous: LossLine | None = None
        self._entries_since_error = 0
        self._training = False
        self._no_labels = False
        self.last_loss: float | None = None

    def add(self, number: int, line: str) -> None:
        entry = self._reader.add(line)
        if entry:
            self._add_entry(number, entry)
        # Nearly all of a long log is entries and bars, and the signatures are the slow part.
        if (entry or is_bar(line)) and not _ALARM.search(line):
            self._training |= line.lstrip()[:1].isdigit() or bool(_TRAINING.search(line))
            return
        if overflow := _OVERFLOW.search(line):
            self._training = True
            self._run.add_overflow(float(overflow[1]))
        elif _STARTED in line:
            self._end_run()
        elif _FINISHED.search(line):
            self._training = True
            self._errors.clear()
        else:
            self._training = self._training or bool(_TRAINING.search(line))
            self._add_text(line)

    def _add_text(self, line: str) -> None:
        earlier = self._errors.finding
        if earlier is None:
            self._shapes.add(line)
        self._no_labels = self._no_labels or bool(_NO_LABELS.search(line))
        self._errors.add(line)
        if self._errors.finding is not earlier:
            self._entries_since_error = 0
            if earlier is None:
                self._before_error = self._run.failure()

    def _add_entry(self, number: int, entry: LossLine) -> None:
        self._training = True
        # Compared as text, because NaN is not equal to itself.
        if (entry.bar or entry.step is not None) and repr(entry) == repr(self._previous):
            return
        self._previous = entry
        self._run.add(entry, number)
        if entry.summary:
            self._errors.clear()
            self._end_run()
        elif entry.loss is not None:
            self.last_loss = entry.loss
            self._entries_since_error += 1
            if self._entries_since_error >= _ENTRIES_TO_RECOVER:
                self._errors.clear()

    def _end_run(self) -> None:
        """The next run's first loss is no rise from this one's last."""
        self._training = True
        self._earlier_run = self._earlier_run or self._run.failure() or self._run.suspicion()
        self._run = LoggedRun()

    def first_cause(self) -> Finding | None:
        finding = self._earlier_run or self._last_run()
        if finding and self._no_labels and finding.mode in ("loss_collapse", "no_gradient"):
            return Finding("bad_data", f"{finding.evidence} The log warns of examples with no labelled tokens.")
        return finding

    def _last_run(self) -> Finding | None:
        error = self._errors.finding
        if error and error.mode != "unknown":
            if self._before_error and self._before_error.mode != error.mode:
                return self._before_error
            return self._explained(error)
        curve = self._run.failure() or self._run.suspicion()
        return curve or error or (None if self._training else _NO_TRAINING)

    def _explained(self, error: Finding) -> Finding:
        if error.mode in OUT_OF_MEMORY and (
            logits := explain_logits(error.evidence, self._errors.frames, self._shapes)
        ):
            return replace(error, evidence=f"{error.evidence} {logits}", remedy=LOGITS_REMEDY)
        return error


def diagnose(stream: TextIO) -> Diagnosis:
    log = _Log()
    for number, line in read_lines(stream):
        log.add(number, line)
    if finding := log.first_cause():
        return Diagnosis(finding.mode, finding.evidence, remedy_for(finding, None))
    loss = "The log has no losses to check." if log.last_loss is None else f"The last loss is {log.last_loss:g}."
    return Diagnosis("none", f"No lasting failure. {loss}", "Nothing to change.")
