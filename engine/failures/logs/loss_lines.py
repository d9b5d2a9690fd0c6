"""Finds losses and gradient norms in the shapes that training scripts print them."""

import re
from dataclasses import dataclass

_NUMBER = r"[-+]?(?:(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?)"
_NAMES = {
    "eval_loss": r"(?:eval|evaluation|val|valid|validation|dev|test)[_/ ]loss",
    "loss": r"(?:(?:train|training|lm|total|step|batch|avg|mean|running)[_/ ])?loss(?:_step|/train)?",
    "grad_norm": r"(?:train[_/])?(?:grad(?:ient)?[_ -]?norm|gnorm)",
    "margin": r"(?:train/)?rewards/margins",
    "step": r"(?:train/)?(?:global[_ ]step(?:/max_steps)?|current_steps|steps?|iter(?:ation)?)",
    "epoch": r"epoch",
}
_NAME = "|".join(f"(?P<{field}>{pattern})" for field, pattern in _NAMES.items())
_COLUMN = re.compile(_NAME)
_FIELD = re.compile(
    rf"(?<![\w/-])(?:{_NAME})(?:\\?[\"'])?(?:\s{{0,20}}[:=]\s{{0,20}}| is |\s{{1,20}})"
    rf"\\?[\"']?(?:tensor\(\[?|np\.float\d\d\()?(?P<value>{_NUMBER})(?![\w%]|\.\d)"
)
# One term of a loss may be 0 or rise in a healthy run.
_TERM = re.compile(r"\b(?:aux|auxiliary|kl|z|balancing|router|reg|value|policy|best|min|max|scaled) loss")
_JSON_MEMBER = re.compile(r"""\s*["'][\w/ ]{1,80}["']: ?[^\s{\[]{1,60}\s*$""")
_BAR = re.compile(r"\d%\||\d(?:it/s|s/it)|\?it/s")
_BAR_COUNT = re.compile(r"(?<!\d)\d{1,12}/\d{1,12}")
_POLICY = re.compile(r"(?<![\w/])(?:reward|reward_std|objective/kl|ppo/loss\S{0,20}|clip_ratio)[\"']? ?[:=]")
_CELL = re.compile(_NUMBER)
_CELL_GAP = re.compile(r"\s*[,;|│\t]\s*|\s+")
_TWO_WORDS = re.compile(
    r"\b(training|train|validation|eval|val|grad|global|learning|no)[ \xa0](loss|norm|step|rate|log)\b"
)
_HTML_CELL = re.compile(r"<t[dh](?: [^>]{0,80})?>([^<]{0,80})</t[dh]>")
_MAX_COLUMNS = 64
_SIGNS_OF_AN_ENTRY = ("loss", "norm", "train_runtime", '":', "':", "<t", "</tr>")


@dataclass(frozen=True)
class LossLine:
    """One logged moment of training."""

    loss: float | None = None
    grad_norm: float | None = None
    eval_loss: float | None = None
    margin: float | None = None
    """From preference training: how far the chosen answers lead the rejected ones."""
    step: float | None = None
    epoch: float | None = None
    bar: str | None = None
    """A progress bar's count. A bar prints each value many times."""
    policy: bool = False
    """From reward training, where the size of the loss means nothing."""
    summary: bool = False
    """The end of a run: its loss is the mean over all steps."""


def is_bar(line: str) -> bool:
    return ("%|" in line or "it/s" in line or "s/it" in line) and bool(_BAR.search(line))


class LossLineReader:
    """Reads lines in order, because a table's rows need its header and indented JSON spreads an entry over lines."""

    def __init__(self) -> None:
        self._columns: list[str | None] = []
        self._members: list[str] = []
        self._cells: list[str] = []

    def add(self, line: str) -> LossLine | None:
        line = line.lower()
        if not (self._columns or self._members or any(sign in line for sign in _SIGNS_OF_AN_ENTRY)):
            return None
        if _JSON_MEMBER.match(line) and not line.rstrip(", ").endswith("}"):
            self._members = [*self._members[-_MAX_COLUMNS:], line]
            return None
        if self._members:
            members = self._members
            self._members = []
            if "}" in line:
                line = " ".join([*members, line])
        if "<t" in line or "</tr>" in line:
            self._cells = [*self._cells, *_HTML_CELL.findall(line)][:_MAX_COLUMNS]
            if "</tr>" not in line:
                return None
            line = "\t".join(self._cells)
            self._cells = []
        return self._from_table(line) or _from_fields(line)

    def _from_table(self, line: str) -> LossLine | None:
        if len(line) > 1000 or not (self._columns or "loss" in line) or any(sign in line for sign in ":={"):
            return None
        cells = _CELL_GAP.split(_TWO_WORDS.sub(r"\1_\2", line.replace('"', "")).strip(" |│"))
        numbers = [bool(_CELL.fullmatch(cell)) for cell in cells]
        if not any(numbers):
            columns = [found.lastgroup if (found := _COLUMN.fullmatch(cell)) else None for cell in cells]
            if {"loss", "eval_loss"} & set(columns) and {"step", "epoch"} & set(columns):
                self._columns = columns
            return None
        if not all(number or cell in ("", "no_log") for cell, number in zip(cells, numbers, strict=True)):
            return None
        rows = zip(self._columns, cells, numbers, strict=False)
        return _entry({name: float(cell) for name, cell, number in rows if name and number}, "")


def _from_fields(line: str) -> LossLine | None:
    if "loss" not in line and "norm" not in line and "train_runtime" not in line:
        return None
    values: dict[str, float] = {}
    for found in _FIELD.finditer(_TERM.sub("term", line)):
        name = next(name for name in _NAMES if found[name])
        values.setdefault(name, float(found["value"]))
    return _entry(values, line)


def _entry(values: dict[str, float], line: str) -> LossLine | None:
    summary = "train_runtime" in line
    if not summary and not values.keys() & {"loss", "grad_norm", "eval_loss"}:
        return None
    count = _BAR_COUNT.search(line) if is_bar(line) else None
    return LossLine(
        loss=values.get("loss"),
        grad_norm=values.get("grad_norm"),
        eval_loss=values.get("eval_loss"),
        margin=values.get("margin"),
        step=values.get("step"),
        epoch=values.get("epoch"),
        bar=count[0] if count else None,
        policy=bool(_POLICY.search(line)),
        summary=summary,
    )
