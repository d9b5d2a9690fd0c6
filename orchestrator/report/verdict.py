"""Which trial won, how sure that is, and what to do next: the record that every command shows, and its words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.console import Console

from orchestrator.report.text import say
from orchestrator.store.records import Trial

FEWEST_GROUPS = 5
Standing = Literal["clear", "tied", "unconfirmed"]
_RIVALS_DESCRIBED = 3


@dataclass(frozen=True)
class Lead:
    """How far the winner is ahead of one rival. A margin is the lead that this noise could explain."""

    rival: int
    size: float
    sample_margin: float | None
    seed_margin: float | None
    seeds: int
    """How many both ran under. With one, `seed_margin` is borrowed from other rivals."""

    @property
    def margin(self) -> float:
        return math.hypot(self.sample_margin or 0, self.seed_margin or 0)

    @property
    def explained_by(self) -> str | None:
        if self.sample_margin and self.size <= self.sample_margin:
            return "the held-out sample"
        if self.seeds == 1:
            return "the held-out sample" if self.sample_margin == 0 == self.size else None
        if self.size <= (self.seed_margin or 0):
            return "seed noise"
        return "the sample and the seeds together" if self.size <= self.margin else None

    @property
    def standing(self) -> Standing:
        if self.explained_by:
            return "tied"
        tested = self.sample_margin is not None and self.seed_margin is not None
        return "clear" if tested and self.size > self.margin else "unconfirmed"

    def describe(self, metric: str) -> str:
        seeds = f"over {self.seeds} seeds" if self.seeds > 1 else "under one seed"
        if self.size < 0:
            return f"Trial {self.rival} is the better by {-self.size:.3g} in {metric} {seeds}."
        lead = f"The lead over trial {self.rival} is {self.size:.3g} in {metric} {seeds}"
        if cause := self.explained_by:
            return f"{lead}, and {cause} could explain that (the margin is {self.margin:.3g})."
        if self.standing == "clear":
            return f"{lead}: more than noise (the margin is {self.margin:.3g})."
        if self.sample_margin:
            return f"{lead}: more than the held-out sample explains, but it may be that seed's luck."
        return f"{lead}: more than seed noise." if self.seeds > 1 else f"{lead}."


def standing_of(leads: Sequence[Lead]) -> Standing:
    found = {lead.standing for lead in leads}
    return "tied" if "tied" in found else "clear" if found == {"clear"} else "unconfirmed"


@dataclass(frozen=True)
class Advice:
    text: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text} {self.command}" if self.command else self.text


@dataclass(frozen=True)
class Verdict:
    winner: Trial
    metric: str
    leads: Sequence[Lead] = ()
    """From the runner-up down."""
    caveats: Sequence[str] = ()
    """What could not be tested, and why."""
    cheapest: int | None = None
    advice: Sequence[Advice] = field(default=())

    @property
    def standing(self) -> Standing:
        return standing_of(self.leads)

    def rivals(self, standing: Standing) -> list[int]:
        return [lead.rival for lead in self.leads if lead.standing == standing]

    @property
    def headline(self) -> str:
        who = f"Trial {self.winner.number}"
        if self.standing == "tied":
            return f"{who} is tied with {numbered(self.rivals('tied'))}"
        return f"{who} is the clear winner" if self.standing == "clear" else f"{who} leads, but that is unconfirmed"

    def reasons(self) -> Iterator[str]:
        """The rivals that decide the standing. Of those that are clearly beaten, only the nearest."""
        deciding = [lead for lead in self.leads if lead.standing == self.standing]
        for lead in deciding[: _RIVALS_DESCRIBED if self.standing == "tied" else 1]:
            yield lead.describe(self.metric)
        yield from self.caveats

    def public(self) -> dict[str, Any]:
        """As `best --json` prints it."""
        return {
            "trial": self.winner.number,
            "params": self.winner.params,
            "verdict": self.standing,
            "tied_with": self.rivals("tied"),
            "advice": list(map(str, self.advice)),
            "commands": [advice.command for advice in self.advice if advice.command],
            "reasons": list(self.reasons()),
            "cheapest": self.cheapest,
            "objective": self.metric,
            "metrics": self.winner.public_metrics(),
            "leads": [vars(lead) | {"verdict": lead.standing} for lead in self.leads],
        }


def numbered(numbers: Sequence[int]) -> str:
    *first, last = numbers
    return f"trials {', '.join(map(str, first))} and {last}" if first else f"trial {last}"


def show_verdict(console: Console, verdict: Verdict) -> None:
    say(console, f"\nVerdict: {verdict.headline}.", "bold green" if verdict.standing == "clear" else "bold yellow")
    for reason in verdict.reasons():
        say(console, f"  {reason}")
    for at, advice in enumerate(verdict.advice):
        say(console, "\n" * (not at) + f"- {advice.text}")
        if advice.command:
            say(console, f"    {advice.command}", "cyan")
