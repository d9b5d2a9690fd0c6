"""How far a serving program's answers are the adapter's."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.protocol import Answer
from engine.serving import Probe
from orchestrator.base.reporter import Notice
from orchestrator.metrics.scoring import answer_metrics
from orchestrator.metrics.table import Metric

# Where two tokens are nearly tied, half precision alone changes an answer now and then.
_ENOUGH = 0.9


@dataclass(frozen=True)
class Served:
    answers: list[str]
    misread: int
    """How many prompts became other tokens than in training."""
    loss: float | None = None


@dataclass(frozen=True)
class Agreement:
    program: str
    questions: int
    same_answers: int
    misread_prompts: int
    metrics: dict[str, dict[str, float]]
    """Each metric's value, under the keys `adapter` and `served`."""

    def notices(self, remedy: str) -> list[Notice]:
        scores = "".join(
            f" {name} is {value['served']:.4f}, against {value['adapter']:.4f}." for name, value in self.metrics.items()
        )
        text = f"{self.program} gives the adapter's answer to {self.same_answers} of {self.questions} questions."
        notices = [Notice(text + scores, self.same_answers < _ENOUGH * self.questions)]
        if self.misread_prompts:
            text = f"{self.program} makes other tokens of {self.misread_prompts} of those prompts than training did."
            notices.append(Notice(f"{text} {remedy}", True))
        return notices


def compare(program: str, probes: Sequence[Probe], served: Served, metrics: Sequence[Metric]) -> Agreement:
    own = [probe.answer for probe in probes]

    def scores(answers: Sequence[str]) -> dict[str, float]:
        pairs = zip(probes, answers, strict=True)
        known = [Answer(prompt="", reference=p.reference, answer=answer) for p, answer in pairs if p.reference]
        return answer_metrics(metrics, known) if known else {}

    before = scores(own)
    after = scores(served.answers)
    same = sum(ours.strip() == theirs.strip() for ours, theirs in zip(own, served.answers, strict=True))
    values = {name: {"adapter": before[name], "served": after[name]} for name in before}
    return Agreement(program, len(probes), same, served.misread, values)
