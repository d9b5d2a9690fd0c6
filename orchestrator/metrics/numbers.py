"""An answer's final number. A number is read whole or not at all, so that no piece of one can match."""

import re
from collections.abc import Sequence
from fractions import Fraction

from engine.protocol import Answer
from orchestrator.metrics import expressions
from orchestrator.metrics.notation import plain_notation

Number = Fraction | float | str
"""A float is a constant such as π. Text is what has several parts and no one value: a time, a range or a sum."""

_SCALE_WORDS = {
    "hundred": 2,
    "thousand": 3,
    "lakh": 5,
    "million": 6,
    "crore": 7,
    "billion": 9,
    "trillion": 12,
    "quadrillion": 15,
} | {"mn": 6, "mln": 6, "bn": 9, "bln": 9, "tn": 12}
_SCALES = _SCALE_WORDS | {"k": 3, "m": 6, "b": 9} | {"百": 2, "千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8}
# 千米 and 千克 are units, and so is mN.
_SCALE = rf"(?: ?(?!mN)(?i:{'|'.join(_SCALE_WORDS)})s?\b|[kKMB]\b| ?[百千万萬亿億](?![米克瓦卡]))"
_DECIMAL = r"(?:(?:\d{1,3}(?:(?:,\d\d)*,\d{3}|[' _]\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_RATIONAL = re.compile(
    rf"(?P<sign>- ?)?(?:(?P<whole>\d+) (?:and )?)??(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>-?{_DECIMAL}))?"
)
_SCALED = re.compile(rf"([\d.,/ ]*\d)({_SCALE}*)")
_SIMPLE_FRACTION = re.compile(r"\\frac\{ ?(-?[\d., ]+)\}\{ ?(-?[\d., ]+)\}")

# A term is all that is written as one quantity: digits, and whatever joins them to more digits.
_FIGURES = r"(?:\d{1,3}(?: \d{3})+(?!\d)|\d+|(?<![\w.])\.\d+)(?:[.,'_]\d+)*(?:[eE][-+]?\d+)?"
_OPERAND = rf"(?:(?:[({{]|\\sqrt(?:\[\d\])?|\\frac) ?|-){{0,8}}(?:{_FIGURES}{_SCALE}*|\\pi\b)(?: ?[)}}])*"
_JOINT = (
    r" ?[-+*/^] ?|:| : | ?(?=\\(?:sqrt|pi|frac))|(?<=\}) ?(?=\{)|(?<=[\d)}])(?=\()|(?<=\d) (?:and )?(?=\d+/\d)"
    r"|(?<=[百千万萬亿億])(?=\d)|(?:(?<=illion)|(?<=thousand)|(?<=hundred)) (?=\d)"
)
# A hyphen after a word, as in "top-5", is no sign.
_TERM = re.compile(rf"(?!(?<=[0-9A-Za-z)-])-){_OPERAND}(?:(?:{_JOINT}){_OPERAND})*")
_HALF_OF_DAY = re.compile(r" ?([ap])\.?m\b", re.IGNORECASE)
# What makes a term part of a formula, such as the 2 of 2x, x + 2 or \log 2. "3x faster" is none.
_FORMULA_BEFORE = re.compile(
    r"(?:(?<![A-Za-z'])[a-z] ?[+/*]|(?<![A-Za-z])[nxyz] ?-|\^|\\pm|±|(?<![a-z])(?:log|ln|sin|cos|tan|exp)) ?$|\}$"
)
_FORMULA_AFTER = re.compile(r"[iyz]\b|x\b(?! [a-z]{2})|[a-z]\^| ?[-+*/^] ?[nxyz]\b| ?\\(?:sqrt|frac)|\^")
_BESIDE_A_BOXED_NUMBER = re.compile(r"(?:[\s$€£¥₹%°.,/(){}]|(?![xyz]\b)[^\W\d_])*")

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_HASHES = re.compile(r"#{4,}")
_RESULT_LINE = re.compile(
    rf" ?(?i:(?:the )?(?:final )?answer(?: is)?:? ?)?[$€£¥₹]? ?{_TERM.pattern}[$%°.]*(?: ?[a-z/]+| [A-Z]+){{0,3}}\.? ?"
)
_LONGEST_TERM = 400
_FEWEST_ROUNDED_DIGITS = 6
_FLOAT_ERROR = Fraction(1, 10**12)


def _rational(text: str) -> Fraction | None:
    """Read a decimal, a fraction or a mixed number. Raise ZeroDivisionError for one such as 1/0."""
    found = _RATIONAL.fullmatch(text.strip())
    if not found or (found["whole"] and not found["bottom"]):
        return None
    whole, top, bottom = (re.sub(r"[,' _]", "", found[part] or "") for part in ("whole", "top", "bottom"))
    size = Fraction(whole or 0) + Fraction(top) / Fraction(bottom or 1)
    return -size if found["sign"] else size


def _scaled(text: str) -> Fraction | None:
    """Read a number such as 2.5 million or 3万5千."""
    unsigned = text.removeprefix("-")
    parts = _SCALED.findall(unsigned)
    if "".join(map("".join, parts)) != unsigned:
        return None
    size = Fraction(0)
    for digits, words in parts:
        value = _rational(digits)
        if value is None:
            return None
        scale = 10 ** sum(_SCALES[word.strip().lower().removesuffix("s")] for word in re.findall(_SCALE, words))
        if size < scale:  # as in 2 hundred 50 thousand
            size = (size + value) * scale
        else:
            size += value * scale
    return -size if text.startswith("-") else size


def _without_outer_brackets(term: str) -> str:
    """Leave out the brackets that belong to the sentence, as in "(about 5)"."""
    while True:
        term = term.strip()
        unclosed = sum(map(term.count, "({")) - sum(map(term.count, ")}"))
        if unclosed > 0 and term[0] in "({":
            term = term[1:]
        elif unclosed < 0 and term[-1] in ")}":
            term = term[:-1]
        elif re.fullmatch(r"\([^()]*\)|\{[^{}]*\}|\{\\frac\{[^{}]*\}\{[^{}]*\}\}", term):
            term = term[1:-1]
        else:
            return term


def _value(found: re.Match[str]) -> Number | None:
    before = found.string[max(0, found.start() - 8) : found.start()]
    after = found.string[found.end() :]
    if len(found[0]) > _LONGEST_TERM or _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(after):
        return None
    term = _without_outer_brackets(found[0])
    flat = _SIMPLE_FRACTION.sub(r" \1/\2", term).replace("  ", " ").replace("- -", "")
    try:
        for value in (_rational(flat), _scaled(flat)):
            if value is not None:
                return value
    except ZeroDivisionError:
        return None
    if re.search(r"[\\^]", term):
        return expressions.value_of(term)
    # A sum is not worked out, since an answer that repeats "12 + 30" has not found 42.
    parts = re.sub(r"(?<![\d.,])0+(?=\d)| ", "", term)
    half = _HALF_OF_DAY.match(after)
    return f"{parts} {half[1].lower()}m" if half else parts


def _in_box(rest: str) -> Number | None:
    """Return the number in the box that has just opened. It may have a name before it, and a unit after it."""
    depth = 1
    for at, character in enumerate(rest):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            content = re.sub(r"^- ", "-", re.split(r"=|≈|\\approx", rest[:at])[-1].strip())
            found = _TERM.search(content)
            if not found or re.match(r"[a-z]\b", content[found.end() :]):
                return None
            beside = f"{content[: found.start()]} {content[found.end() :]}"
            return _value(found) if _BESIDE_A_BOXED_NUMBER.fullmatch(beside) else None
    return None


def _is_heading(hashes: re.Match[str]) -> bool:
    """Return whether `####` starts a line that is a title, and not a result."""
    text = hashes.string
    if text[: hashes.start()].rpartition("\n")[2].strip():
        return False
    line, _, below = text[hashes.end() :].partition("\n")
    if not line.strip() or _RESULT_LINE.fullmatch(line[:_LONGEST_TERM]):
        return False
    return bool(below.strip()) or not _TERM.search(line)


def _last_mark(text: str) -> re.Match[str] | None:
    marks = [*_BOX.finditer(text), *(hashes for hashes in _HASHES.finditer(text) if not _is_heading(hashes))]
    return max(marks, key=re.Match.start, default=None)


def final_number(text: str) -> Number | None:
    """Return the number after the last `####` or in the last `\\boxed{}`, or else the last number."""
    text = plain_notation(text)
    mark = _last_mark(text)
    if not mark:
        terms = list(_TERM.finditer(text))
        return _value(terms[-1]) if terms else None
    if mark.re is _BOX:
        return _in_box(text[mark.end() :])
    found = _TERM.search(text, mark.end())
    return _value(found) if found else None


def is_marked(text: str) -> bool:
    """Return whether the text ends on a number that it marks as its result."""
    plain = plain_notation(text).strip()
    mark = _last_mark(plain)
    if not mark or (mark.re is _HASHES and "\n" in plain[mark.end() :]):
        return False
    return final_number(text) is not None


def is_number(text: str) -> bool:
    return bool(_RATIONAL.fullmatch(plain_notation(text).strip().lstrip("$€£¥₹").rstrip(".%")))


def _decimal_places(value: Fraction | float) -> int | None:
    """Return how many decimals it takes to write the number, or None if they never end."""
    if isinstance(value, float) or 10 ** value.denominator.bit_length() % value.denominator:
        return None
    return next(places for places in range(value.denominator.bit_length() + 1) if 10**places % value.denominator == 0)


def _is_rounded(decimal: Fraction | float, exact: Fraction | float) -> bool:
    """Return whether `decimal` gives enough of the digits of a number such as 1/3, whose own never end."""
    places = _decimal_places(decimal)
    if not places or _decimal_places(exact) is not None:
        return False
    error = abs(Fraction(decimal) - Fraction(exact))
    has_enough_digits = abs(decimal) * 10**places >= 10 ** (_FEWEST_ROUNDED_DIGITS - 1)
    return has_enough_digits and (error * 10**places < 1 or error <= _FLOAT_ERROR * abs(Fraction(exact)))


def _are_equal(given: Number | None, wanted: Number | None) -> bool:
    if given is None or wanted is None:
        return False
    if isinstance(given, str) or isinstance(wanted, str):
        shorter, longer = sorted((str(given), str(wanted)), key=len)
        return type(given) is type(wanted) and longer in (shorter, f"{shorter} am", f"{shorter} pm")
    if given == wanted or _is_rounded(given, wanted) or _is_rounded(wanted, given):
        return True
    has_float = isinstance(given, float) or isinstance(wanted, float)
    return has_float and abs(Fraction(given) - Fraction(wanted)) <= _FLOAT_ERROR * abs(Fraction(wanted))


def numeric_match_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [[float(_are_equal(final_number(one.answer), final_number(one.reference)))] for one in answers]


def no_number_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [[float(final_number(answer.answer) is None)] for answer in answers]
