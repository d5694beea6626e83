"""A session's model, kept so that it can be loaded again.

Requests go by name, and a name such as `model` may pass to another model at any time. So a
session's model is named by a digest of its content and settings, which no other model comes by.
"""

from __future__ import annotations

import os
import re
import stat
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import _settings
from .._client import Client
from .._errors import Error, InvalidRequest, ModelError, NotFound, PermissionDenied
from .._model import Model

_CHUNK_BYTES = 1 << 20
# How protobuf spells the entry that names a file of external weights: its key, then a length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")
_LONGEST_ENTRY = 1 << 15

_Stamp = tuple[int, int, int, int]


class ModelBytes:
    """A model that was given as bytes."""

    def __init__(self, content: bytes, settings: Mapping[str, Any]) -> None:
        self._content, self._settings = content, settings
        self._name = _name_for([content], settings)

    def original(self) -> bytes:
        """What another runtime can open."""
        return self._content

    def load(self, client: Client) -> Model:
        """Has the daemon serve it, if it does not yet."""
        return client.load(self._content, name=self._name, **self._settings)


class ModelFile:
    """A model in a file, which is held open so that it may be deleted or renamed."""

    def __init__(self, path: str, settings: Mapping[str, Any]) -> None:
        self._path, self._settings = os.path.join(os.getcwd(), path), settings
        self._weights: dict[str, _Stamp | None] = {}
        try:
            # Opening a FIFO would block.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, descriptor).atexit = False
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise InvalidRequest(f"expected a model's file, but {path!r} is not a file")
            self._held = f"/proc/self/fd/{descriptor}"
            self._stamp = _stamp(descriptor)
            self._name = _name_for(self._content(descriptor), settings)
        except OSError as cause:
            raise _error_kind(cause)(f"cannot read {path!r}: {cause}") from None

    def original(self) -> str:
        """What another runtime can open."""
        path = self._unchanged_path()
        if path is None:
            raise self._lost()
        return path

    def load(self, client: Client) -> Model:
        """Has the daemon serve it, if it does not yet."""
        path = self._unchanged_path()
        if path is None:
            try:
                return client.model(self._name)
            except NotFound:
                raise self._lost() from None
        model = client.load(path, name=self._name, **self._settings)
        if self._unchanged_path() is None or _stamp(path) not in (self._stamp, None):
            client.unload(self._name)
            raise ModelError(f"{self._path!r} changed while it was being loaded; open it again")
        return model

    def _unchanged_path(self) -> str | None:
        if any(_stamp(path) != stamp for path, stamp in self._weights.items()):
            return None
        # External weights are looked for beside the path.
        paths = [self._path] if self._weights else [self._path, self._held]
        return next((path for path in paths if _stamp(path) == self._stamp), None)

    def _lost(self) -> ModelError:
        return ModelError(
            f"the model must be loaded again, but {self._path!r} or its external weights have "
            "changed since this session opened it; make a new session"
        )

    def _content(self, descriptor: int) -> Iterator[bytes]:
        """The file's bytes, then those of its external weights."""
        locations: set[str] = set()
        overlap = b""
        for chunk in _chunks(descriptor):
            locations.update(_locations(overlap + chunk))
            overlap = chunk[-_LONGEST_ENTRY:]
            yield chunk
        for location in sorted(locations):
            path = os.path.join(os.path.dirname(self._path), location)
            # The pattern also matches metadata, and the daemon reads nothing outside the folder.
            is_inside = not os.path.isabs(location) and ".." not in location.split("/")
            if is_inside and os.path.isfile(path):
                with open(path, "rb") as weights:
                    self._weights[path] = _stamp(weights.fileno())
                    yield from _chunks(weights.fileno())


def _name_for(content: Iterable[bytes], settings: Mapping[str, Any]) -> str:
    # It loads OpenSSL, which `import pillion` should not wait for.
    import hashlib

    digest = hashlib.sha256(repr(sorted(_settings.encode(settings))).encode())
    for chunk in content:
        digest.update(chunk)
    return f"session-{digest.hexdigest()[:20]}"


def _chunks(descriptor: int) -> Iterator[bytes]:
    return iter(lambda: os.read(descriptor, _CHUNK_BYTES), b"")


def _locations(content: bytes) -> Iterator[str]:
    for match in _LOCATION.finditer(content):
        length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(match[1]))
        location = content[match.end() : match.end() + length]
        if len(location) == length:
            yield os.fsdecode(location)


def _stamp(file: str | int) -> _Stamp | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _error_kind(cause: OSError) -> type[Error]:
    if isinstance(cause, FileNotFoundError):
        return NotFound
    return PermissionDenied if isinstance(cause, PermissionError) else InvalidRequest
