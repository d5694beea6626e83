"""What a model answers, or is answered by another."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from . import log
from .errors import TritonError
from .tensor import Tensor, tensor_list


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: object = None,
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        self._tensors = tensor_list("output", output_tensors)
        self._error = (
            error if error is None or isinstance(error, TritonError) else TritonError(error)
        )
        self._parameters = dict(parameters or {})
        if parameters:
            log.warn_once("pillion does not pass a response's parameters on to the caller")

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)
