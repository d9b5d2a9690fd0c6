"""A comparison of candidates, on a terminal and as a page."""

from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console

from engine.errors import InputError
from engine.files import write_whole
from engine.units import counted
from orchestrator.metrics.table import format_score
from orchestrator.report.terminal import say, show_table
from orchestrator.results.between_sweeps import Comparison, Entry
from orchestrator.results.changes import Changes
from orchestrator.spec.writing import describe_params

_PARTS_IN_A_TERMINAL = 12
_ROWS_IN_A_TERMINAL = 3
_CHARACTERS_IN_A_TERMINAL = 100
_ROWS_ON_A_PAGE = 200
Table = tuple[list[str], list[list[str]]]


def _score(name: str, entry: Entry) -> str:
    value = entry.metrics.get(name)
    return f"{value or 0:,.0f}" if name == "steps" else format_score(name, value)


def score_table(found: Comparison) -> Table:
    entries = found.entries
    first, *others = found.shown
    columns = {
        "candidate": [entry.name for entry in entries],
        "trial": [str(entry.trial.number) if entry.trial else "" for entry in entries],
        first: [_score(first, entry) for entry in entries],
        "95% interval": [" to ".join(format_score(first, end) for end in entry.interval or ()) for entry in entries],
        **{name: [_score(name, entry) for entry in entries] for name in others},
        "settings": [describe_params(entry.trial.params) if entry.trial else "" for entry in entries],
    }
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return list(filled), [list(row) for row in zip(*filled.values(), strict=True)]


def parts_table(changes: Changes) -> Table:
    rows = [[part.name, f"{part.rows:,}", f"{part.fixed:,}", f"{part.broke:,}"] for part in changes.parts]
    return [changes.by or "", "rows", "fixed", "broke"], rows


def summary(changes: Changes) -> str:
    fixed = counted(len(changes.fixed), "row")
    return f"Against {changes.rival}, {changes.name} fixed {fixed} and broke {len(changes.broke):,}"


def _brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _CHARACTERS_IN_A_TERMINAL else f"{text[:_CHARACTERS_IN_A_TERMINAL]}…"


def show_candidates(console: Console, found: Comparison) -> None:
    show_table(console, *score_table(found))
    say(console)
    if not found.obstacle:
        say(console, f"{found.headline}. {found.scope}", "bold")
    for sentence in found.sentences():
        say(console, sentence)
    for changes in found.changes:
        say(console, f"\n{summary(changes)}.", "bold")
        if changes.parts and (changes.fixed or changes.broke):
            headers, rows = parts_table(changes)
            show_table(console, headers, rows[:_PARTS_IN_A_TERMINAL])
        for row in changes.broke[:_ROWS_IN_A_TERMINAL]:
            say(console, f"  Broke: {_brief(row.prompt)}")
            for who, text in (("reference", row.reference), (changes.rival, row.before), (changes.name, row.after)):
                say(console, f"    {who}: {_brief(text)}")


def write_candidates_page(found: Comparison, out: Path) -> None:
    from orchestrator.report.page import fill  # loads matplotlib, which takes a second

    page = fill(
        "candidates.html.jinja",
        found=found,
        scores=score_table(found),
        changes=[(one, summary(one), parts_table(one)) for one in found.changes],
        is_clear=bool(found.leads) and all(lead.standing == "clear" for lead in found.leads),
        most_rows=_ROWS_ON_A_PAGE,
        written=datetime.now(UTC),
    )
    try:
        write_whole(out.resolve(), page)
    except PermissionError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from error
