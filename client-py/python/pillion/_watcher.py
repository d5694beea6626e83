"""Lets event loops wait for requests in flight."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    import asyncio


class Watcher:
    """Reads one connection for every event loop that awaits it."""

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._lock = threading.RLock()
        self._waiting: dict[asyncio.Future[None], _native.Pending | _native.Stream] = {}
        self._loops: dict[asyncio.AbstractEventLoop, int] = {}

    def advance(self) -> None:
        self._client.progress()
        if not self._waiting:
            return
        with self._lock:
            done = [future for future, pending in self._waiting.items() if pending.is_done()]
            for future in done:
                del self._waiting[future]
        for future in done:
            loop = future.get_loop()
            if loop is _running_loop():
                _wake(future)
            elif not loop.is_closed():
                loop.call_soon_threadsafe(_wake, future)

    async def wait(self, pending: _native.Pending | _native.Stream) -> None:
        loop, descriptor = _running_loop(), self._client.fileno()
        if loop is None:
            raise RuntimeError("a request can only be awaited in an asyncio event loop")
        future = loop.create_future()
        with self._lock:
            self._waiting[future] = pending
            self._loops[loop] = self._loops.get(loop, 0) + 1
        try:
            if self._loops[loop] == 1:
                loop.add_reader(descriptor, self.advance)
            # Another thread may have read the answer since it was last looked for.
            if not pending.is_done():
                await future
        except BaseException:
            if isinstance(pending, _native.Pending):
                pending.revoke()
            else:
                pending.cancel()
            raise
        finally:
            with self._lock:
                self._waiting.pop(future, None)
                self._loops[loop] -= 1
                if self._loops[loop] == 0:
                    del self._loops[loop]
                    loop.remove_reader(descriptor)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    # It takes longer to import than all of pillion.
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
