"""A judgement on a terminal, and the words for what a score does not beat."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from engine.data.readers.records import counted
from orchestrator.report.text import figure, say, show_table
from orchestrator.spec.schema import Objective
from orchestrator.store.judgements import Classification, Exchange, Interval, Judgement, Score

_CHARACTERS = 240
_LABELS_IN_A_MATRIX = 12
_MISTAKES_LISTED = 10


def _shortened(text: str, most: int = _CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _span(interval: Interval | None, sign: str = "") -> str:
    return f"{interval[0]:{sign}.4f} to {interval[1]:{sign}.4f}" if interval else ""


def warnings(judgement: Judgement) -> Iterator[str]:
    """What the adapter does not beat, or not beyond doubt."""
    who, classes = f"Trial {judgement.trial}", judgement.classification
    always = f"always answering {_shortened(classes.majority_label, 60)!r}" if classes else "the commonest answer"
    for name, score in judgement.metrics.items():
        if judgement.kind == "retain":
            if score.difference_interval and score.difference_interval[0] > 0:
                yield f"{who} has a higher loss than the base model here. Its answers show whether that matters."
        elif (verdict := _verdict(score, score.majority, score.majority_difference_interval, always)) or (
            verdict := _verdict(score, score.base, score.difference_interval, "the base model")
        ):
            yield f"{who} {verdict} on {name}."


def cautions(judgements: Sequence[Judgement], objectives: Sequence[Objective]) -> Iterator[str]:
    """What belongs beside the winner's name. Where answers ranked it, the summary has the held-out ones already."""
    kinds = ("test", "retain", *["held_out"] * (not any(objective.generated for objective in objectives)))
    for judgement in (judgement for judgement in judgements if judgement.kind in kinds):
        yield from (f"On {judgement.source}: {warning}" for warning in warnings(judgement))
        if judgement.kind == "test" and judgement.overlap:
            yield (
                f"The prompts or groups of {counted(judgement.overlap, 'example')} in {judgement.source} were also "
                "trained on, so its scores look better than they are."
            )


def _verdict(score: Score, other: float | None, lead: Interval | None, rival: str) -> str | None:
    if other is None:
        return None
    if not score.beats(other):
        return f"does not beat {rival}"
    return f"may owe its lead over {rival} to chance" if lead and lead[0] <= 0 <= lead[1] else None


def score_table(judgement: Judgement) -> tuple[list[str], list[list[str]]]:
    with_majority = any(score.majority is not None for score in judgement.metrics.values())
    rows = [
        [
            *(name, figure(name, score.adapter), _span(score.interval)),
            *(figure(name, score.base), _span(score.difference_interval, "+")),
            *[figure(name, score.majority)] * with_majority,
        ]
        for name, score in judgement.metrics.items()
    ]
    return ["", "adapter", "95% interval", "base", "adapter − base", *["majority"] * with_majority], rows


def show_judgement(console: Console, judgement: Judgement, worst: bool = True) -> None:
    say(console, f"Trial {judgement.trial} on {judgement.source}, {counted(judgement.examples, 'example')}:", "bold")
    show_table(console, *score_table(judgement))
    if judgement.classification:
        _show_classes(console, judgement.classification)
    for warning in warnings(judgement):
        say(console, warning, "bold yellow")
    for notice in judgement.notices:
        say(console, f"Note: {notice}", "yellow")
    if judgement.kind == "retain":
        _show_exchanges(console, "Has it forgotten how to answer these?", judgement.answers, ("base", "answer"))
    elif worst:
        _show_exchanges(console, "The worst answers:", judgement.worst, ("reference", "answer"))


def class_table(classes: Classification) -> tuple[list[str], list[list[str]]]:
    """The confusion matrix, or where that would be too large, the commonest mistakes."""
    names = [*(_shortened(label, 24) for label in classes.labels), "(no label)"]
    if len(classes.labels) <= _LABELS_IN_A_MATRIX:
        rows = [[name, *map(str, row)] for name, row in zip(names, classes.confusion, strict=False)]
        return ["right \\ answered", *names], rows
    cells = [(n, r, a) for r, row in enumerate(classes.confusion) for a, n in enumerate(row) if n and a != r]
    commonest = sorted(cells, key=lambda cell: -cell[0])[:_MISTAKES_LISTED]
    return ["right", "answered", "times"], [[names[r], names[a], str(n)] for n, r, a in commonest]


def _show_classes(console: Console, classes: Classification) -> None:
    say(console)
    show_table(console, *class_table(classes))
    base = "" if classes.base_no_label is None else f" (the base model: {classes.base_no_label:,})"
    say(console, f"Answers that are no label: {classes.no_label:,}{base}")


def _show_exchanges(console: Console, title: str, exchanges: Sequence[Exchange], fields: Sequence[str]) -> None:
    if exchanges:
        say(console, f"\n{title}", "bold")
    names = {"prompt": "prompt", "reference": "right", "base": "base", "answer": "adapter"}
    for at, exchange in enumerate(exchanges):
        if at:
            say(console)
        for field in ("prompt", *fields):
            text = _shortened(getattr(exchange, field) or "").replace("\n", "\n" + " " * 11)
            say(console, f"  {names[field]:<8} {text}", "dim" if field == "prompt" else "")


def show_closing(console: Console, judgements: Sequence[Judgement]) -> None:
    """Those that ended the sweep."""
    for judgement in judgements:
        if judgement.kind != "file":
            say(console)
            show_judgement(console, judgement, worst=judgement.kind == "test")
