"""One run in a log: its errors, its curve and its settings, and which of them came first."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from engine.diagnose.advice import advise
from engine.diagnose.log_curves import LoggedRun
from engine.diagnose.loss_lines import LossLine
from engine.diagnose.memory import explain
from engine.diagnose.progress import Position, Progress
from engine.diagnose.settings import Settings
from engine.failures.modes import OUT_OF_MEMORY, Finding, Mode
from engine.failures.signatures import ErrorWatch

# Other ranks may log once more while one is dying.
_ENTRIES_TO_RECOVER = 2
_DEATH = re.compile(
    r"\bKilled\b|core dumped|Segmentation fault|\bSIG(?:KILL|SEGV|BUS)\b|(?:return |exit)code\W{1,5}-\d"
    r"|Watchdog caught|DUE TO TIME LIMIT"
)
_NO_LABELS = re.compile(r"will be ignored in loss calculation|[Aa]ll (?:the )?labels .{0,40}-100")


@dataclass(frozen=True)
class Verdict:
    mode: Mode | Literal["none"]
    evidence: str
    remedy: str


class Run:
    """What is known so far. Its size does not grow with the log's."""

    def __init__(self, settings: Settings) -> None:
        self.curve = LoggedRun()
        self.settings = settings
        self.later_settings = Settings()
        """Stated after it got under way: the next run's, or this one's if none follows."""
        self.finished = False
        self._errors = ErrorWatch(guesses=True)
        self._progress = Progress()
        self._before_error: Finding | None = None
        self._entries_since_error = 0
        self._no_labels = False
        self._last_loss: float | None = None
        self._has_entries = False

    @property
    def dead(self) -> bool:
        """It showed an error that ends a process."""
        return self._errors.uncaught or bool(self._errors.finding and _DEATH.search(self._errors.message))

    @property
    def under_way(self) -> bool:
        return self._has_entries or self.finished or self.dead

    def excludes(self, position: Position) -> bool:
        """Whether a loss at this position belongs to another run."""
        if self.finished or (self.dead and not self._has_entries):
            return True
        return self._progress.starts_again(position, self.dead)

    def add_text(self, line: str) -> None:
        earlier = self._errors.finding
        self._no_labels = self._no_labels or bool(_NO_LABELS.search(line))
        self._errors.add(line)
        own = not self.under_way or (self._errors.in_traceback and not self.dead)
        (self.settings if own else self.later_settings).add(line)
        if self._errors.finding is not earlier:
            self._entries_since_error = 0
            if earlier is None:
                self._before_error = self.curve.failure() or (self.curve.suspicion() if self.finished else None)

    def add_entry(self, number: int, entry: LossLine, position: Position) -> None:
        self.curve.add(entry, number)
        if entry.summary or entry.loss is None:
            return
        self._has_entries, self._last_loss = True, entry.loss
        self._progress.add(position)
        self._entries_since_error += 1
        if self._entries_since_error >= _ENTRIES_TO_RECOVER:
            self._errors.clear()

    def finish(self) -> None:
        if not self.finished:
            self._errors.clear()
        self.finished = True

    def verdict(self) -> Verdict:
        finding = self._first_cause()
        if not finding:
            last = self._last_loss
            loss = "The log has no losses to check." if last is None else f"The last loss is {last:g}."
            return Verdict("none", f"No lasting failure. {loss}", "Nothing to change.")
        explanation = None
        if finding.mode in OUT_OF_MEMORY:
            explanation = explain(
                self._errors.message, self._errors.frames, self.settings, finding.mode == "oom_device"
            )
        evidence = f"{finding.evidence} {explanation.text}" if explanation else finding.evidence
        return Verdict(finding.mode, evidence, advise(finding, self.settings, explanation))

    def _first_cause(self) -> Finding | None:
        error = self._errors.finding
        if error and error.mode != "unknown":
            finding = self._before_error if self._before_error and self._before_error.mode != error.mode else error
            return self._with_labels(finding)
        curve = self.curve.failure() or self.curve.suspicion()
        return self._with_labels(curve) if curve else error

    def _with_labels(self, finding: Finding) -> Finding:
        if self._no_labels and finding.mode in ("loss_collapse", "no_gradient"):
            evidence = f"{finding.evidence} The log warns of examples with no labelled tokens."
            return replace(finding, mode="bad_data", evidence=evidence)
        return finding
