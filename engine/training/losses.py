"""The losses. Each is a function of the summed log-probabilities of a pass's answers.

Each returns its pass's share of the whole batch's loss, so the shares add up to the same however the batch is split.
To add one, write its function, list it in `LOSSES`, and name it in `engine.config.LossName` and `TAKES`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from engine.config import LossName, TrainConfig
from engine.scores import BAD, GOOD

_SIMPO_MARGIN = 0.5


@dataclass(frozen=True)
class Answers:
    """What a loss is computed from.

    The first three fields have a row for each example, and a `GOOD` and a `BAD` column: 0 where it has no such answer.
    """

    log_probability: Tensor
    reference: Tensor
    tokens: Tensor
    beta: Tensor
    baseline: Tensor
    """KTO's: the mean gain of answers put after other prompts than their own, or 0 if that is negative."""
    batch_answers: Tensor
    batch_good_tokens: Tensor

    @property
    def gain(self) -> Tensor:
        return self.log_probability - self.reference

    @property
    def per_token(self) -> Tensor:
        return self.log_probability / self.tokens.clamp(min=1)

    def mean(self, losses: Tensor) -> Tensor:
        """Return the mean over the batch, of one loss for each answer, or in a single column for each pair."""
        return (losses * (self.tokens > 0)).sum() / self.batch_answers


def _margin(rewards: Tensor) -> Tensor:
    return (rewards[:, GOOD] - rewards[:, BAD])[:, None]


def sft(answers: Answers) -> Tensor:
    return -answers.log_probability[:, GOOD].sum() / answers.batch_good_tokens


def dpo(answers: Answers) -> Tensor:
    return answers.mean(-logsigmoid(answers.beta * _margin(answers.gain)))


def simpo(answers: Answers) -> Tensor:
    return answers.mean(-logsigmoid(answers.beta * _margin(answers.per_token) - _SIMPO_MARGIN))


def orpo(answers: Answers) -> Tensor:
    likely = answers.per_token.clamp(max=-1e-7)  # a certain answer's odds are infinite
    log_odds = likely - torch.log(-torch.expm1(likely))
    return sft(answers) + answers.beta * answers.mean(-logsigmoid(_margin(log_odds)))


def kto(answers: Answers) -> Tensor:
    lead = answers.beta * (answers.gain - answers.baseline)
    return answers.mean(torch.stack([-lead[:, GOOD], lead[:, BAD]], 1).sigmoid())


@dataclass(frozen=True)
class Loss:
    share: Callable[[Answers], Tensor]
    needs_reference: bool = False
    needs_baseline: bool = False

    def rewards(self, answers: Answers) -> Tensor:
        """Return what the loss compares, before `beta` scales it."""
        return answers.gain if self.needs_reference else answers.per_token


LOSSES: dict[LossName, Loss] = {
    "sft": Loss(sft),
    "dpo": Loss(dpo, needs_reference=True),
    "orpo": Loss(orpo),
    "simpo": Loss(simpo),
    "kto": Loss(kto, needs_reference=True, needs_baseline=True),
}


def swing(train: TrainConfig) -> float | None:
    """Return the `preference_swing` of `CurveWatch`: about how much one lost pair adds to the loss. None for `sft`.

    Losses with a reference sum log-probabilities over a whole answer, so their margins reach tens of nats before `beta`
    scales them. The others average over its tokens.
    """
    if train.loss == "sft":
        return None
    return max(1.0, train.beta * (10 if LOSSES[train.loss].needs_reference else 1))
