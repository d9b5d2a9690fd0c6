"""Sizes, durations and counts, as specs and messages write them."""

import math
import re

GIB = 2**30
_BYTES = {"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*")


def _total(text: str, units: dict[str, float] | dict[str, int]) -> float:
    """Return the sum of the amounts in text such as `1h30m`; 0 if it is anything else."""
    text = text.lower()
    if len(text) > 40 or _AMOUNT.sub("", text):
        return 0
    amounts = _AMOUNT.findall(text)
    if any(unit not in units for _, unit in amounts):
        return 0
    return sum(float(number) * units[unit] for number, unit in amounts)


def parse_bytes(text: str) -> int:
    size = int(_total(text, _BYTES))
    if not size:
        raise ValueError(f"{text!r} is not a size; write one such as 16GiB or 800MB")
    return size


def parse_seconds(value: str | float) -> float:
    seconds = _total(value, _SECONDS) if isinstance(value, str) else value
    if not 0 < seconds < math.inf:
        raise ValueError(f"{value!r} is not a duration; write one such as 90s, 20m or 1h30m")
    return float(seconds)


def format_bytes(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:.2f} GiB"
    return f"{size / 2**20:.1f} MiB"


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
