"""Files as lines of text, and running text as passages."""

import codecs
import gzip
import zlib
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import TypeVar

from engine.data.conversation import Conversation
from engine.data.readers.records import MAX_RECORD_CHARS
from engine.errors import InputError

Cells = TypeVar("Cells", bound=Sized)

PASSAGE_CHARS = 2000
_SHORTEST_PASSAGE = 500
_ENCODING_ADVICE = "Save it as UTF-8, or set data.encoding (--encoding) to its encoding: cp1252, gb18030, utf-16..."


def read_lines(path: Path, encoding: str, longest: int = MAX_RECORD_CHARS + 1) -> Iterator[str]:
    """Yield lines, with any line end as LF. One of more than `longest` characters comes in pieces."""
    number = 1
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=codec) as file:
            while line := file.readline(longest):
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: a NUL character is not text. {_ENCODING_ADVICE}")
                yield line
                number += line[-1] == "\n"
    except LookupError:
        raise InputError(f"data.encoding: {encoding!r} is not a text encoding. Try utf-8, cp1252 or gb18030.") from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # The decoder works a block ahead of the lines.
            number += error.object[: error.start].count(b"\n")
        raise InputError(f"{path}, line {number}: this is not {encoding} text. {_ENCODING_ADVICE}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None


def without_last_empty(rows: Iterable[tuple[str, Cells]]) -> Iterator[tuple[str, Cells]]:
    """Yield pairs of a place and its cells, without the empty lines that end the file. Those inside it are rows."""
    held = []
    for row in rows:
        held.append(row)
        if row[1]:
            yield from held
            held.clear()


def read_passages(path: Path, encoding: str) -> Iterator[Conversation]:
    """Cut running text into passages that join up to the whole file."""
    text = ""
    cut = False
    for line in read_lines(path, encoding, PASSAGE_CHARS):
        text += line
        while len(text) > PASSAGE_CHARS + _SHORTEST_PASSAGE:
            end = _passage_end(text)
            yield Conversation([{"role": "assistant", "content": text[:end]}], plain="passage")
            text = text[end:]
            cut = True
    if cut or text.strip():
        yield Conversation([{"role": "assistant", "content": text}], plain="document")


def _passage_end(text: str) -> int:
    for boundary in ("\n\n", "\n"):
        found = text.rfind(boundary, _SHORTEST_PASSAGE, PASSAGE_CHARS)
        if found >= 0:
            return found + len(boundary)
    return PASSAGE_CHARS
