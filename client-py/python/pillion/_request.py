"""A request whose inputs need converting, or whose outputs have places."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import _convert, _dtypes, _native
from ._device import DeviceTensor
from ._errors import InvalidRequest
from ._foreign import adopt
from ._result import Result

if TYPE_CHECKING:
    from ._model import Model

# An array of up to this size rides inside the message.
_INLINE_BYTES = 1024


class Request:
    def __init__(
        self,
        model: Model,
        inputs: Any,
        out: Mapping[str, Any] | None,
        outputs: Iterable[str] | None,
        stream: int | None,
        device: str | None = None,
        may_copy: bool = True,
    ) -> None:
        self._may_copy = may_copy
        self._client, self._stream = model._client._native, stream
        self._devices: set[str] = set()
        self._copied = 0
        self._default_device = device
        self._wanted = dict(out or {})
        # A device's name is no place.
        self.given = {name: it for name, it in self._wanted.items() if not isinstance(it, str)}
        # Each makes a stream wait for another library's work on one of the tensors.
        self.producers: list[Callable[[int], object]] = []
        # The places that the daemon cannot write, which get a copy of their output.
        self._private: dict[str, NDArray[Any]] = {}

        if not isinstance(inputs, Mapping):
            if len(model.inputs) != 1:
                names = [spec.name for spec in model.inputs]
                raise InvalidRequest(
                    f"expected a dict with the inputs {names}, got {type(inputs).__name__}"
                )
            inputs = {model.inputs[0].name: inputs}
        dtypes = {spec.name: spec.dtype for spec in model.inputs}
        self.inputs: dict[str, object] = {
            name: self._about("input", name, self._input, value, dtypes.get(name))
            for name, value in inputs.items()
        }

        self.outputs: list[tuple[str, object]] | None = None
        if outputs is not None or self._wanted or device is not None:
            names = (
                [spec.name for spec in model.outputs]
                if outputs is None
                else [outputs]
                if isinstance(outputs, str)
                else list(outputs)
            )
            names += [name for name in self._wanted if name not in names]
            if not names:
                raise InvalidRequest("`outputs` is empty; leave it out to get them all")
            self.outputs = [
                (name, self._about("output", name, self._place, name)) for name in names
            ]

        if len(self._devices) > 1:
            raise InvalidRequest(f"expected tensors on one GPU, got {sorted(self._devices)}")
        self.after = (self._devices.pop(), stream or 0) if self._devices else None

    def follow_producers(self) -> None:
        """For each further run."""
        for follow in self.producers:
            follow(self._stream or 0)

    def forget_inputs(self) -> None:
        """Once it is sent, they need to live only until the daemon is done with them."""
        self.inputs, self.producers = {}, []

    def finish(self, outputs: dict[str, Any], stats: tuple[Any, ...]) -> Result:
        copied = self._copied
        for name, place in self._private.items():
            output = outputs[name]
            if output.shape != place.shape or output.dtype != place.dtype.newbyteorder("="):
                raise InvalidRequest(
                    f"output {name!r}: the model gives {output.dtype} {output.shape}, "
                    f"but its place is {place.dtype} {place.shape}"
                )
            place[...] = output
            copied += output.nbytes
        result = Result(outputs)
        result.update(self.given)
        result._stats = (*stats[:2], stats[2] + copied, *stats[3:])
        return result

    @staticmethod
    def _about(role: str, name: object, action: Any, *arguments: object) -> object:
        if not isinstance(name, str):
            raise InvalidRequest(f"expected the name of an {role}, got {name!r}")
        try:
            return action(*arguments)
        except InvalidRequest as error:
            raise InvalidRequest(f"{role} {name!r}: {error}") from None

    def _input(self, value: Any, dtype: str | None) -> object:
        value = adopt(value, self._stream, is_dense=False)
        if isinstance(value, DeviceTensor):
            return self._on_device(value)
        if not self._may_copy:
            return self._in_place(value, dtype)
        if dtype == "bytes" or (dtype is None and _convert.is_text(value)):
            return _convert.to_strings(value)
        array, dtype = _convert.to_array(value, dtype)
        target = _dtypes.to_numpy(dtype)
        if dtype == "bfloat16" and array.dtype.kind == "V":
            array = array.view(target)
        if array.dtype == target and array.flags.c_contiguous:
            return array
        is_small = array.size * target.itemsize <= _INLINE_BYTES
        dense = (
            np.empty(array.shape, target) if is_small else self._client.empty(array.shape, dtype)
        )
        dense[...] = array
        self._copied += dense.nbytes
        return dense

    def _on_device(self, tensor: DeviceTensor) -> object:
        self._devices.add(tensor.device)
        if tensor._follow_producer is not None:
            self.producers.append(tensor._follow_producer)
        return tensor._placed

    def _anywhere_on(self, device: object) -> str | None:
        if device is None or device == "cpu":
            return None
        if not isinstance(device, str):
            raise InvalidRequest(f'expected a device such as "cuda:0", got {device!r}')
        name = _native.device_name(device)
        self._devices.add(name)
        return name

    def _in_place(self, value: Any, dtype: str | None) -> object:
        if not (isinstance(value, np.ndarray) and (value.size == 0 or self._client.shares(value))):
            raise InvalidRequest(
                "a prepared call uses it where it lies, so it must be contiguous, of native byte "
                "order and in shared memory; make it with `client.empty`, or `client.register` it"
            )
        if dtype is not None and _dtypes.to_numpy(dtype) != value.dtype:
            raise InvalidRequest(f"expected {dtype}, got {value.dtype}")
        return value

    def _place(self, name: str) -> object:
        if name not in self.given:
            return self._anywhere_on(self._wanted.get(name, self._default_device))
        place = adopt(self.given[name], self._stream, is_written=True, is_dense=False)
        if isinstance(place, DeviceTensor):
            return self._on_device(place) if 0 not in place.shape else None
        if not isinstance(place, np.ndarray):
            raise InvalidRequest(
                f"expected an array or a DLPack tensor, got {type(place).__name__}"
            )
        if not place.flags.writeable:
            raise InvalidRequest("it is read-only")
        if self._client.shares(place):
            return place
        if not self._may_copy:
            self._in_place(place, None)
        self._private[name] = place
        return None
