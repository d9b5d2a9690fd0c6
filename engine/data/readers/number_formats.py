"""A spreadsheet's numbers and dates as text, under Excel's common number formats. openpyxl does not apply those."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

_LITERAL = r'"[^"]*"|\\.|_.|\*.|\[[^\]]*\]'
_DATE_TOKEN = re.compile(f"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_NUMBER_FORMAT = re.compile(rf"((?:{_LITERAL}|[^0#?])*?)([#,]*[0#][0#,]*)(?:\.([0#]+))?((?:{_LITERAL}|[^0#?Ee/,])*)")
# Excel writes these two in the reader's own order of day and month, which the file does not record.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


def as_shown(value: Any, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, timedelta):
        seconds = round(value.total_seconds())
        return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    if isinstance(value, time):
        return _date(datetime.combine(date.min, value), number_format)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return _date(moment, _LOCAL_DATES.get(number_format, number_format))
    return _number(value, number_format)


def _literal(token: str) -> str:
    """Return what a part of a format prints. Padding and colours print nothing, and `[$€-407]` its currency sign."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*")):
        return ""
    return token[1:-1] if token.startswith('"') else token[-1]


def _number(value: float, number_format: str) -> str:
    general = f"{value:.15g}"
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    found = _NUMBER_FORMAT.fullmatch(sections[1] if has_own_sign else sections[0])
    if not found:  # General, a fraction or an exponent
        return general.upper()
    before, whole, decimals, after = found.groups("")
    size = abs(Decimal(general)) * (100 if "%" in re.sub(_LITERAL, "", before + after) else 1)
    rounded = size.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    digits, _, fraction = f"{rounded:{',' if ',' in whole else ''}f}".partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    text = digits.zfill(whole.count("0")) + (f".{fraction}" if fraction else "")
    before, after = (re.sub(_LITERAL, lambda token: _literal(token[0]), part) for part in (before, after))
    return ("-" if value < 0 and not has_own_sign else "") + before + text + after


def _date(moment: datetime, number_format: str) -> str:
    tokens = _DATE_TOKEN.findall(number_format.split(";")[0])
    fields = [(at, token.lower()) for at, token in enumerate(tokens) if token.lower()[0] in "ymdhs"]
    hour = moment.hour
    if "AM/PM" in number_format.upper():
        hour = hour % 12 or 12
    shown = [f"{moment:%p}" if token.upper() == "AM/PM" else _literal(token) for token in tokens]
    letters = " " + "".join(token[0] for _, token in fields) + " "
    for index, (at, token) in enumerate(fields, 1):
        # `m` is the minute after an hour or before a second, and otherwise the month.
        is_minute = letters[index - 1] == "h" or letters[index + 1] == "s"
        numbers = {"m": moment.minute if is_minute else moment.month, "d": moment.day, "h": hour, "s": moment.second}
        names = {"y": "%y", "yy": "%y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
        if token in names:
            shown[at] = moment.strftime(names[token])
        else:
            shown[at] = str(numbers.get(token[0], moment.year)).zfill(len(token))
    return "".join(shown)
