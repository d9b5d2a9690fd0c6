"""One run in a log: its errors, its curve and its settings, and which of them came first."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from engine.failures.logs.curves import LoggedRun
from engine.failures.logs.libraries import guess_from_library
from engine.failures.logs.loss_lines import LossLine
from engine.failures.logs.memory import explain
from engine.failures.logs.settings import Settings
from engine.failures.modes import OUT_OF_MEMORY, Finding, Mode
from engine.failures.remedies import advise
from engine.failures.signatures import ErrorWatch, raising_library

_STEP = re.compile(r"\W{0,9}(?:global[_ ])?(?:step|iter(?:ation)?)\W{1,4}(\d{1,12})\b", re.IGNORECASE)
_EPOCH = re.compile(r"(?<![\w/-])epoch\W{1,4}(\d{1,9}(?:\.\d{1,20})?)", re.IGNORECASE)
_EVALUATION = re.compile(r"\b(?:eval|val|test)(?:id|idation|idating|uation|uating|ing)?\b(?!.loss)", re.IGNORECASE)


@dataclass(frozen=True)
class Position:
    epoch: float | None = None
    step: float | None = None
    bar: float | None = None

    def since(self, earlier: "Position", by_bar: bool = False) -> float | None:
        """Return how far this is ahead of `earlier`. The epoch decides first, since many scripts restart steps."""
        pairs = [(self.epoch, earlier.epoch), (self.step, earlier.step)]
        if by_bar:
            pairs.append((self.bar, earlier.bar))
        gaps = [now - then for now, then in pairs if now is not None and then is not None]
        return next(filter(None, gaps), 0.0) if gaps else None


class PositionReader:
    """Remembers the latest step and epoch, which scripts often print on a line before the loss."""

    def __init__(self) -> None:
        self._epoch: float | None = None
        self._step: float | None = None

    def add_text(self, line: str) -> None:
        if "epoch" in line.lower() and (epoch := _EPOCH.search(line)):
            self._epoch = float(epoch[1])
        step = _STEP.match(line)
        if step:
            self._step = float(step[1])

    def of(self, entry: LossLine, line: str) -> Position:
        self.add_text(line)
        step = self._step
        self._step = None
        if _EVALUATION.search(line):  # An evaluation counts its own batches.
            return Position()
        return Position(
            self._epoch if entry.epoch is None else entry.epoch,
            step if entry.step is None else entry.step,
            float(entry.bar.partition("/")[0]) if entry.bar else None,
        )


class Progress:
    """One run's first and latest positions."""

    def __init__(self) -> None:
        self._first = self._latest = Position()

    def add(self, position: Position) -> None:
        if position != Position():
            self._first = position if self._first == Position() else self._first
            self._latest = position

    def starts_again(self, position: Position, after_error: bool) -> bool:
        """Return whether this position begins a new run.

        Ranks log out of order and bars restart each epoch, so without an error only a return to the start counts.
        """
        ahead = position.since(self._latest, after_error)
        from_start = position.since(self._first, after_error)
        if ahead is None or from_start is None:
            return False
        if after_error:
            return ahead < 0 or from_start <= 0
        return ahead < 0 and from_start <= 0


# Other ranks may log once more while one is dying.
_ENTRIES_TO_RECOVER = 2
_DEATH = re.compile(
    r"\bKilled\b|core dumped|Segmentation fault|\bSIG(?:KILL|SEGV|BUS)\b|(?:return |exit)code\W{1,5}-\d"
    r"|Watchdog caught|DUE TO TIME LIMIT|\bTerminated\b|death signal"
)
_NO_LABELS = re.compile(r"will be ignored in loss calculation|[Aa]ll (?:the )?labels .{0,40}-100")


@dataclass(frozen=True)
class RunDiagnosis:
    mode: Mode | Literal["none"]
    evidence: str
    remedy: str
    error: Finding | None = None
    """The failure, for a caller that acts on it. None if the log shows none, even where the mode is `unknown`."""

    def public(self) -> dict[str, Any]:
        """Return it as `diagnose --json` prints it."""
        return {"mode": self.mode, "evidence": self.evidence, "remedy": self.remedy}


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
        """Whether the run has shown an error that ends a process."""
        return self._errors.uncaught or bool(self._errors.finding and _DEATH.search(self._errors.message))

    @property
    def under_way(self) -> bool:
        return self._has_entries or self.finished or self.dead

    def excludes(self, position: Position) -> bool:
        """Return whether a loss at this position belongs to another run."""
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
                self._before_error = self._curve_failure_so_far()

    def _curve_failure_so_far(self) -> Finding | None:
        self._note_loss_scaler()
        finding = self.curve.failure() or (self.curve.suspicion() if self.finished else None)
        # An optimizer allocates its state at the first step that is not skipped, and often fails there.
        if finding and finding.mode == "no_gradient" and self.curve.may_be_settling and not self._no_labels:
            return None
        return finding

    def _note_loss_scaler(self) -> None:
        facts = self.settings.facts
        self.curve.scales_loss |= "deepspeed" in facts and ("fp16" in facts or "bf16" not in facts)

    def add_entry(self, number: int, entry: LossLine, position: Position) -> None:
        self.curve.add(entry, number)
        if entry.summary or entry.loss is None:
            return
        self._has_entries = True
        self._last_loss = entry.loss
        self._progress.add(position)
        self._entries_since_error += 1
        if self._entries_since_error >= _ENTRIES_TO_RECOVER:
            self._errors.clear()

    def finish(self) -> None:
        if not self.finished:
            self._errors.clear()
        self.finished = True
        self.curve.finish()

    def diagnosis(self) -> RunDiagnosis:
        self._note_loss_scaler()
        cause = self._first_cause()
        was_stopped = self._errors.is_only_a_signal or bool(cause and "KeyboardInterrupt" in cause.evidence)
        hint = self.curve.hint() if was_stopped or not cause else None
        finding = hint or cause
        if not finding:
            return self._without_failure()
        is_unknown = finding.mode == "unknown"
        if is_unknown:
            finding = guess_from_library(finding, self._errors.frames, self._errors.while_importing) or finding
        explanation = None
        if finding.mode in OUT_OF_MEMORY:
            explanation = explain(
                self._errors.message, self._errors.frames, self.settings, finding.mode == "oom_device"
            )
        evidence = f"{finding.evidence} {explanation.text}" if explanation else finding.evidence
        if is_unknown:
            evidence = " ".join([evidence, *self._circumstances()])
        remedy = advise(finding, self.settings, explanation)
        # A live trial takes no guess: a broken installation stops a whole sweep, and an exit status outweighs a hint.
        is_guess = hint or (is_unknown and finding.mode == "environment")
        error = Finding("unknown" if is_guess else finding.mode, evidence, remedy)
        return RunDiagnosis(finding.mode, evidence, remedy, error)

    def _without_failure(self) -> RunDiagnosis:
        """Call the run healthy only if it finished or its curve is sound."""
        if self._last_loss is None:
            loss = "The log has no losses to check."
        else:
            loss = f"The last loss is {self._last_loss:g}."
        if self.curve.is_sound(self.finished):
            remedy = "Nothing to change."
            if not self.finished:
                remedy = "Nothing to change so far. The log does not show that the run finished."
            return RunDiagnosis("none", f"No lasting failure. {loss}", remedy)
        if self.finished:
            return RunDiagnosis(
                "unknown",
                f"The log does not show that the run was healthy: it finished, but its loss rose. {loss}",
                "Compare the evaluation loss with the base model's before you use the result.",
            )
        return RunDiagnosis(
            "unknown",
            f"The log does not show whether the run is healthy: it has no error, no end and no sound curve. {loss}",
            "Pass the run's whole output, standard error included, once it has logged more losses. If it hangs, "
            "`py-spy dump` shows where. If it is gone, `dmesg` or the scheduler's report says what ended it.",
        )

    def _circumstances(self) -> Iterator[str]:
        """Yield what a search for an unknown error, or a report of it, needs."""
        library = raising_library(self._errors.frames)
        if library:
            yield f"(Raised in {library}.)"
        if self.settings.versions:
            yield f"(Versions: {', '.join(f'{name} {version}' for name, version in self.settings.versions.items())}.)"

    def _first_cause(self) -> Finding | None:
        error = self._errors.finding
        if error and error.mode != "unknown" and not self._errors.is_only_a_signal:
            if self._before_error and self._before_error.mode != error.mode:
                finding = self._before_error
            else:
                finding = error
            return self._with_labels(finding)
        curve = self.curve.failure() or self.curve.suspicion()
        return self._with_labels(curve) if curve else error

    def _with_labels(self, finding: Finding) -> Finding:
        if self._no_labels and finding.mode in ("loss_collapse", "no_gradient"):
            evidence = f"{finding.evidence} The log warns of examples with no labelled tokens."
            return replace(finding, mode="bad_data", evidence=evidence)
        return finding
