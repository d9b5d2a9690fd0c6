"""The errors that reach a user as a message, with no traceback."""


class FinesweepError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(FinesweepError):
    """A spec, file or argument is wrong. The message says what, where, and what to do."""

    exit_status = 2
