"""An evaluation's results on a terminal, and the words for what a score does not beat."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from engine.units import counted
from orchestrator.metrics.bootstrap import Interval
from orchestrator.metrics.scoring import Score
from orchestrator.metrics.structured import FieldScore
from orchestrator.metrics.table import Metric, format_score, metric_named
from orchestrator.report.terminal import say, show_table
from orchestrator.spec.objectives import Objective
from orchestrator.store.eval_results import Classification, EvalResult, Exchange

_CHARACTERS = 240
_LABELS_IN_A_MATRIX = 12
_MISTAKES_LISTED = 10
_FIELDS_LISTED = 20


def _shortened(text: str, most: int = _CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def span(interval: Interval | None, sign: str = "") -> str:
    if interval:
        return f"{interval[0]:{sign}.4f} to {interval[1]:{sign}.4f}"
    return ""


def shortfalls(result: EvalResult) -> Iterator[str]:
    """Yield what the adapter does not beat, or not beyond doubt."""
    who = f"Trial {result.trial}"
    classes = result.classification
    if classes:
        always = f"always answering {_shortened(classes.majority_label, 60)!r}"
    else:
        always = "a constant answer"
    for name, score in result.metrics.items():
        if metric_named(name).is_detail or score.adapter == score.base == metric_named(name).perfect:
            continue
        if result.kind == "retain":
            if score.difference_interval and score.difference_interval[0] > 0:
                yield f"{who} has a higher loss than the base model here. Its answers show whether that matters."
        elif (verdict := _verdict(score, score.constant, score.constant_difference_interval, always)) or (
            verdict := _verdict(score, score.base, score.difference_interval, "the base model")
        ):
            yield f"{who} {verdict} on {name}."


def cautions(eval_results: Sequence[EvalResult], objectives: Sequence[Objective]) -> Iterator[str]:
    """Yield what belongs beside the winner's name.

    Where answers ranked it, the summary has the held-out ones already.
    """
    kinds = ["test", "retain"]
    if not any(objective.metric.is_generated for objective in objectives):
        kinds.append("held_out")
    for result in (result for result in eval_results if result.kind in kinds):
        yield from (f"On {result.source}: {warning}" for warning in shortfalls(result))


def _verdict(score: Score, other: float | None, lead: Interval | None, rival: str) -> str | None:
    if other is None:
        return None
    if not Metric(name="", direction=score.direction).beats(score.adapter, other):
        return f"does not beat {rival}"
    if lead and lead[0] <= 0 <= lead[1]:
        return f"may owe its lead over {rival} to chance"
    return None


def score_table(result: EvalResult) -> tuple[list[str], list[list[str]]]:
    has_constant = any(score.constant is not None for score in result.metrics.values())
    headers = ["", "adapter", "95% interval", "base", "change from base, 95%"]
    if has_constant:
        headers.append("commonest label" if result.classification else "constant answer")
    rows = []
    for name, score in result.metrics.items():
        row = [name, format_score(name, score.adapter), span(score.interval)]
        row += [format_score(name, score.base), span(score.difference_interval, "+")]
        if has_constant:
            row.append(format_score(name, score.constant))
        rows.append(row)
    return headers, rows


def show_eval_result(console: Console, result: EvalResult, worst: bool = True) -> None:
    say(console, f"Trial {result.trial} on {result.source}, {counted(result.examples, 'example')}:", "bold")
    show_table(console, *score_table(result))
    if result.classification:
        _show_classes(console, result.classification)
    if result.fields:
        say(console)
        show_table(console, *field_table(result.fields))
    for warning in shortfalls(result):
        say(console, warning, "bold yellow")
    for notice in result.notices:
        say(console, f"Note: {notice}", "yellow")
    if result.kind == "retain":
        show_exchanges(console, "Has it forgotten how to answer these?", result.answers, ("base", "answer"))
    elif worst:
        show_exchanges(console, "The worst answers:", result.worst)


def field_table(fields: Sequence[FieldScore]) -> tuple[list[str], list[list[str]]]:
    """Return the fields that have the most mistakes."""
    rows = []
    for one in fields[:_FIELDS_LISTED]:
        figures = (format_score("json_f1", value) for value in (one.precision, one.recall, one.f1))
        rows.append([_shortened(one.field, 40), *figures, f"{one.references:,}"])
    return ["field", "precision", "recall", "F1", "in references"], rows


def show_top(console: Console, results: Sequence[EvalResult], ranked_by: str) -> None:
    first = results[0]
    say(console, f"By {ranked_by} on {first.source}, {counted(first.examples, 'example')}:", "bold")
    others = [name for name in first.metrics if name != ranked_by]
    rows = []
    for result in results:
        score = result.metrics[ranked_by]
        row = [str(result.trial), format_score(ranked_by, score.adapter), span(score.interval)]
        row.append(format_score(ranked_by, score.base))
        rows.append(row + [format_score(name, result.metrics[name].adapter) for name in others])
    show_table(console, ["trial", ranked_by, "95% interval", "base", *others], rows)
    say(console)
    show_eval_result(console, first)


def class_table(classes: Classification) -> tuple[list[str], list[list[str]]]:
    """Return the confusion matrix, or where that would be too large, the commonest mistakes."""
    names = [*(_shortened(label, 24) for label in classes.labels), "(no label)"]
    if len(classes.labels) <= _LABELS_IN_A_MATRIX:
        rows = [[name, *map(str, row)] for name, row in zip(names, classes.confusion, strict=False)]
        return ["reference \\ answer", *names], rows
    cells = [(n, r, a) for r, row in enumerate(classes.confusion) for a, n in enumerate(row) if n and a != r]
    commonest = sorted(cells, key=lambda cell: -cell[0])[:_MISTAKES_LISTED]
    return ["reference", "answer", "times"], [[names[r], names[a], str(n)] for n, r, a in commonest]


def no_label_count(classes: Classification) -> str:
    text = f"Answers that are no label: {classes.no_label:,}"
    if classes.base_no_label is None:
        return text
    return f"{text} (the base model: {classes.base_no_label:,})"


def _show_classes(console: Console, classes: Classification) -> None:
    say(console)
    show_table(console, *class_table(classes))
    say(console, no_label_count(classes))


def show_exchanges(
    console: Console, title: str, exchanges: Sequence[Exchange], fields: Sequence[str] = ("reference", "answer")
) -> None:
    if exchanges:
        say(console, f"\n{title}", "bold")
    names = {"prompt": "prompt", "reference": "right", "base": "base", "answer": "adapter", "reason": "judge"}
    for at, exchange in enumerate(exchanges):
        if at:
            say(console)
        for field in ("prompt", *fields, *(["reason"] if exchange.reason else [])):
            text = _shortened(getattr(exchange, field) or "").replace("\n", "\n" + " " * 11)
            say(console, f"  {names[field]:<8} {text}", "dim" if field == "prompt" else "")


def show_final_evaluation(console: Console, eval_results: Sequence[EvalResult]) -> None:
    """Show the evaluations that ended the sweep."""
    for result in eval_results:
        if result.kind != "file":
            say(console)
            show_eval_result(console, result, worst=result.kind == "test" or "judge_score" in result.metrics)
