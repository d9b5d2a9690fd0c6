"""Reading the files that a running program writes, in flat memory however large they grow."""

import json
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BLOCK_BYTES = 2**18
_LONGEST_LINE_BYTES = 2**16
_COMPARED_BYTES = 2**12
# Output is kept whole unless it comes faster than this for long. Then its latest part is kept.
_KEPT_BYTES_PER_SECOND = 20_000
_KEPT_BURST_BYTES = 2**20
_MOST_BYTES_A_CALL = 2**23
_LOSS_WITH_VALUE = re.compile(rb"loss[^\w\n]{1,25}(?:\d|nan|inf|tensor|np\.|is )")


def _lines_of(block: bytes) -> list[str]:
    return [line for line in block.decode(errors="replace").split("\n") if line.strip()]


class Tail:
    """Reads the lines of a file as it grows. A carriage return ends one too, as in a progress bar."""

    def __init__(self, path: Path, longest_line: float = _LONGEST_LINE_BYTES) -> None:
        self._path = path
        self._longest_line = longest_line
        self._offset = 0
        self._rest = b""

    def _read(self) -> bytes:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            return file.read(_BLOCK_BYTES)
        return b""

    def blocks(self, is_last: bool) -> Iterator[bytes]:
        """Yield what is new, in blocks of whole lines."""
        while content := self._read():
            self._offset += len(content)
            text = self._rest + content.replace(b"\r", b"\n")
            end = text.rfind(b"\n") + 1
            if len(text) - end > self._longest_line:
                self._rest = b""
                yield text + b"\n"
            else:
                self._rest = text[end:]
                yield text[:end]
        if is_last and self._rest:
            rest = self._rest
            self._rest = b""
            yield rest + b"\n"

    def lines(self, is_last: bool) -> Iterator[str]:
        for block in self.blocks(is_last):
            yield from _lines_of(block)


class MetricsTail(Tail):
    """Reads a file of JSON lines, which the program may also write anew, with or without its earlier lines."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._ending = b""
        """The last bytes that were read. They stay in their place for as long as the file is only appended to."""
        self._seen: set[int] = set()
        self._is_rewritten = False
        self._last_read = self._last_given = ""

    def _read(self) -> bytes:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._ending))
            if file.read(len(self._ending)) != self._ending:
                self._is_rewritten = True
                self._offset = 0
                self._ending = self._rest = b""
                file.seek(0)
            content = file.read(_BLOCK_BYTES)
            self._ending = (self._ending + content)[-_COMPARED_BYTES:]
            return content
        return b""

    def _all_lines(self, is_last: bool) -> Iterator[str]:
        yield from super().lines(is_last)
        with suppress(ValueError, RecursionError):  # `json.dump` ends no line
            if isinstance(json.loads(self._rest), dict):
                yield from super().lines(is_last=True)

    def lines(self, is_last: bool) -> Iterator[str]:
        for line in self._all_lines(is_last):
            self._last_read = line
            if not (self._is_rewritten and hash(line) in self._seen):
                self._seen.add(hash(line))
                self._last_given = line
                yield line
        if is_last and self._last_read != self._last_given:  # the file ends with a value that it had before
            self._last_given = self._last_read
            yield self._last_read


class PrintedOutput:
    """What the program prints. What is kept of it goes to this worker's own output, and to the file `kept`."""

    def __init__(self, path: Path) -> None:
        self.kept = path.with_suffix(".kept")
        self.kept.touch()
        self.last_line = ""
        self.has_grown = False
        """The last call of `lines` found something."""
        self.is_behind = False
        """The last call of `lines` left something for the next."""
        self._tail = Tail(path)
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._left_out_bytes = 0
        self._allowance = float(_KEPT_BURST_BYTES)
        self._read_at = time.monotonic()

    def lines(self, is_last: bool) -> list[str]:
        """Return the new lines. Of a flood, return only those that may state a loss."""
        now = time.monotonic()
        self._allowance = min(_KEPT_BURST_BYTES, self._allowance + (now - self._read_at) * _KEPT_BYTES_PER_SECOND)
        self._read_at = now
        lines = []
        size = 0
        for block in self._tail.blocks(is_last):
            is_flood = bool(self._waiting) or len(block) > self._allowance
            self._hold(block)
            if is_flood:
                lines += _loss_lines(block)
            else:
                lines += _lines_of(block)
                self.flush()
            size += len(block)
            if size >= _MOST_BYTES_A_CALL:
                break
        self.has_grown = size > 0
        self.is_behind = size >= _MOST_BYTES_A_CALL
        if self._waiting_bytes <= self._allowance:
            self.flush()
        return lines

    def _hold(self, block: bytes) -> None:
        self._waiting.append(block)
        self._waiting_bytes += len(block)
        while self._waiting_bytes > _KEPT_BURST_BYTES:
            dropped = len(self._waiting.popleft())
            self._waiting_bytes -= dropped
            self._left_out_bytes += dropped

    def flush(self) -> None:
        """Keep what has been held back."""
        lines = _lines_of(b"".join(self._waiting))
        if self._left_out_bytes:
            lines.insert(0, f"finesweep: {self._left_out_bytes:,} bytes of output are left out here")
        self._allowance = max(0, self._allowance - self._waiting_bytes)
        self._waiting.clear()
        self._waiting_bytes = self._left_out_bytes = 0
        if lines:
            self.last_line = lines[-1]
            text = "\n".join(lines)
            print(text)
            with self.kept.open("a", encoding="utf-8") as file:
                print(text, file=file)


def _loss_lines(block: bytes) -> list[str]:
    starts = {block.rfind(b"\n", 0, found.start()) + 1 for found in _LOSS_WITH_VALUE.finditer(block.lower())}
    return [block[start : block.find(b"\n", start)].decode(errors="replace") for start in sorted(starts)]
