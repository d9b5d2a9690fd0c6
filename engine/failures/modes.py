"""The types that describe a failure, and recognising one that no setting caused."""

import errno
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

Mode = Literal[
    "oom_device",
    "oom_host",
    "nonfinite",
    "loss_collapse",
    "divergence",
    "no_gradient",
    "dtype_mismatch",
    "device_mismatch",
    "unsupported",
    "bad_config",
    "bad_data",
    "bad_model",
    "environment",
    "timeout",
    "crash",
    "disk_full",
    "unknown",
]
Phase = Literal["load", "data", "train", "eval", "save"]
OUT_OF_MEMORY: tuple[Mode, Mode] = ("oom_device", "oom_host")

# These have modes of their own.
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)
# By name, since the Hub's client has changed its HTTP library more than once.
_NETWORK = {"ConnectionError", "TimeoutError", "TransportError", "LocalEntryNotFoundError", "FileNotFoundError"}


@dataclass(frozen=True)
class Finding:
    """What a rule saw. It has a remedy only when the rule knows better than its mode's general one."""

    mode: Mode
    evidence: str
    remedy: str = ""
    in_update: bool = False
    """The optimizer's update went wrong, not the pass before it."""


class Failure(BaseModel, frozen=True):
    """Why a trial ended."""

    mode: Mode
    phase: Phase
    step: int
    evidence: str
    remedy: str
    in_update: bool = Field(False, exclude=True)


class TrialError(Exception):
    """Ends a trial, for a reason that the engine has already named."""

    def __init__(
        self, mode: Mode, evidence: str, remedy: str = "", step: int | None = None, in_update: bool = False
    ) -> None:
        super().__init__(evidence)
        self.finding = Finding(mode, evidence, remedy, in_update)
        self.step = step


class FastPathError(Exception):
    """One of our own optimisations went wrong. The trial goes on without it."""

    def __init__(self, evidence: str, needs_plain_plan: bool = False) -> None:
        """With `needs_plain_plan`, go straight to the plain plan: the fault shows only after a whole training."""
        super().__init__(evidence)
        self.needs_plain_plan = needs_plain_plan


def outside_cause(error: BaseException | None) -> BaseException | None:
    """Return the error of a file system or a network that this one was raised from, if any."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):  # a server that answers "not found" is working
            return error if status >= 500 or status in (408, 429) else None
        if _NETWORK & {kind.__name__ for kind in type(error).__mro__}:
            return error
        if isinstance(error, OSError) and error.errno:
            return None if error.errno in _EXHAUSTED else error
        error = error.__cause__
    return None
