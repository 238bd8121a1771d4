"""From TensorRT's logger to `logging`, and back."""

import functools
import logging
from types import ModuleType
from typing import Any

from tensorsan._log import logger_named
from tensorsan.status._required import remember
from tensorsan.tensorrt._flavours import implementation, interface

LOG = logger_named("tensorsan.tensorrt")
FROM_TENSORRT = {"from_tensorrt": True}
"""Marks a record, so that a Handler does not send it back."""

_LEVELS = {
    "INTERNAL_ERROR": logging.CRITICAL,
    "ERROR": logging.ERROR,
    "WARNING": logging.WARNING,
    "INFO": logging.INFO,
    "VERBOSE": logging.DEBUG,
}


class Logger:
    """It holds no state of its own, so any number of threads may call it."""

    def __init__(self, target: logging.Logger) -> None:
        self._target = target

    def log(self, severity: Any, msg: str) -> None:
        level, message = _LEVELS.get(severity.name, logging.ERROR), msg.rstrip("\n")
        if level >= logging.ERROR:
            remember(message)
        self._target.log(level, message, extra=FROM_TENSORRT)


def logger(trt: ModuleType | None = None, *, to: logging.Logger | None = None) -> Any:
    """Return an ILogger that feeds `logging`: the logger `to`, or else the one named "tensorsan.tensorrt"."""
    return _the_logger(interface(trt, "ILogger"), to or LOG)


@functools.cache
def _the_logger(base: type, target: logging.Logger) -> Any:
    """TensorRT keeps the address of the first logger that it is given for good, and warns of any other."""
    return implementation(Logger, base)(target)


class Handler(logging.Handler):
    """Writes records into an application's own ILogger, as a plugin should."""

    def __init__(self, logger: Any, level: int | str = logging.NOTSET) -> None:
        if not hasattr(logger, "Severity"):
            raise TypeError(f"a Handler writes to one of TensorRT's ILoggers, not to {logger!r}")
        super().__init__(level)
        self._logger = logger

    def filter(self, record: logging.LogRecord) -> Any:
        return not hasattr(record, "from_tensorrt") and super().filter(record)

    def emit(self, record: logging.LogRecord) -> None:
        name = next((name for name, level in _LEVELS.items() if record.levelno >= level), "VERBOSE")
        try:
            self._logger.log(getattr(self._logger.Severity, name), self.format(record))
        except Exception:
            self.handleError(record)
