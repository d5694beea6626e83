"""The threads that serve a client's offers, and how they end."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator

from ._errors import InvalidRequest, Unavailable
from ._offer import Offer

# In seconds. A signal that another thread receives does not end the main thread's wait.
_POLL_INTERVAL = 0.25


class Providers:
    """Nothing here waits for a lock, so a signal handler or a child of `fork` may stop them."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._has_offered = False
        # Whoever pops an offer serves or withdraws it.
        self._unserved: list[Offer] = []
        self._served: list[tuple[Offer, threading.Thread]] = []
        self._is_running = threading.Lock()
        self._is_stopping = False
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, offer: Offer) -> None:
        self._unserved.append(offer)
        self._has_offered = True
        self._wakeups.put(None)

    def run(self) -> None:
        if os.getpid() != self._process:
            raise Unavailable("these providers are from before a fork; connect and offer again")
        if not self._has_offered:
            raise InvalidRequest("there is no provider to run; offer one with `client.provide`")
        if not self._is_running.acquire(blocking=False):
            raise InvalidRequest("this client's providers are running already")
        errors: list[BaseException] = []
        try:
            self._is_stopping = False
            with _on_sigterm(self.stop):
                try:
                    with contextlib.suppress(KeyboardInterrupt):
                        self._serve_all(errors)
                finally:
                    self._shut_down()
        finally:
            self._served = []
            self._is_running.release()
        if errors:
            raise errors[0]

    def stop(self) -> None:
        for offer in self._take_unserved():
            offer.stop()
        # In this order, a run that starts meanwhile finds either no offer or the flag.
        self._is_stopping = True
        self._wakeups.put(None)

    def stop_at_once(self) -> None:
        self.stop()
        for offer, _ in self._served:
            offer.stop()

    def _serve_all(self, errors: list[BaseException]) -> None:
        while not self._is_stopping:
            for offer in self._take_unserved():
                name = f"pillion provider {offer.name}"
                # A second Ctrl-C ends the program, whatever a function is stuck in.
                thread = threading.Thread(None, self._serve, name, (offer, errors), daemon=True)
                self._served.append((offer, thread))
                thread.start()
            if not self._served:
                return
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_POLL_INTERVAL)

    def _serve(self, offer: Offer, errors: list[BaseException]) -> None:
        try:
            offer.serve()
        except BaseException as error:
            errors.append(error)
            self.stop()

    def _shut_down(self) -> None:
        try:
            # One at a time, since a batch may need a provider that was offered before its own.
            for offer, thread in reversed(self._served):
                offer.stop()
                while thread.is_alive():
                    thread.join(_POLL_INTERVAL)
        finally:
            self.stop_at_once()

    def _take_unserved(self) -> Iterator[Offer]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._unserved.pop(0)


@contextlib.contextmanager
def _on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    process = os.getpid()

    def handle(*_: object) -> None:
        if os.getpid() == process:
            return action()
        # A child of `fork`, such as a pool's worker, is meant to end.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
