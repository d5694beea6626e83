"""Calls to other models. As in Triton, a failure comes as a response and is not raised."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from .. import DeviceTensor, Error, InvalidRequest, Model, Result, Stream
from . import process
from .datatypes import is_text, to_strings, to_text
from .errors import to_triton
from .response import InferenceResponse
from .tensor import Tensor, data_of, tensor_of


class Call:
    def __init__(
        self,
        model: str,
        version: int,
        inputs: list[Tensor],
        outputs: list[str],
        timeout_us: int,
        gpu: int | None,
        parameters: str,
    ) -> None:
        """Its outputs stay on `gpu`, if this instance runs on any."""
        self._name = model if version < 0 else f"{model}@{version}"
        self._inputs, self._parameters = {}, parameters
        for tensor in inputs:
            data = data_of(tensor)
            is_strings = not isinstance(data, DeviceTensor) and is_text(data.dtype)
            self._inputs[tensor.name()] = to_strings(tensor.as_numpy()) if is_strings else data
        self._options: dict[str, Any] = {
            "outputs": outputs or None,
            "timeout": timeout_us / 1e6 or None,
        }
        self._device = None if gpu is None or not process.gpu_api else f"{process.gpu_api}:{gpu}"

    def infer(self) -> InferenceResponse:
        try:
            model = self._find()
            if model.streams:
                raise InvalidRequest(f"{self._name!r} is decoupled; call it with decoupled=True")
            return _answered(model.infer(self._inputs, device=self._device, **self._options))
        except Error as error:
            return _failed(error)

    def stream(self) -> Stream:
        return self._find().stream(self._inputs, **self._options)

    def _find(self) -> Model:
        """Each time, since a reload may have changed its types."""
        model = process.client.model(self._name)
        model._call = functools.partial(model._call, triton_parameters=self._parameters)
        return model


class ResponseIterator:
    def __init__(self, call: Call) -> None:
        self._stream: Stream | None = None
        try:
            self._stream = call.stream()
            self._responses = _read(self._stream)
        except Error as error:
            self._responses = iter([_failed(error)])

    def cancel(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def __iter__(self) -> ResponseIterator:
        return self

    def __next__(self) -> InferenceResponse:
        return next(self._responses)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    model_name = to_text(model_name)
    name = f"{model_name}@{to_text(model_version)}" if model_version else model_name
    try:
        # The lookup would wait for one that is loading, and that may be this one.
        states = {model["name"]: model["state"] for model in process.client.status()["models"]}
        if states.get(name, states.get(model_name)) == "loading":
            return False
        process.client.model(name)
    except Error:
        return False
    return True


def _read(stream: Stream) -> Iterator[InferenceResponse]:
    try:
        yield from map(_answered, stream)
    except Error as error:
        yield _failed(error)


def _answered(result: Result) -> InferenceResponse:
    return InferenceResponse(tensor_of(name, data) for name, data in result.items())


def _failed(error: Error) -> InferenceResponse:
    return InferenceResponse(error=to_triton(error))
