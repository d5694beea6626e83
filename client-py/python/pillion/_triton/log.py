"""The model's log, which is the daemon's standard error, and how exceptions are worded."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback

from . import process

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Logger:
    INFO, WARNING, ERROR, VERBOSE = "INFO", "WARN", "ERROR", "VERBOSE"

    @staticmethod
    def log(message: str, level: str = INFO) -> None:
        if level != Logger.VERBOSE:
            with contextlib.suppress(OSError):
                print(f"{level} {process.name}: {message}\n", end="", file=sys.stderr, flush=True)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


@functools.cache
def warn_once(message: str) -> None:
    Logger.log_warn(message)


def exception(event: str, error: BaseException) -> None:
    if isinstance(error, process.Refusal):
        return Logger.log_error(f"{event}: {error}")
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    Logger.log_error(f"{event}:\n{''.join(lines).rstrip()}")


def describe(error: BaseException) -> str:
    """Its type, its message, and the last line of the model's own that led to it."""
    if isinstance(error, process.Refusal):
        return str(error)
    kind = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename:
        return f"{kind}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<"))]
    own = [frame for frame in foreign if frame.filename.startswith(process.folder + os.sep)]
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in (own or foreign)[-1:]]
    return f"{kind}: {error}{''.join(places)}"
