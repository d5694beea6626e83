"""One request's answers, on their way from the model's threads to the provider's."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator

from .. import DeviceTensor, Error, ModelError
from .arrays import Data

Outputs = dict[str, Data]

_CAPACITY = 64 << 20
# What a part and a string count for beyond their bytes, so that small ones are bounded too.
_PART_COST, _STRING_COST = 4096, 64


class Mailbox:
    """Parts, and then an end, which may be an error. The first end stands."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._has_ended = False
        self._error: Error | None = None
        self._parts: deque[tuple[Outputs, int]] = deque()
        self._size = 0
        # Reentrant, since the collector may drop a sender on a thread that holds it.
        self._changed = threading.Condition(threading.RLock())

    def put(self, part: Outputs, patience: float | None) -> None:
        """Waits while it is full, and cancels the request after `patience` seconds of that."""
        size = _PART_COST + sum(map(_size_of, part.values()))
        with self._changed:
            if not self._changed.wait_for(self._has_room, patience):
                self.cancel(f"its reader stalled for {patience} s, which held up other requests")
            if not self._has_ended:
                self._parts.append((part, size))
                self._size += size
                self._changed.notify_all()

    def end(self, error: Error | None = None) -> None:
        with self._changed:
            if not self._has_ended:
                self._has_ended, self._error = True, error
                self._changed.notify_all()

    def cancel(self, reason: str) -> None:
        with self._changed:
            self.is_cancelled |= not self._has_ended
            self.end(ModelError(reason))

    def discard(self) -> None:
        """For a reader that has gone. The model may keep the sender for long."""
        with self._changed:
            self.cancel("its reader has gone")
            self._parts.clear()

    def __iter__(self) -> Iterator[Outputs]:
        while (part := self._take()) is not None:
            yield part
        if self._error is not None:
            raise self._error

    def _has_room(self) -> bool:
        return self._size < _CAPACITY or self._has_ended

    def _take(self) -> Outputs | None:
        with self._changed:
            self._changed.wait_for(lambda: self._parts or self._has_ended)
            if not self._parts:
                return None
            part, size = self._parts.popleft()
            self._size -= size
            self._changed.notify_all()
            return part


def _size_of(array: Data) -> int:
    if isinstance(array, DeviceTensor):
        # Only a request's one response stays there.
        return 0
    if array.dtype != object:
        return array.nbytes
    return sum(len(string) + _STRING_COST for string in array.flat)
