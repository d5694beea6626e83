"""The process's offers, which SIGTERM withdraws."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from .. import Client, _native
from .._offer import Offer
from .signature import Signature


class Offers:
    def __init__(self, client: Client, name: str, signature: Signature, gpu: str | None) -> None:
        self._client, self._name = client, name
        self.gpu = gpu and _native.device_name(gpu)
        """Where inputs come, unless on the host."""
        self._inputs = {key: (port.dtype, port.shape) for key, port in signature.inputs.items()}
        # Triton does not hold a model.py to the dims of its outputs.
        self._outputs = {key: (port.dtype, None) for key, port in signature.outputs.items()}
        self._made: list[Offer] = []
        self.stopped = threading.Event()
        _on_sigterm(self.stop)

    def add(self, function: Callable[..., Any], **settings: object) -> Offer | None:
        """Gives None once they are stopped."""
        # Triton has no limit.
        settings["run_timeout"] = "1h"
        if self.stopped.is_set():
            return None
        specs = self._inputs, self._outputs
        offer = Offer(self._client._native, self._name, function, *specs, self.gpu, settings)
        self._made.append(offer)
        if self.stopped.is_set():
            offer.stop()
        return offer

    def stop(self) -> None:
        self.stopped.set()
        for offer in self._made:
            offer.stop()


def _on_sigterm(action: Callable[[], None]) -> None:
    """A handler would run only on the main thread, which may be waiting in compiled code."""
    numbers, wakeup = os.pipe()
    os.set_blocking(wakeup, False)

    def watch() -> None:
        while signal.SIGTERM not in os.read(numbers, 64):
            pass
        action()

    def leave_to_the_child() -> None:
        # Ending a pool's worker must end that, and not stop its parent.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=leave_to_the_child)
    threading.Thread(target=watch, name="signals", daemon=True).start()
