"""The library's own logger. It adds no handler and leaves the root logger alone; TENSORSAN_LOG sets its level."""

import logging
import os

from tensorsan._streams import ignoring_write_errors

_LEVELS = ("debug", "info", "warning", "error", "critical")


def logger_named(name: str) -> logging.Logger:
    """A logger that reaches stderr if logging is not set up. Logging's own fallback drops all below a warning."""
    logger = logging.getLogger(name)

    def show_if_unhandled(record: logging.LogRecord) -> bool:
        fallback = logging.lastResort
        if fallback and record.levelno < fallback.level and not logger.hasHandlers():
            fallback.handle(record)
        return True

    def handle(record: logging.LogRecord) -> None:
        with ignoring_write_errors():
            type(logger).handle(logger, record)

    logger.addFilter(show_if_unhandled)
    # On the logger and not on a handler, since the handlers are the program's.
    logger.handle = handle  # type: ignore[method-assign]
    return logger


log = logger_named("tensorsan")

if (_level := os.environ.get("TENSORSAN_LOG", "").strip().lower()) in _LEVELS:
    log.setLevel(_level.upper())
elif _level:
    log.warning("TENSORSAN_LOG is %r, and is ignored; the choices are %s", _level, ", ".join(_LEVELS))
