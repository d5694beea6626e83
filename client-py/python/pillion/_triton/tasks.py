"""The event loop of an `async def execute`. It runs between requests too."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from . import log


class Tasks:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # The loop itself refers to a task only weakly.
        self._running: set[Future[object]] = set()
        threading.Thread(target=self._run, name="event loop", daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, object]) -> Future[object]:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def _run(self) -> None:
        try:
            self._loop.run_forever()
        except BaseException as error:
            log.exception("its event loop has ended", error)
        # As after `sys.exit` in a task. Every request would wait for ever, so it must start again.
        os._exit(1)
