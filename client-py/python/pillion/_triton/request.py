"""What a model is asked, or asks of another."""

from __future__ import annotations

import asyncio
import json
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .._native import request_parameters
from . import process
from .calls import Call, ResponseIterator
from .datatypes import to_text
from .errors import TritonModelException
from .response import InferenceResponse
from .sender import InferenceResponseSender
from .tensor import Tensor, tensor_list

TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1
NO_PARAMETERS = "{}"
_ID_BYTES = 128


@dataclass
class PreferredMemory:
    """Where a call's outputs are to lie. A stream's are always on the host."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceTrace:
    def get_context(self) -> None:
        """As in a Triton that does not trace."""


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        self._id, self._correlation_id, self._flags = request_id, correlation_id, flags
        self._inputs = tensor_list("input", inputs)
        self._outputs = list(dict.fromkeys(map(to_text, requested_output_names)))
        self._model, self._version, self._timeout = to_text(model_name), model_version, timeout
        self._parameters = dict(parameters or {})
        self._memory = preferred_memory or PreferredMemory(TRITONSERVER_MEMORY_CPU)
        self._sender: InferenceResponseSender | None = None

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request that `execute` was given has a sender")
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def set_release_flags(self, flags: int) -> None:
        if flags != TRITONSERVER_REQUEST_RELEASE_ALL:
            raise TritonModelException(
                "pillion does not reschedule requests; use a decoupled model"
            )

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        if not process.is_initialized:
            raise TritonModelException(
                "a model cannot call another until `initialize` has returned"
            )
        wants_a_gpu = self._memory.preferred_memory_type == TRITONSERVER_MEMORY_GPU
        gpu = self._memory.preferred_device_id if wants_a_gpu else None
        tensors = self._inputs, self._outputs
        call = Call(
            self._model, self._version, *tensors, self._timeout, gpu, self._sent_parameters()
        )
        return ResponseIterator(call) if decoupled else call.infer()

    def _sent_parameters(self) -> str:
        """As the gateway would write them."""
        sent = _own(self._parameters)
        if isinstance(self._correlation_id, str) and len(self._correlation_id.encode()) > _ID_BYTES:
            raise TritonModelException(f"a correlation id has at most {_ID_BYTES} bytes")
        if self._correlation_id or self._flags:
            sent["sequence_id"] = self._correlation_id
            sent["sequence_start"] = bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
            sent["sequence_end"] = bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
        return json.dumps(sent, default=operator.index)

    def async_exec(
        self, decoupled: bool = False
    ) -> asyncio.Future[InferenceResponse | ResponseIterator]:
        return asyncio.get_running_loop().run_in_executor(None, self.exec, decoupled)


def incoming(
    inputs: Iterable[Tensor],
    parameters: str,
    outputs: Iterable[str],
    sender: InferenceResponseSender,
) -> InferenceRequest:
    given = {} if parameters == NO_PARAMETERS else json.loads(parameters)
    request = InferenceRequest(
        correlation_id=given.pop("sequence_id", None) or 0,
        inputs=inputs,
        requested_output_names=outputs,
        flags=given.pop("sequence_start", False) * TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        | given.pop("sequence_end", False) * TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
        parameters=_own(given),
    )
    request._sender = sender
    return request


def _own(parameters: Mapping[str, object]) -> dict[str, object]:
    """Less those that are for the server."""
    return {key: it for key, it in parameters.items() if not key.startswith("triton_")}


def arrived_parameters(requests: int) -> list[str]:
    """As JSON, for each request of the batch that this thread has been given."""
    return request_parameters() or [NO_PARAMETERS] * requests
