"""Names the first error in an exception, a traceback or a log."""

import re
import signal
from collections import deque
from enum import IntEnum

from engine.failures.allocations import describe_allocation
from engine.failures.lines import split_line
from engine.failures.messages import SIGNATURES
from engine.failures.modes import OUT_OF_MEMORY, Finding

_EVIDENCE_CHARS = 400
_FATAL_SIGNALS = {
    "SIGSEGV": "a segmentation fault",
    "SIGBUS": "a bus error",
    "SIGABRT": "an abort in native code",
    "SIGILL": "an instruction that this CPU lacks",
    "SIGFPE": "an arithmetic fault in native code",
}

_EXCEPTION = re.compile(r"(?:^|[\s\]:])(?:[\w.]{0,120}(?:Error|Exception)(?::|$)|KeyboardInterrupt\b)")
_WARNING = re.compile(r"Warning\b|\bwarning[:\]]|\[warn|\bWARN(?:ING)?\b|(?:^|\[)W(?:\d{3,4})? |warnings\.warn")
_HANDLED = re.compile(
    r"\b(?:retrying|will retry|falling back|fall(?:s|ing)? back to|skipping (?:this |the )?(?:batch|step|sample|update)"
    r"|(?:reducing|halving|decreasing) (?:the )?batch|attempting to recover|if you (?:run|see|get|hit|encounter)"
    r"|to (?:avoid|prevent) (?:\w+ )?(?:oom|out.of.memory))"
)
# A launcher or a peer reporting that some other process died.
_ECHO = re.compile(
    r"childfailederror|calledprocesserror|process(?:exited|raised)exception|signalexception|brokenpipeerror|eoferror"
    r"|connection ?(?:reset|closed)|exited unexpectedly|abruptly died|exits with return code|failed \(exitcode"
    r"|communicator was aborted|ncclremoteerror|terminate called|error: caught \w+ in |kernel (?:has )?died"
)
_FAILED = re.compile(r"^(?:\S+: )?(?:error|fatal)\b|\[(?:error|fatal|critical)\]|\b(?:error|fatal|critical) [-|] ")
_FRAME = re.compile(r'\s*(?:File [\\"]*\S.{0,300}(?:line |:)\d+|Cell In|<ipython-input|\S+\.py in |[│╭╰❱])')
_SOURCE = re.compile(r"\s+\S|-*> *\d+ |\d+ ")
_HARMLESS = ("Exception ignored", "--- Logging error ---")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


class _Rank(IntEnum):
    """How much an error says. The earliest of the highest rank is the cause."""

    NOTHING = 0
    ECHO = 1
    WEAK = 2
    FIRM = 3


class ErrorWatch:
    """Reads lines in order, and keeps the error that came first rather than those that followed from it."""

    def __init__(self) -> None:
        self.finding: Finding | None = None
        self.frames = ""
        """The innermost frames of the finding's traceback."""
        self._rank = _Rank.NOTHING
        self._frames: deque[str] = deque(maxlen=4)
        self._in_traceback = False
        self._harmless = False

    def add(self, line: str) -> None:
        if any(marker in line for marker in _HARMLESS):
            self._harmless = True
        elif any(marker in line for marker in _CHAINED):
            if self.finding and self.finding.mode == "unknown":
                self._rank = _Rank.NOTHING  # The exception that wraps it may say more.
        elif "Traceback (most recent call last)" in line or "Traceback (innermost last)" in line:
            self._in_traceback = True
            self._frames.clear()
            if not self._harmless:
                self._offer(Finding("unknown", "A traceback that ends before its message."), _Rank.NOTHING)
        elif _FRAME.match(line):
            self._in_traceback = True
            self._frames.append(line[:_EVIDENCE_CHARS])
        elif self._in_traceback and _SOURCE.match(line) and not _EXCEPTION.match(line.lstrip()):
            # Quoted source holds the text of errors that were never raised.
            if line.strip("^~ "):
                self._frames.append(line[:_EVIDENCE_CHARS])
        else:
            self._read_message(line.strip())

    def clear(self) -> None:
        """Forgets an error that the program survived."""
        self.finding, self._rank = None, _Rank.NOTHING
        self._in_traceback = self._harmless = False
        self._frames.clear()

    def _read_message(self, line: str) -> None:
        exception = _EXCEPTION.search(line)
        # An exception's name need not end in "Error".
        raised = bool(exception or (self._in_traceback and re.match(r"[\w.]*[A-Z]\w+: ", line)))
        if raised:
            self._in_traceback = False
            if self._harmless:
                self._harmless = False
                return
        lower = line.lower()
        bare_exception = exception is not None and exception.start() == 0
        if not bare_exception and (_WARNING.search(line) or _HANDLED.search(lower)):
            return
        for signature in SIGNATURES:
            if found := signature.pattern.search(lower):
                evidence = _quote(line, found.start())
                if signature.mode in OUT_OF_MEMORY:
                    evidence = describe_allocation(line) or evidence
                finding = Finding(signature.mode, evidence, signature.remedy)
                self._offer(finding, _Rank.WEAK if signature.weak else _Rank.FIRM)
                return
        if _ECHO.search(lower) or (not raised and _FAILED.search(lower)):
            self._offer(Finding("unknown", _quote(line, 0)), _Rank.ECHO)
        elif raised:
            # Level with a weak match: the timeouts and aborts that follow an unknown exception do not explain it.
            self._offer(Finding("unknown", _quote(line, 0)), _Rank.WEAK)

    def _offer(self, finding: Finding, rank: _Rank) -> None:
        if self.finding is None or rank > self._rank:
            self.finding, self._rank, self.frames = finding, rank, "\n".join(self._frames)


def _quote(line: str, position: int) -> str:
    start = 0 if position < _EVIDENCE_CHARS // 2 else position - _EVIDENCE_CHARS // 4
    end = start + _EVIDENCE_CHARS
    return ("…" if start else "") + " ".join(line[start:end].split()) + ("…" if end < len(line) else "")


def match_error(text: str) -> Finding | None:
    """The first cause in `Type: message`, a traceback or the tail of a log. None if no signature knows it."""
    watch = ErrorWatch()
    for line in text.splitlines():
        for part in split_line(line):
            watch.add(part)
    return watch.finding if watch.finding and watch.finding.mode != "unknown" else None


def match_signal(number: int) -> Finding | None:
    """A crash, for the signals that mean one. SIGKILL and SIGTERM say nothing about their reason."""
    for name, meaning in _FATAL_SIGNALS.items():
        if getattr(signal, name, None) == number:
            return Finding("crash", f"The process died of {name}, {meaning}.")
    return None
