"""A session's model, kept so that it can be loaded again."""

from __future__ import annotations

import os
import stat
import weakref

from .._errors import Error, InvalidRequest, ModelError, NotFound, PermissionDenied


class ModelBytes:
    """A model that was given as bytes."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def original(self) -> bytes:
        return self._content


class ModelFile:
    """A model in a file, which is held open so that it may be deleted or renamed."""

    def __init__(self, path: str) -> None:
        self._path = os.path.join(os.getcwd(), path)
        try:
            # Opening a FIFO would block.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as cause:
            raise _error_kind(cause)(f"cannot read {path!r}: {cause}") from None
        weakref.finalize(self, os.close, descriptor).atexit = False
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise InvalidRequest(f"expected a model's file, but {path!r} is not a file")
        self._held, self._stamp = f"/proc/self/fd/{descriptor}", _stamp(descriptor)

    def original(self) -> str:
        """A path to it as it was. Its own comes first, as external weights lie beside that."""
        for path in (self._path, self._held):
            if _stamp(path) == self._stamp:
                return path
        raise changed()


def changed() -> ModelError:
    return ModelError(
        "the model must be loaded again, but its file or its external weights have changed since "
        "this session opened it; make a new session"
    )


def _stamp(file: str | int) -> tuple[int, int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _error_kind(cause: OSError) -> type[Error]:
    if isinstance(cause, FileNotFoundError):
        return NotFound
    return PermissionDenied if isinstance(cause, PermissionError) else InvalidRequest
