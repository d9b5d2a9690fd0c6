"""Being a guest in the caller's process."""

import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from engine import QUIET

P = ParamSpec("P")
R = TypeVar("R")
# What each is quietened to while we run, and the level that importing its library gives it.
_LOGGERS = {
    "mlflow": (logging.CRITICAL, logging.INFO),
    "alembic": (logging.CRITICAL, logging.NOTSET),
    "urllib3": (logging.CRITICAL, logging.NOTSET),
    "optuna": (logging.ERROR, logging.INFO),
}


def hosted(function: Callable[P, R]) -> Callable[P, R]:
    """Afterwards the environment, the import path and the libraries' log levels are as they were."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        environment, path = dict(os.environ), list(sys.path)
        levels = {name: logging.getLogger(name).level for name in _LOGGERS if name in sys.modules}
        os.environ.update(QUIET)
        for name in levels:
            logging.getLogger(name).setLevel(_LOGGERS[name][0])
        try:
            return function(*arguments, **options)
        finally:
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)
            sys.path[:] = path
            for name in _LOGGERS.keys() & sys.modules.keys():
                logging.getLogger(name).setLevel(levels.get(name, _LOGGERS[name][1]))

    return call
