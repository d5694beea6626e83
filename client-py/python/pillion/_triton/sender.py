"""The model's end of a mailbox."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable

from .. import ModelError
from .errors import TritonModelException, from_triton
from .mailbox import Mailbox, Outputs
from .response import InferenceResponse
from .tensor import Tensor

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

# Gives what the caller gets, or None for nothing. It is told whether `execute` has returned them,
# and else the model may write to them again at once.
Export = Callable[[list[Tensor], bool], "Outputs | None"]

# In seconds: how long one stalled reader may block a thread that all requests need.
_PATIENCE = 30


class InferenceResponseSender:
    def __init__(self, mailbox: Mailbox, export: Export, is_decoupled: bool) -> None:
        self._mailbox, self._export, self._is_decoupled = mailbox, export, is_decoupled
        self._is_closed = self._has_sent = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        self._send(response, flags, False)

    def _send(self, response: InferenceResponse | None, flags: int, is_returned: bool) -> None:
        self._check(response, flags)
        self._has_sent, self._is_closed = True, bool(flags)
        if response is not None and not self.is_cancelled():
            self._deliver(response, is_returned)
        if flags or not self._is_decoupled:
            self._mailbox.end()

    def is_cancelled(self) -> bool:
        return self._mailbox.is_cancelled

    def __del__(self) -> None:
        # Nothing more can come, and the caller would wait for ever.
        lack = "TRITONSERVER_RESPONSE_COMPLETE_FINAL" if self._is_decoupled else "a response"
        self._mailbox.end(ModelError(f"the model dropped the request without sending {lack}"))

    def _check(self, response: object, flags: int) -> None:
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException(f"expected no flag or the final one, got {flags!r}")
        if not isinstance(response, InferenceResponse) and (response is not None or not flags):
            raise TritonModelException(
                f"expected an InferenceResponse, got {type(response).__name__}"
            )
        if self._is_closed:
            raise TritonModelException("the request has had its final response already")
        if not self._is_decoupled and self._has_sent == (response is not None):
            raise TritonModelException("a model that is not decoupled sends exactly one response")

    def _deliver(self, response: InferenceResponse, is_returned: bool) -> None:
        error = response.error()
        if error is not None:
            return self._mailbox.end(from_triton(error))
        tensors = response.output_tensors()
        if self._is_decoupled and not tensors:
            return
        try:
            part = self._export(tensors, is_returned)
        except ModelError as misfit:
            return self._mailbox.end(misfit)
        if part is not None:
            self._mailbox.put(part, _PATIENCE if _is_on_shared_thread() else None)


def _is_on_shared_thread() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main or asyncio._get_running_loop() is not None
