"""The report's charts, as SVG to place inside a page. Each is one panel, which fits a phone."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from statistics import fmean
from typing import Any, ParamSpec

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from orchestrator.report.terminal import printable
from orchestrator.results.data_curve import DataCurve
from orchestrator.results.importance import is_numeric
from orchestrator.results.ranking import pareto_front
from orchestrator.spec.objectives import Objective
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import as_text, short
from orchestrator.store.records import Trial

Curve = Sequence[tuple[int, float]]
Arguments = ParamSpec("Arguments")

LEADERS = ("#3579de", "#0f9d7a", "#d98a00", "#9a63d6", "#3aa9d6")
_BLUE, GREY, RED, _INK, _GRID = LEADERS[0], "#98a1ad", "#d94a4a", "#39424e", "#eceff3"
_THEMED = {_INK: "--ink", _GRID: "--grid"}
_MARKS: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": _BLUE, "alpha": 0.7, "markeredgewidth": 0},
    "pruned": {"marker": "o", "color": GREY, "markerfacecolor": "none"},
    "failed": {"marker": "x", "color": RED, "markeredgewidth": 1.4},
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
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": _GRID,
    "savefig.transparent": True,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_WIDTH_INCHES = 3.9
_MOST_POINTS = 150
_LABEL_CHARACTERS = 22
_AXIS_CHARACTERS = 36
_MOST_TICKS = 16
_LABEL_GAP_POINTS = 22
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
        svg = re.sub(f"(fill|stroke): ({_INK}|{_GRID})", lambda at: f"{at[1]}: var({_THEMED[at[2]]})", svg)
        # Every chart numbers its groups alike, and a page's ids must differ. Matplotlib has escaped the text.
        return Markup(re.sub(r'<g id="[^"]*"', "<g", svg))

    return drawn


def _label(value: Any) -> str:
    text = printable(short(value)).replace("\n", " ")
    half = _LABEL_CHARACTERS // 2
    if len(text) <= _LABEL_CHARACTERS:
        return text
    return f"{text[: half - 1]}…{text[-half:]}"


def _is_range(values: Sequence[Any]) -> bool:
    """Return whether the values come from a range.

    This is judged from the values, since MLflow does not hold the space: choices are few, and round.
    """
    return is_numeric(values) and (len(set(values)) > _MOST_LEVELS or any(float(f"{v:.6g}") != v for v in values))


def _scale(axis: Axis, values: Sequence[float], may_be_log: bool = True) -> None:
    """Make the axis logarithmic where a few large values would flatten the rest."""
    if may_be_log and values and min(values) > 0 and max(values) / min(values) >= _LOG_RATIO:
        axis.axes.set(**{"xscale" if axis is axis.axes.xaxis else "yscale": "log"})
        axis.set_major_locator(LogLocator(subs=(1, 3) if max(values) / min(values) < 200 else (1,), numticks=5))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())
    else:
        axis.set_major_locator(
            MaxNLocator(4, steps=[1, 2, 5, 10], integer=all(isinstance(value, int) for value in values))
        )


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    size = math.ceil(len(curve) / _MOST_POINTS)
    spans = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in span), fmean(value for _, value in span)) for span in spans]


def _panel(inches: float) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_INCHES, inches))
    return figure, figure.subplots()


@_as_svg
def loss_curves(
    metric: str, lines: Sequence[tuple[Trial, Curve]], colours: Mapping[int, str], base: float | None
) -> Figure:
    """Draw each trial's curve. The trials whose numbers are in `colours` stand out."""
    figure, axes = _panel(2.6)
    for trial, curve in lines:
        leads = trial.number in colours
        axes.plot(
            *zip(*_thinned(curve), strict=True),
            color=colours.get(trial.number, RED if trial.failure else GREY),
            linewidth=1.5 if leads else 0.7,
            alpha=1 if leads else 0.7,
            zorder=3 if leads else 2,
            marker="x" if trial.failure else ".",
            markevery=[-1],
            gid=f"trial-{trial.number}",
        )
    if base:
        axes.axhline(base, color=_INK, linestyle="--", linewidth=1)
    axes.set(xlabel="step", ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    _scale(axes.yaxis, [value for _, curve in lines for _, value in curve])
    return figure


@_as_svg
def trade_off(trials: Sequence[Trial], across: Objective, up: Objective) -> Figure:
    """Draw two metrics against each other, for complete trials that have both metrics."""
    figure, axes = _panel(2.6)
    points = {trial.number: (trial.metrics[across.name], trial.metrics[up.name]) for trial in trials}
    best_first = [trial.number for trial in pareto_front(trials, [up, across], beyond_noise=True)]
    for number, point in points.items():
        colour, layer = (_BLUE, 3) if number in best_first else (GREY, 2)
        axes.plot(*point, "o", color=colour, markersize=4.5, zorder=layer, gid=f"trial-{number}")
    steps = "steps-post" if across.direction == "minimize" else "steps-pre"
    axes.plot(*zip(*sorted(map(points.__getitem__, best_first)), strict=True), color=_BLUE, drawstyle=steps)
    axes.set(xlabel=across.name, ylabel=up.name)
    axes.margins(0.12, 0.14)
    xs = [x for x, _ in points.values()]
    if max(xs) < 1.05 * min(xs):  # else noise in a measurement would fill the chart
        axes.set_xlim(0.96 * min(xs), 1.04 * max(xs))
    _scale(axes.xaxis, xs, may_be_log=not across.metric.is_generated)
    _scale(axes.yaxis, [y for _, y in points.values()], may_be_log=not up.metric.is_generated)
    figure.draw_without_rendering()  # settles where the points lie, so that their labels can be kept apart
    offset = (
        -10 if across.direction == "minimize" else 10,
        -8 if up.direction == "minimize" else 8,
    )  # no trial is there
    labelled: list[Sequence[float]] = []
    for number in best_first:
        place = axes.transData.transform(points[number]) * 72 / figure.dpi
        if len(labelled) < _MOST_LABELS and all(math.dist(place, other) > _LABEL_GAP_POINTS for other in labelled):
            labelled.append(place.tolist())
            axes.annotate(
                str(number), points[number], offset, textcoords="offset points", color=_BLUE, ha="center", va="center"
            )
    return figure


@_as_svg
def data_curve(curve: DataCurve) -> Figure:
    """Draw only the sizes that were trained, on an axis where each doubling is as wide as the last."""
    figure, axes = _panel(2.6)
    sizes = [point.examples for point in curve.points]
    axes.plot(sizes, [point.score for point in curve.points], "o-", color=_BLUE, markersize=4.5)
    for point in curve.points:
        if point.interval:
            axes.plot([point.examples] * 2, point.interval, "_-", color=_BLUE, linewidth=1)
    axes.set(xscale="log", xlabel="training examples", ylabel=curve.last_gain.metric.name)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(0.1)
    return figure


def _jitter(number: int) -> float:
    """Spread equal values evenly over -0.5 to 0.5, the same way each time."""
    return (0.5 + number * 0.618034) % 1 - 0.5


def _along(figure: Figure, axes: Axes, trials: Sequence[Trial], key: str) -> dict[int, float]:
    """Put a setting on the x axis, and return each trial's position on it."""
    placed = {trial.number: trial.params[key] for trial in trials if key in trial.params}
    values = list(placed.values())
    axes.set_xlabel(key)
    if _is_range(values):
        _scale(axes.xaxis, values)
        return placed
    levels = sorted(distinct(values), key=float if is_numeric(values) else as_text)
    labels = [_label(level) for level in levels]
    room = _AXIS_CHARACTERS // len(levels) - 1
    upright = room < min(8, max(map(len, labels)))
    if upright:
        figure.set_figheight(figure.get_figheight() + 0.07 * max(map(len, labels)))
    else:
        labels = [textwrap.fill(label, max(room, 1)) for label in labels]
    every = math.ceil(len(levels) / _MOST_TICKS)
    axes.set_xticks(range(0, len(levels), every), labels[::every], rotation=90 * upright)
    axes.set_xlim(-0.5, len(levels) - 0.5)
    return {number: levels.index(value) + 0.4 * _jitter(number) for number, value in placed.items()}


@_as_svg
def scores_by_setting(trials: Sequence[Trial], key: str, metric: str) -> Figure:
    """Draw a metric against a setting, for trials that have the metric."""
    figure, axes = _panel(2.3)
    places = _along(figure, axes, trials, key)
    for state in ("pruned", "complete"):
        shown = [trial for trial in trials if trial.state == state and trial.number in places]
        xs = [places[trial.number] for trial in shown]
        ys = [trial.metrics[metric] for trial in shown]
        axes.plot(xs, ys, linestyle="", markersize=4.5, **_MARKS[state])
    _scale(axes.yaxis, [trial.metrics[metric] for trial in trials])
    axes.set_ylabel(metric)
    return figure


@_as_svg
def failure_map(trials: Sequence[Trial], key: str) -> Figure:
    """Draw the finished trials across a setting, in a lane for each outcome."""
    lanes: dict[str, list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: list(_MARKS).index(trial.state)):
        lanes.setdefault(trial.failure.mode if trial.failure else trial.state, []).append(trial)
    figure, axes = _panel(0.7 + 0.35 * len(lanes))
    places = _along(figure, axes, trials, key)
    for lane, members in enumerate(lanes.values()):
        shown = [trial.number for trial in members if trial.number in places]
        xs = [places[number] for number in shown]
        ys = [lane + 0.5 * _jitter(7 * number) for number in shown]
        axes.plot(xs, ys, linestyle="", markersize=4.5, **_MARKS[members[0].state])
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set_ylim(len(lanes) - 0.5, -0.5)
    return figure
