"""Names the first error in an exception, a traceback or a log."""

import re
import signal
from collections import deque
from enum import IntEnum
from functools import cache

from engine.failures.lines import TITLE_ONLY, split_line
from engine.failures.messages import COLLECTIVE_ERROR, NETWORK_FAULT, SIGNATURES, UNREACHABLE
from engine.failures.modes import OUT_OF_MEMORY, Finding
from engine.failures.sieve import sieve

_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\]+(\w{1,60})")
# These trainers are usually run from a clone.
_CLONED = re.compile(r"(?:src|ms-swift)[/\\]+(axolotl|llamafactory|llmtuner|swift)[/\\]")
_ABSENT_MODULE = re.compile(r"No module named '?(\w{1,60})(\.\w)?")
_PROVIDER = re.compile(
    r"cannot import name '\w+' from (?:partially initialized module )?'(\w+)|module '(\w+)\S* has no"
)
_COMPILED = re.compile(r"(\w{1,60})(?:\.[\w-]{1,60})?\.(?:so|pyd)\b[.\d]{0,20}: undefined symbol")


def raising_code(frames: str) -> str:
    """Return the innermost frame from its library's folder on, or nothing if it lies in no library."""
    innermost = next((line for line in reversed(frames.splitlines()) if _FRAME.match(line)), "")
    found = _INSTALLED.search(innermost) or _CLONED.search(innermost)
    return innermost[found.start(1) :] if found else ""


def raising_library(frames: str) -> str | None:
    """Return the library that the innermost frame lies in, if it lies in one."""
    return re.split(r"\W", raising_code(frames))[0] or None


def explain_libraries(message: str, frames: str) -> str:
    """Return what to change, or nothing if neither text names a library."""
    callers = _INSTALLED.findall(frames)
    compiled = _COMPILED.search(message)
    if compiled:
        name = next(iter(_INSTALLED.findall(message) or callers[-1:]), compiled[1])
        return (
            f"{name} was compiled against other versions of torch or CUDA than those installed. Reinstall it from a "
            "wheel made for these versions, or build it here (pip's --no-build-isolation --no-cache-dir)."
        )
    absent = _ABSENT_MODULE.search(message)
    if absent and not absent[2]:
        return (
            f"This Python has no {absent[1]}. Install the package that provides it with `python -m pip`, and check "
            "that the launcher belongs to the same environment."
        )
    found = absent or _PROVIDER.search(message)
    provider = next(filter(None, found.groups())) if found else None
    caller = next((name for name in reversed(callers) if name != provider), None)
    if provider and caller:
        odds = f"The installed {caller} and {provider} were not released for each other"
    elif provider:
        odds = f"The installed {provider} is not the version that the code was written for"
    elif caller:
        odds = f"The installed {caller} probably expects another version of a library that it uses"
    else:
        return ""
    return f"{odds}. Upgrade whichever is older, or install the versions that the project pins; `pip check` helps."


SIZE = r"(\d{1,18}(?:\.\d{1,6})?) ?(bytes|[KMGT]iB|[KMG]B)"
REQUEST = re.compile(rf"(?:to allocate|allocation of|invalid buffer size:) {SIZE}", re.IGNORECASE)
CAPACITY = re.compile(rf"(?:total capaci?ty of|max allowed:) {SIZE}|{SIZE} total capacity")
FREE = re.compile(rf"{SIZE} (?:is )?free")
_DETAILS = {"capacity": CAPACITY, "allowed": re.compile(rf"{SIZE} allowed"), "free": FREE}
_ALLOCATOR = re.compile(r"\w+(?: backend)? out of memory|DefaultCPUAllocator", re.IGNORECASE)


def describe_allocation(message: str) -> str | None:
    """Return the request and the capacity, without the paragraph of advice that surrounds them."""
    request = REQUEST.search(message)
    if not request:
        return None
    source = _ALLOCATOR.search(message)
    facts = [f"tried to allocate {request[1]} {request[2]}"]
    for name, pattern in _DETAILS.items():
        found = pattern.search(message)
        if found:
            facts.append(f"{' '.join(filter(None, found.groups()))} {name}")
    return f"{source[0] if source else 'Out of memory'}: {', '.join(facts)}."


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
    r"|terminating (?:due to|with) uncaught"
)
# torchrun's closing list also holds the ranks that it killed itself.
_EXIT_LIST = re.compile(r"(?:exitcode|traceback) *:")
_FAILED = re.compile(
    r"^(?:\S+: )?(?:(?:runtime )?error|fatal)\b|\[(?:error|fatal|critical)\]|\b(?:error|fatal|critical) [-|] "
)
_FRAME = re.compile(r'\s*(?:File [\\"]*\S.{0,300}(?:line |:)\d+|Cell In|<ipython-input|\S+\.py in |[│╭╰❱])')
_SOURCE = re.compile(r"\s+\S|-*> *\d+ |\d+ ")
_IMPORT_ERROR = re.compile(r"(?:Import|ModuleNotFound)Error")
_LIBRARY_FUNCTION = re.compile(r"(?:site|dist)-packages.{1,300}, in \w")
_PACKAGE_IMPORT = re.compile(r"(?:site|dist)-packages.{1,300}__init__\.py.{0,30} in <module>")
_INTRODUCES_CAUGHT = re.compile(r"exception in thread|\bwarn(?:ing)?\b.{0,300}(?:error|exception|failed|not available)")
_HARMLESS = ("Exception ignored", "--- Logging error ---")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


_TRACEBACK = ("Traceback (most recent call last)", "Traceback (innermost last)")


@cache
def _signature_sieve() -> re.Pattern[str]:
    return sieve(signature.pattern for signature in SIGNATURES)


@cache
def _line_sieve() -> re.Pattern[str]:
    """Return the sieve for all that a line outside a traceback can mean. It takes a tenth of a second to build."""
    markers = [re.compile(re.escape(marker)) for marker in (*_HARMLESS, *_CHAINED, *_TRACEBACK, TITLE_ONLY)]
    signs = [_FRAME, _EXCEPTION, _HANDLED, _INTRODUCES_CAUGHT, _ECHO, _FAILED, NETWORK_FAULT]
    return sieve([*markers, *signs, *(signature.pattern for signature in SIGNATURES)])


class _Rank(IntEnum):
    """How much an error says. The earliest of the highest rank is the cause."""

    NOTHING = 0
    SIGNAL = 1
    ECHO = 2
    WEAK = 3
    FIRM = 4


class ErrorWatch:
    """Reads lines in order, and keeps the error that came first rather than those that followed from it."""

    def __init__(self, guesses: bool = False) -> None:
        self._signatures = [signature for signature in SIGNATURES if guesses or not signature.guess]
        self.finding: Finding | None = None
        self.message = ""
        """The line that the finding was read from."""
        self.frames = ""
        """The innermost frames of the finding's traceback."""
        self.while_importing = False
        """The finding's traceback passes through the import of an installed package."""
        self._rank = _Rank.NOTHING
        self._importing = False
        self._network_fault = ""
        self._is_collective_error = False
        self._frames: deque[str] = deque(maxlen=4)
        self.in_traceback = False
        self._harmless = False
        self._outermost: str | None = None
        self._handled = False
        self._just_raised = False
        self.uncaught = False
        """A traceback has ended, with no sign that the program caught its exception."""

    @property
    def is_only_a_signal(self) -> bool:
        """The run was ended, and no error says why."""
        return self._rank == _Rank.SIGNAL

    def add(self, line: str) -> None:
        if not self.in_traceback and not _line_sieve().search(line.lower()):
            self._handled = self._just_raised = False
        elif any(marker in line for marker in _HARMLESS):
            self._harmless = True
        elif line == TITLE_ONLY:
            self._offer(Finding("oom_device", "OutOfMemoryError, whose message is cut off."), _Rank.ECHO)
        elif any(marker in line for marker in _CHAINED):
            if self.finding and self.finding.mode == "unknown":
                self._rank = _Rank.NOTHING  # The exception that wraps it may say more.
        elif any(marker in line for marker in _TRACEBACK):
            self.in_traceback = True
            self._frames.clear()
            self._outermost = ""
            self._importing = False
            self._handled = self._handled or bool(_WARNING.search(line))
            if not self._harmless:
                self._offer(Finding("unknown", "A traceback that ends before its message."), _Rank.NOTHING)
        elif _FRAME.match(line):
            self.in_traceback = True
            self._frames.append(line[:_EVIDENCE_CHARS])
            self._importing |= bool(_PACKAGE_IMPORT.search(line))
            if self._outermost == "":
                self._outermost = line
        elif self.in_traceback and _SOURCE.match(line) and not _EXCEPTION.match(line.lstrip()):
            # Quoted source holds the text of errors that were never raised.
            if line.strip("^~ "):
                self._frames.append(line[:_EVIDENCE_CHARS])
        else:
            self._read_message(line.strip())

    def clear(self) -> None:
        """Forget an error that the program survived."""
        self.finding = None
        self._rank = _Rank.NOTHING
        self.in_traceback = self._harmless = self._handled = self.uncaught = False
        self._outermost = None
        self._importing = self._is_collective_error = False
        self._network_fault = ""
        self._frames.clear()

    def _read_message(self, line: str) -> None:
        exception = _EXCEPTION.search(line)
        # An exception's name need not end in "Error".
        raised = bool(exception or (self.in_traceback and re.match(r"[\w.]*[A-Z]\w+: ", line)))
        lower = line.lower()
        # Python starts a traceback at the frame that caught it. For an uncaught one, that is the program's top.
        optional_import = bool(_IMPORT_ERROR.match(line) and _LIBRARY_FUNCTION.search(self._outermost or ""))
        goes_on = bool(_HANDLED.search(lower))
        if raised:
            ends_traceback = self.in_traceback
            self.in_traceback = False
            self._outermost = None
            if self._harmless:
                self._harmless = False
                return
            self.uncaught |= ends_traceback and not (self._handled or optional_import)
        elif goes_on and self._just_raised:
            self.uncaught = False
        if not self.in_traceback:
            self._handled = not raised and bool(goes_on or _INTRODUCES_CAUGHT.search(lower))
        self._just_raised = raised
        bare_exception = exception is not None and exception.start() == 0
        is_warning = not bare_exception and bool(goes_on or _WARNING.search(line))
        if not goes_on and NETWORK_FAULT.search(lower):
            self._network_fault = _quote(line, 0)
        self._match(line, raised=raised, is_warning=is_warning, optional_import=optional_import)
        if self._network_fault and self._is_collective_error and self.finding and self.finding.mode != "environment":
            evidence = self.finding.evidence
            if self._network_fault not in evidence:
                evidence = f"{evidence} Its cause: {self._network_fault}"
            self.finding = Finding("environment", evidence, UNREACHABLE)

    def _match(self, line: str, *, raised: bool, is_warning: bool, optional_import: bool) -> None:
        lower = line.lower()
        frames = "\n".join(self._frames)
        candidates = self._signatures if _signature_sieve().search(lower) else []
        for signature in candidates:
            if is_warning and not signature.signal:
                continue
            found = signature.pattern.search(lower)
            if found and signature.within.search(frames):
                evidence = _quote(line, found.start())
                if signature.mode in OUT_OF_MEMORY:
                    evidence = describe_allocation(line) or evidence
                remedy = signature.remedy
                rank = _Rank.WEAK if signature.weak else _Rank.FIRM
                if signature.signal and not raised:
                    rank = _Rank.SIGNAL
                if signature.mode == "environment":
                    remedy = remedy or explain_libraries(line, frames)
                    if optional_import:
                        rank = _Rank.ECHO
                self._offer(Finding(signature.mode, evidence, remedy), rank, line)
                return
        if is_warning:
            return
        if _ECHO.search(lower) or (not raised and _FAILED.search(lower)):
            self._offer(Finding("unknown", _quote(line, 0)), _Rank.ECHO)
        elif raised:
            # Level with a weak match: the timeouts and aborts that follow an unknown exception do not explain it.
            self._offer(Finding("unknown", _quote(line, 0)), _Rank.WEAK)

    def _offer(self, finding: Finding, rank: _Rank, message: str = "") -> None:
        # A rank that was killed explains the collective that failed on the others, whichever is printed first.
        explains = self._is_collective_error and finding.mode == "oom_host" and not _EXIT_LIST.match(message)
        if self.finding is None or rank > self._rank or explains:
            self.message = message
            self.finding, self._rank, self.frames = finding, rank, "\n".join(self._frames)
            self.while_importing = self._importing
            is_general = rank < _Rank.FIRM and finding.mode in ("crash", "unknown")
            self._is_collective_error = is_general and bool(COLLECTIVE_ERROR.search(finding.evidence.lower()))


def _quote(line: str, position: int) -> str:
    start = 0 if position < _EVIDENCE_CHARS // 2 else position - _EVIDENCE_CHARS // 4
    end = start + _EVIDENCE_CHARS
    return ("…" if start else "") + " ".join(line[start:end].split()) + ("…" if end < len(line) else "")


def match_error(text: str) -> Finding | None:
    """Return the first cause in `Type: message`, a traceback or the tail of a log.

    Return None if no signature knows it.
    """
    watch = ErrorWatch()
    for line in text.splitlines():
        for part in split_line(line):
            watch.add(part)
    if watch.finding and watch.finding.mode != "unknown":
        return watch.finding
    return None


def match_signal(number: int) -> Finding | None:
    """Return a crash, for the signals that mean one. SIGKILL and SIGTERM say nothing about their reason."""
    for name, meaning in _FATAL_SIGNALS.items():
        if getattr(signal, name, None) == number:
            return Finding("crash", f"The process died of {name}, {meaning}.")
    return None
