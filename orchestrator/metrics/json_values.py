"""Parsing an answer as JSON, and comparing JSON values."""

import json
import re
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

NOT_JSON = object()
_FENCE = re.compile(r"```[\w-]*\s*(.*?)\s*```", re.DOTALL)
_DEEPEST = 100


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def parse_json(text: str) -> Any:
    """Return the value, or `NOT_JSON`. Numbers are exact, so that 1 equals 1.0 and no digit is lost."""
    fenced = _FENCE.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text, parse_float=Decimal, parse_constant=_refuse_constant)
    except (ValueError, ArithmeticError, RecursionError):
        return NOT_JSON
    return NOT_JSON if is_too_deep(value) else value


def is_too_deep(value: Any, depth: int = _DEEPEST) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not depth or any(is_too_deep(item, depth - 1) for item in items)


def comparable(value: Any) -> Hashable:
    """Return what is equal for equal JSON. In Python alone, true would equal 1."""
    if isinstance(value, dict):
        return "object", frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", tuple(map(comparable, value))
    return isinstance(value, bool), value
