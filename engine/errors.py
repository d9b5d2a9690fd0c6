"""The errors that reach a user as a message, with no traceback."""

from typing import Self


class FinesweepError(Exception):
    """The base of finesweep's errors. Raised directly, it means that the work failed."""

    exit_status = 1
    result: object = None
    """What the call would have returned, where it got that far."""

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle with the finished message, which a subclass's constructor would wrap again."""
        return type(self).__new__, (type(self), *self.args), {"result": self.result}

    def with_result(self, result: object) -> Self:
        self.result = result
        return self


class InputError(FinesweepError):
    """A spec, file or argument is wrong. The message says what, where, and what to do."""

    exit_status = 2


class UnclearColumnsError(InputError):
    """`init` cannot tell what to train on. The `result` lists the `columns`, and offers a `prompt` and a `response`."""


class RequirementError(FinesweepError):
    """The work was done, and its result misses a `--require`."""

    exit_status = 3


class DiskFullError(FinesweepError):
    def __init__(self, detail: str) -> None:
        super().__init__(
            f"the disk is full ({detail}). Nothing that finished is lost. Free some space, perhaps with "
            "`finesweep clean`, and run the same command again to resume."
        )


class OutsideError(FinesweepError):
    """Something that no setting caused, and that would fail every trial alike."""

    def __init__(self, detail: str, remedy: str = "Put that right.") -> None:
        super().__init__(
            f"the sweep has stopped, and no trial was spent on this: {detail.rstrip('.')}.\n{remedy} "
            "Then run the same command again to resume."
        )
