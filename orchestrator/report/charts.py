"""The report's charts, as SVG to place inside a page."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from statistics import fmean
from typing import Any, ParamSpec

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from orchestrator.report.importance import is_numeric
from orchestrator.report.text import printable
from orchestrator.spec.schema import Objective
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import as_text, short
from orchestrator.store.records import Trial, pareto_front

Curve = Sequence[tuple[int, float]]
Arguments = ParamSpec("Arguments")

LEADERS = ("#1f63c6", "#0f9d7a", "#d98a00", "#8d55c9", "#3aa9d6")
_BLUE, _GREY, _RED, _INK = LEADERS[0], "#a9b1bc", "#cf3b3b", "#39424e"
_MARKS: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": _BLUE, "alpha": 0.7, "markeredgewidth": 0},
    "pruned": {"marker": "o", "color": _GREY, "markerfacecolor": "none"},
    "failed": {"marker": "x", "color": _RED, "markeredgewidth": 1.4},
}
_STYLE = {
    # The browser draws the text, so it has every script that the reader's fonts have.
    "svg.fonttype": "none",
    "svg.hashsalt": "finesweep",
    "text.parse_math": False,
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff3",
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_WIDTH_INCHES = 10.5
_MOST_POINTS = 150
_LABEL_CHARACTERS = 22
_MOST_LABELS = 8
_MOST_LEVELS = 6
_LOG_RATIO = 15


def _as_svg(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Markup]:
    @wraps(draw)
    def drawn(*arguments: Arguments.args, **options: Arguments.kwargs) -> Markup:
        file = io.StringIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*arguments, **options).savefig(file, format="svg", metadata=metadata)
        svg = file.getvalue()
        svg = re.sub(r'<g id="trial-(\d+)">', r"<g><title>Trial \1</title>", svg[svg.index("<svg") :])
        # Every chart numbers its groups alike, and a page's ids must differ. Matplotlib has escaped the text.
        return Markup(re.sub(r'<g id="[^"]*"', "<g", svg))

    return drawn


def _label(value: Any) -> str:
    text = printable(short(value)).replace("\n", " ")
    half = _LABEL_CHARACTERS // 2
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[: half - 1]}…{text[-half:]}"


def _is_range(values: Sequence[Any]) -> bool:
    """Judged from the values, since MLflow does not hold the space: choices are few, and round."""
    return is_numeric(values) and (len(set(values)) > _MOST_LEVELS or any(float(f"{v:.6g}") != v for v in values))


def _scale(axis: Axis, values: Sequence[float]) -> None:
    """Logarithmic where a few large values would flatten the rest."""
    if values and min(values) > 0 and max(values) / min(values) >= _LOG_RATIO:
        axis.axes.set(**{"xscale" if axis is axis.axes.xaxis else "yscale": "log"})
        axis.set_major_locator(LogLocator(subs=(1, 3) if max(values) / min(values) < 200 else (1,)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())
    else:
        axis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 5, 10], integer=all(isinstance(value, int) for value in values))
        )


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    size = math.ceil(len(curve) / _MOST_POINTS)
    spans = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in span), fmean(value for _, value in span)) for span in spans]


@_as_svg
def loss_curves(
    curves: Mapping[str, Sequence[tuple[Trial, Curve]]], colours: Mapping[int, str], bases: Mapping[str, float]
) -> Figure:
    """A panel for each metric. `colours` picks out trials by number."""
    figure = Figure((_WIDTH_INCHES, 3.5))
    legend = {}
    for axes, (metric, lines) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        for trial, curve in lines:
            leads = trial.number in colours
            (line,) = axes.plot(
                *zip(*_thinned(curve), strict=True),
                color=colours.get(trial.number, _RED if trial.failure else _GREY),
                linewidth=1.7 if leads else 0.8,
                alpha=1 if leads else 0.7,
                zorder=3 if leads else 2,
                marker="x" if trial.failure else ".",
                markevery=[-1],
                gid=f"trial-{trial.number}",
            )
            legend[f"trial {trial.number}" if leads else "failed" if trial.failure else "others"] = line
        if metric in bases:
            legend["base model"] = axes.axhline(bases[metric], color=_INK, linestyle="--", linewidth=1)
        axes.set(xlabel="step", ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _scale(axes.yaxis, [value for _, curve in lines for _, value in curve])
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    return figure


@_as_svg
def trade_off(trials: Sequence[Trial], across: Objective, up: Objective) -> Figure:
    """For complete trials that have both metrics."""
    figure = Figure((_WIDTH_INCHES, 3.4))
    axes = figure.subplots()
    points = {trial.number: (trial.metrics[across.name], trial.metrics[up.name]) for trial in trials}
    front = sorted((trial.number for trial in pareto_front(trials, [up, across])), key=points.__getitem__)
    for number, point in points.items():
        colour, layer = (_BLUE, 3) if number in front else (_GREY, 2)
        axes.plot(*point, "o", color=colour, zorder=layer, gid=f"trial-{number}")
    steps = "steps-post" if across.direction == "minimize" else "steps-pre"
    axes.plot(*zip(*map(points.__getitem__, front), strict=True), color=_BLUE, drawstyle=steps, label="Pareto front")
    for number in front[::-1][:: math.ceil(len(front) / _MOST_LABELS)]:
        axes.annotate(str(number), points[number], (5, 5), textcoords="offset points", color=_BLUE)
    axes.set(xlabel=across.name, ylabel=up.name)
    axes.margins(0.06, 0.1)
    xs = [x for x, _ in points.values()]
    if max(xs) < 1.05 * min(xs):  # else noise in a measurement would fill the chart
        axes.set_xlim(0.96 * min(xs), 1.04 * max(xs))
    _scale(axes.xaxis, xs)
    _scale(axes.yaxis, [y for _, y in points.values()])
    figure.legend(loc="outside upper center")
    return figure


def _jitter(number: int) -> float:
    """Spreads equal values evenly over -0.5 to 0.5, the same way each time."""
    return (0.5 + number * 0.618034) % 1 - 0.5


def _panels(figure: Figure, trials: Sequence[Trial], inches: float) -> Iterator[tuple[Axes, dict[int, float]]]:
    """A panel for each swept setting, with where along it each trial lies."""
    keys = distinct(key for trial in trials for key in trial.params)
    columns = len(keys) if len(keys) <= 4 else 3
    rows = math.ceil(len(keys) / columns)
    figure.set_size_inches(_WIDTH_INCHES, rows * inches)
    grid = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for unused in grid[len(keys) :]:
        unused.remove()
    for axes, key in zip(grid, keys, strict=False):
        placed = {trial.number: trial.params[key] for trial in trials if key in trial.params}
        values = list(placed.values())
        axes.set_xlabel(key)
        if _is_range(values):
            _scale(axes.xaxis, values)
            yield axes, placed
            continue
        levels = sorted(distinct(values), key=float if is_numeric(values) else as_text)
        labels = [_label(level) for level in levels]
        crowded = max(map(len, labels)) * len(labels) * columns > 130
        axes.set_xticks(range(len(levels)), labels, rotation=25 * crowded, ha="right" if crowded else "center")
        axes.set_xlim(-0.5, len(levels) - 0.5)
        yield axes, {number: levels.index(value) + 0.4 * _jitter(number) for number, value in placed.items()}


@_as_svg
def scores_by_setting(trials: Sequence[Trial], metric: str) -> Figure:
    """For trials that have the metric."""
    figure = Figure()
    for axes, places in _panels(figure, trials, 2.5):
        for state in ("pruned", "complete"):
            shown = [trial for trial in trials if trial.state == state and trial.number in places]
            xs, ys = [places[trial.number] for trial in shown], [trial.metrics[metric] for trial in shown]
            axes.plot(xs, ys, linestyle="", **_MARKS[state])
        _scale(axes.yaxis, [trial.metrics[metric] for trial in trials])
    figure.supylabel(metric, fontsize="medium")
    return figure


@_as_svg
def failure_map(trials: Sequence[Trial]) -> Figure:
    """For finished trials: a lane for each outcome, across each setting."""
    lanes: dict[str, list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: list(_MARKS).index(trial.state)):
        lanes.setdefault(trial.failure.mode if trial.failure else trial.state, []).append(trial)
    figure = Figure()
    for axes, places in _panels(figure, trials, 0.9 + 0.4 * len(lanes)):
        for lane, members in enumerate(lanes.values()):
            shown = [trial.number for trial in members if trial.number in places]
            xs, ys = [places[number] for number in shown], [lane + 0.5 * _jitter(7 * number) for number in shown]
            axes.plot(xs, ys, linestyle="", **_MARKS[members[0].state])
        axes.set_yticks(range(len(lanes)), list(lanes))
        axes.set_ylim(len(lanes) - 0.5, -0.5)
    return figure
