"""How good answers fare against bad ones. Arrays have a row for each example, and a `GOOD` and a `BAD` column."""

import numpy as np

from engine.data.cutting import BAD, GOOD


def comparisons(rewards: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each bad answer, the share of its rivals that beat it, and their mean lead. A tie is not a win.

    A pair's rejected answer has one rival, the chosen one. An answer that is only marked bad has every good answer.
    """
    good = np.sort(rewards[present[:, GOOD], GOOD])
    if not len(good):
        return np.zeros(0), np.zeros(0)
    own, paired = rewards[present[:, BAD]], present[present[:, BAD], GOOD]
    beaten_by = 1 - np.searchsorted(good, own[:, BAD], side="right") / len(good)
    wins = np.where(paired, own[:, GOOD] > own[:, BAD], beaten_by)
    return wins, np.where(paired, own[:, GOOD], good.mean()) - own[:, BAD]


def summarise(rewards: np.ndarray, present: np.ndarray) -> dict[str, float]:
    """Leaves out what these answers cannot show, as when all of a batch's are good."""
    wins, margins = comparisons(rewards, present)
    values = {
        "reward_chosen": rewards[present[:, GOOD], GOOD],
        "reward_rejected": rewards[present[:, BAD], BAD],
        "reward_margin": margins,
        "preference_accuracy": wins,
    }
    return {name: float(found.mean()) for name, found in values.items() if len(found)}
