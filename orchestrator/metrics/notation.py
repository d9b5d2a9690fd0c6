"""Rewriting the LaTeX, Markdown and Unicode ways of writing numbers into the one that `numbers.py` reads."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

_SIGNS = str.maketrans(
    dict.fromkeys("−–—‐‑‒﹣－", "-")
    | dict.fromkeys("\xa0\u2009\u202f\t", " ")
    | dict.fromkeys("×·⋅", "*")
    | dict.fromkeys("÷⁄∕／", "/")
    | {"π": r"\pi ", "√": r"\sqrt", "∛": r"\sqrt[3]", "’": "'", "．": ".", "\r": ""}
    | dict(zip("０１２３４５６７８９", "0123456789", strict=True))
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_CURRENCY = r"[$€£¥₹]"
_IN_BRACES = r"\s*\{([^{}]*)\}"
_ARGUMENT = r" ?(\{[^{}]*\}|\d|\\pi)"
_ONE_LETTER_VARIABLE = r"(?<![A-Za-z])[abeinxyz]"
# Such as $2m, unless the dollar sign opens LaTeX, as in $2 m^2$.
_SHORT_AMOUNT = rf"(?i)({_CURRENCY}\d[\d.,]*) ?(k|mm?|b|t)\b(?![^$\n]*\$(?!\d))"
_SHORT_SCALES = {"k": "thousand", "m": "million", "mm": "million", "b": "billion", "t": "trillion"}
_UNITS_AND_THEIR_PARTS = (
    ("h|hrs?|hours?", "m|mins?|minutes?"),
    ("m|mins?|minutes?", "s|secs?|seconds?"),
    ("years?", "months?"),
    ("ft|foot|feet", "in|inch|inches"),
    ("lbs?|pounds?", "oz|ounces?"),
)


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, repeated = found.groups()
    rest = Fraction(int(repeated), (10 ** len(repeated) - 1) * 10 ** len(fixed))
    return str(Fraction(f"{whole or 0}.{fixed or 0}") + rest)


def _braced(found: re.Match[str]) -> str:
    return r"\frac" + "".join(f"{{{argument.strip('{}')}}}" for argument in found.groups())


_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    # The number of a heading, as in "#### Step 2" or "## 2. Add them"
    (
        r"(?im)^( *#+ +)\**(?:(?:step|part|case|method|note|example) \d+\b|\d+(?:\.\d+)*[.:)]\** +(?=\**[^\W\d]))",
        r"\1Step ",
    ),
    (r"(?i)\b((?:step|part|day|week|month|year) \d+:)", r"\1 "),  # which is no ratio
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}"),
    (r"[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKD", found[0]).replace("⁄", "/")),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\*\*|\\!|\\(?:left|right|displaystyle)(?![A-Za-z])|\^(?:\{\\circ\}|\\circ)", ""),
    (r"\\[,;: ]|\\q?quad|\\[()\[\]]", " "),
    (r"\{,\}", ","),
    (r"\\([$%])", r"\1"),
    (r"\\(?:times|cdot)(?![A-Za-z])|(?<=\d) ?x ?(?=\d)", "*"),
    (r"\\div(?![A-Za-z])", "/"),
    (rf"\\(?:text)?color{_IN_BRACES}", ""),
    # Twice, for one style inside another
    *[(rf"\\(?:math(?:bf|it|sf|bb|tt)|boldsymbol|bm|underline){_IN_BRACES}", r"\1")] * 2,
    *[(rf"\\(?:text[a-z]*|mathrm|mbox){_IN_BRACES}", r" \1")] * 2,
    (r"\\(?:mathbf|boldsymbol|bm|textbf|bf|rm|[Ll]arge|[Hh]uge)(?![A-Za-z])", ""),
    (r"\\boxed (-?\d+(?:[.,]\d+)*)", r"\\boxed{\1}"),
    (r"(?<!\d)(\d{0,30})\.(\d{0,30})\\(?:overline|bar)\{(\d{1,30})\}", _repeating_decimal),
    (r"\\[dtc]frac", r"\\frac"),
    (rf"\\frac{_ARGUMENT}{_ARGUMENT}", _braced),
    (r"\bsqrt(?=\()(?<!\\sqrt)", r"\\sqrt"),
    (r"(?:(?<=[\d*/])|(?<=[\d*/] ))pi\b|(?<![A-Za-z\\])pi(?= ?[*/^])", r"\\pi"),
    (r"(\\sqrt(?:\[\d\])?) ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?))", r"\1{\2\3}"),
    (r"(?<=[\d)])\^ ?(?:\((-?[\d./]+)\)|(-?\d+(?:\.\d+)?))", r"^{\1\2}"),
    # Signs, fractions and scales in words
    (rf"(?i)(?<=\d) minus (?={_CURRENCY}?\d)", " - "),
    (rf"(?i)(?:\b(?:minus|negative)|(?:(?<=\bis )|(?<== ))-) (?={_CURRENCY}?\d)", "-"),
    (r"(?<=\d) (?:over|out of) (?=\d)", "/"),
    (_SHORT_AMOUNT, lambda found: f"{found[1]} {_SHORT_SCALES[found[2].lower()]}"),
    # One quantity in two units, such as 2 hours 30 minutes, is read as 2:30.
    *(
        (rf"(?<=\d) ?(?:{unit}),? ?(?:and )?(\d+)(?= ?(?:{part})(?![A-Za-z]))", r":\1")
        for unit, part in _UNITS_AND_THEIR_PARTS
    ),
    (rf"-{_CURRENCY}|{_CURRENCY}-", "-"),
    (rf"(?<=[-+*/] ){_CURRENCY}|(?<=[+*/]){_CURRENCY}|\b(?:USD|EUR|GBP|INR|Rs|RM)(?=\d)", ""),
    # Digits that belong to a word: a unit's power, a subscript, or a name such as CO2
    (rf"(?<=[A-Za-z])(?<!{_ONE_LETTER_VARIABLE})(?<!\\pi)\^(?:\{{-?\d\}}|-?\d)", ""),
    (r"(\((?:[A-Z][a-z]?(?:_?\d)?)+\))(?:_\{\d+\}|_?\d+)", r"\1"),
    (r"(?<=[A-Za-z])_(?:\{\d+\}|\d+)", ""),
    (r"(?<=[A-Za-z])(?<!\d[eE])\d+(?:\.\d+)*", ""),
    (r" {2,}", " "),
)


def plain_notation(text: str) -> str:
    text = text.translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text
