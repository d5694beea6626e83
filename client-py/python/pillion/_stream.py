from __future__ import annotations

from . import _native
from ._errors import Cancelled
from ._request import Request
from ._result import Result
from ._watcher import Watcher


class Stream:
    """The parts of one request in order, from `Model.stream`, for `for` or `async for`.

    Dropping it cancels the request, and so does cancelling a task that awaits a part.
    """

    def __init__(self, native: _native.Stream, request: Request, watcher: Watcher) -> None:
        self._native, self._request, self._watcher = native, request, watcher
        self._is_closed = False

    def close(self) -> None:
        """Cancels the request, and ends the iteration. Parts that were taken stay valid."""
        self._is_closed = True
        self._native.cancel()
        self._watcher.advance()

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Result:
        part = self._take()
        if part is None:
            raise StopIteration
        return part

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Result:
        while not self._native.is_done():
            await self._watcher.wait(self._native)
        part = self._take()
        if part is None:
            raise StopAsyncIteration
        return part

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _take(self) -> Result | None:
        try:
            answer = None if self._is_closed else self._native.next()
        except Cancelled:
            # Another thread may have closed it during the wait.
            if not self._is_closed:
                raise
            return None
        return None if answer is None else self._request.finish(answer)
