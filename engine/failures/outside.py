"""Telling a lost mount or a server's outage from a failure that a trial's settings caused."""

import errno

# These have modes of their own.
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)
# By name, since the Hub's client has changed its HTTP library more than once.
_NETWORK = {"ConnectionError", "TimeoutError", "TransportError", "LocalEntryNotFoundError", "FileNotFoundError"}


def outside_cause(error: BaseException | None) -> BaseException | None:
    """The error of a file system or a network that this one was raised from, if any."""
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
