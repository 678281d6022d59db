"""Logging through the standard logger named `pypto`, and the assertion helpers."""

from __future__ import annotations

import builtins
import logging
import os
import sys
import warnings
from typing import TYPE_CHECKING, NoReturn

from pypto.error import InternalError, PyptoWarning
from pypto.language.enums import LogLevel
from pypto.tracing.control_flow.raising import raises_for_the_program
from pypto.tracing.control_flow.statements import require

_SEVERITIES = {
    LogLevel.DEBUG: logging.DEBUG,
    LogLevel.INFO: logging.INFO,
    LogLevel.WARN: logging.WARNING,
    LogLevel.ERROR: logging.ERROR,
    LogLevel.FATAL: logging.CRITICAL,
    LogLevel.EVENT: logging.CRITICAL + 1,
    LogLevel.NONE: logging.CRITICAL + 2,
}

logger = logging.getLogger("pypto")


class _Stderr(logging.Handler):
    """Prints until the application sets up logging itself. Python's own last resort would drop debug and info."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            print(f"[pypto {record.levelname}] {self.format(record)}", file=sys.stderr)


def _name_events(record: logging.LogRecord) -> bool:
    # A filter rather than `addLevelName`, which would rename the level for every library in the process.
    if record.levelno == _SEVERITIES[LogLevel.EVENT]:
        record.levelname = "EVENT"
    return True


def _initial_level() -> LogLevel:
    text = os.environ.get("ASCEND_GLOBAL_LOG_LEVEL", "")
    if text in ("0", "1", "2", "3"):
        return LogLevel(int(text))
    if text:
        warnings.warn(
            f"ignoring ASCEND_GLOBAL_LOG_LEVEL={text}: expected 0 (debug) to 3 (error)",
            PyptoWarning,
            stacklevel=2,
        )
    return LogLevel.WARN


def set_log_level(level: LogLevel | int) -> None:
    """Drops messages below `level`; `LogLevel.NONE` drops them all."""
    logger.setLevel(_SEVERITIES[LogLevel(level)])


def get_log_level() -> LogLevel:
    return next((level for level, at in _SEVERITIES.items() if at >= logger.getEffectiveLevel()), LogLevel.NONE)


def _log(level: LogLevel, message: object) -> None:
    logger.log(_SEVERITIES[level], message, stacklevel=3)  # the record names the line that called `log_*`


def log_debug(message: object) -> None:
    _log(LogLevel.DEBUG, message)


def log_info(message: object) -> None:
    _log(LogLevel.INFO, message)


def log_warn(message: object) -> None:
    _log(LogLevel.WARN, message)


def log_error(message: object) -> None:
    _log(LogLevel.ERROR, message)


def log_fatal(message: object) -> None:
    """Logs only: the program goes on."""
    _log(LogLevel.FATAL, message)


def log_event(message: object) -> None:
    _log(LogLevel.EVENT, message)


@raises_for_the_program
def check(cond: object, msg: str) -> None:
    """Raises `ValueError` unless `cond` holds: for mistakes of the caller. A run-time `cond` is tested at each call."""
    if not require(cond, ValueError, msg):
        raise ValueError(msg)


def internal_check(cond: object, msg: str) -> None:
    """Raises `InternalError` unless `cond` holds: for broken invariants."""
    if not cond:
        raise InternalError(msg)


@raises_for_the_program
def raise_error(type_name: str, msg: str) -> NoReturn:
    """Raises the exception named `type_name`: a built-in one, or `InternalError`."""
    kind = InternalError if type_name == "InternalError" else getattr(builtins, type_name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        raise kind(msg)
    raise ValueError(f"unknown error type {type_name!r} for the message: {msg}")


if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    _OURS = (name for name, value in list(vars().items()) if getattr(value, "__module__", "") == __name__)
    __all__ = [name for name in _OURS if not name.startswith("_")]

logger.addFilter(_name_events)
logger.addHandler(_Stderr())
if logger.level == logging.NOTSET:  # the application may have chosen one before importing us
    set_log_level(_initial_level())
