"""Triton's two kinds of error: one that is raised, and one that a response carries."""

from __future__ import annotations

from .. import Error, InvalidRequest, ModelError
from .datatypes import to_text


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = 0, 1, 2, 3
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = 4, 5, 6, 7

    def __init__(self, message: object, code: int = INTERNAL) -> None:
        self._message, self._code = to_text(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __str__(self) -> str:
        return self._message


_CODES = {
    "InvalidRequest": TritonError.INVALID_ARG,
    "NotFound": TritonError.NOT_FOUND,
    "Overloaded": TritonError.UNAVAILABLE,
    "DeadlineExceeded": TritonError.UNAVAILABLE,
    "Unavailable": TritonError.UNAVAILABLE,
    "Cancelled": TritonError.CANCELLED,
}


def to_triton(error: Error) -> TritonError:
    return TritonError(error, _CODES.get(type(error).__name__, TritonError.INTERNAL))


def from_triton(error: TritonError) -> Error:
    """A provider can fail in only these two ways."""
    kind = InvalidRequest if error.code() == TritonError.INVALID_ARG else ModelError
    return kind(error.message())
