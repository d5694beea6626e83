"""The model's own object. As in Triton, its methods all run on the main thread."""

from __future__ import annotations

import asyncio
import functools
import importlib
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from .. import ModelError
from . import log, process, utils
from .mailbox import Mailbox
from .request import NO_PARAMETERS, incoming
from .sender import TRITONSERVER_RESPONSE_COMPLETE_FINAL, Export, InferenceResponseSender
from .signature import Signature
from .tasks import Tasks
from .tensor import Tensor

# A request's inputs, its parameters as JSON, and where its outcome goes.
Job = tuple[list[Tensor], str, Mailbox]


def import_model(file: str) -> Any:
    path = Path(file)
    if not path.is_file():
        raise process.Refusal(f"there is no file {file}")
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils
    sys.path += [str(path.parent), str(path.parent.parent)]
    # With its folder as its package, it can import its siblings relatively too.
    module = importlib.import_module(f"{path.parent.name}.{path.stem}")
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise process.Refusal(f"{file} has no class TritonPythonModel with a method `execute`")
    return module.TritonPythonModel


class Instance:
    def __init__(self, model_class: Any, arguments: dict[str, str], signature: Signature) -> None:
        self._model, self._signature = model_class(), signature
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments)
        process.is_initialized = True

    def execute(self, requests: list[Job], export: Export) -> bool:
        """Gives whether it went well. Either way the outcomes go to the mailboxes, now or later."""
        is_decoupled, outputs = self._signature.is_decoupled, self._signature.outputs
        requests = self._in_their_slots(requests)
        mailboxes = [mailbox for _, _, mailbox in requests]
        senders = [InferenceResponseSender(mailbox, export, is_decoupled) for mailbox in mailboxes]
        try:
            returned = self._model.execute(
                [
                    incoming(inputs, parameters, outputs, it)
                    for (inputs, parameters, _), it in zip(requests, senders)
                ]
            )
            if asyncio.iscoroutine(returned):
                if is_decoupled:
                    self._tasks.start(_finish(returned, senders, mailboxes))
                    return True
                returned = self._tasks.start(returned).result()
            _send_returned(returned, senders, is_decoupled)
        except Exception as error:
            _fail(mailboxes, error)
            return False
        return True

    def _in_their_slots(self, jobs: list[Job]) -> list[Job]:
        """Between them go requests that are not ready, whose responses nobody reads."""
        sequences = self._signature.sequences
        by_slot = {sequences.slot_of(job[1]): job for job in jobs} if sequences else {}
        slots = [slot for slot in by_slot if slot is not None]
        if sequences is None or not slots:
            return jobs

        def idle() -> Job:
            mailbox = Mailbox()
            mailbox.end()
            return list(map(sequences.idle_input, jobs[0][0])), NO_PARAMETERS, mailbox

        return [by_slot.get(slot) or idle() for slot in range(max(slots) + 1)]

    def finalize(self) -> None:
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        except Exception as error:
            log.exception("`finalize` raised", error)

    @functools.cached_property
    def _tasks(self) -> Tasks:
        return Tasks()


async def _finish(
    execution: Coroutine[Any, Any, object],
    senders: list[InferenceResponseSender],
    mailboxes: list[Mailbox],
) -> None:
    """It keeps the senders, so that an exception is reported in place of their loss."""
    try:
        _send_returned(await execution, senders, True)
    except Exception as error:
        _fail(mailboxes, error)


def _send_returned(
    responses: object, senders: list[InferenceResponseSender], is_decoupled: bool
) -> None:
    if responses is None:
        return
    if is_decoupled:
        raise process.Refusal("a decoupled model's `execute` must return None, and use the senders")
    if not isinstance(responses, list) or len(responses) != len(senders):
        got = len(responses) if isinstance(responses, list) else type(responses).__name__
        raise process.Refusal(
            f"`execute` must return a list with a response for each request: {len(senders)}, "
            f"got {got}"
        )
    for sender, response in zip(senders, responses):
        if response is not None:
            sender._send(response, TRITONSERVER_RESPONSE_COMPLETE_FINAL, True)


def _fail(mailboxes: list[Mailbox], error: Exception) -> None:
    log.exception("`execute` failed", error)
    for mailbox in mailboxes:
        mailbox.end(ModelError(log.describe(error)))
