"""A trial's states, and every way from one to another. `Trial.move` is the only place that changes a state."""

from typing import Literal

State = Literal["complete", "pruned", "failed", "running", "paused", "interrupted"]
Transition = Literal["start", "complete", "fail", "pause", "prune", "interrupt"]

FINISHED: tuple[State, ...] = ("complete", "pruned", "failed")

TRANSITIONS: dict[Transition, tuple[tuple[State, ...], State]] = {
    # A worker takes it. A new trial is `running` from the moment that it is recorded.
    "start": (("running", "paused", "interrupted"), "running"),
    # Its adapter is in the store, and has been scored.
    "complete": (("running",), "complete"),
    # Its settings failed, no device can run it, or its model has left the space.
    "fail": (("running", "interrupted", "paused"), "failed"),
    # It has come to a rung, and waits there to be promoted.
    "pause": (("running", "interrupted", "paused"), "paused"),
    # A pruner stopped it, or the sweep ended without promoting it.
    "prune": (("running", "interrupted", "paused"), "pruned"),
    # Its worker or the sweep has gone. A failure is taken back before it is recorded, if another device may do better.
    "interrupt": (("running", "interrupted", "paused", "failed"), "interrupted"),
}


def next_state(state: State, transition: Transition) -> State:
    sources, target = TRANSITIONS[transition]
    if state not in sources:
        raise RuntimeError(f"a trial that is {state} cannot {transition}")
    return target
