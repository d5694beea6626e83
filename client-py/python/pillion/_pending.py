from __future__ import annotations

from collections.abc import Generator
from typing import Any

from . import _native
from ._request import Request
from ._result import Result
from ._watcher import Watcher


class Pending:
    """A request in flight, from `Model.submit`. It can be awaited, and dropping it cancels it."""

    def __init__(self, native: _native.Pending, request: Request | None, watcher: Watcher) -> None:
        self._native, self._request, self._watcher = native, request, watcher
        self._result: Result | None = None

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the answer.

        After `timeout` seconds it raises `TimeoutError`, and the request goes on.
        """
        if self._result is None:
            if not self._native.wait(timeout):
                raise TimeoutError(f"no answer came within {timeout} s; the request goes on")
            answer = self._native.answer()
            self._result = answer if self._request is None else self._request.finish(answer)
        return self._result

    def done(self) -> bool:
        """Whether `result` would return at once."""
        if not self._native.is_done():
            self._watcher.advance()
        return self._native.is_done()

    def cancel(self) -> None:
        """Unless the answer is here already, fails the request with `Cancelled`."""
        self._native.cancel()
        self._watcher.advance()

    def __await__(self) -> Generator[Any, None, Result]:
        if not self._native.is_done():
            yield from self._watcher.wait(self._native).__await__()
        return self.result()
