"""The value of a constant in LaTeX, such as `2\\sqrt{3}`, which math-verify parses.

Its own time limits are signals, which work only on the main thread, and would make a score depend on the machine's
load. So the work is bounded instead: a constant is short and shallow, and is never worked out exactly when it is huge.
"""

import logging
import math
import threading
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any

_LONGEST = 80
_DEEPEST = 4
_MOST_BITS = 4096
# The parser's caches are shared by all threads.
_parsing = threading.Lock()


@lru_cache(maxsize=4096)
def value_of(latex: str) -> Fraction | float | None:
    """Return a fraction if it is plainly rational, a float if it is another real number, and otherwise None."""
    depths = accumulate((character in "({") - (character in ")}") for character in latex)
    if len(latex) > _LONGEST or max(depths, default=0) > _DEEPEST:
        return None
    import math_verify  # lazily, since it imports sympy

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that it has no time limit
    with _parsing:
        found = math_verify.parse(
            f"${latex}$", [math_verify.LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None
        )
    try:
        value = _evaluate(found[0]) if found else None
    except (ArithmeticError, ValueError):
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _evaluate(node: Any) -> Fraction | float:
    """Work out a sympy expression. Sympy itself would never finish `9^{9^{9^9}}`."""
    if getattr(node, "is_Number", False) or getattr(node, "is_Rational", False):
        return Fraction(str(node))
    if getattr(node, "is_NumberSymbol", False):
        return float(node)
    if getattr(node, "is_Add", False):
        return sum(map(_evaluate, node.args))
    if getattr(node, "is_Mul", False):
        return math.prod(map(_evaluate, node.args))
    if getattr(node, "is_Pow", False):
        return _power(*map(_evaluate, node.args))
    raise ValueError("not a real constant")


def _power(base: Fraction | float, exponent: Fraction | float) -> Fraction | float:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        if abs(exponent) * max(base.numerator.bit_length(), base.denominator.bit_length()) > _MOST_BITS:
            raise OverflowError
        return base ** int(exponent)
    return math.pow(base, exponent)
