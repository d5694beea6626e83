"""A request whose arguments the compiled half does not take as they are."""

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
    from ._caller import Caller

# An array of up to this size rides inside the message.
_INLINE_BYTES = 1024


class Request:
    def __init__(
        self,
        model: Caller,
        inputs: Any,
        out: Mapping[str, Any] | None,
        outputs: Iterable[str] | None,
        stream: int | None,
        device: str | None = None,
        may_copy: bool = True,
    ) -> None:
        self._may_copy = may_copy
        self._call, self._client, self._stream = model._call, model._client._native, stream
        self._devices: set[str] = set()
        self._copied = 0
        self._default_device = device
        self._wanted = dict(out or {})
        # The places in `out` that are not NumPy's. The compiled half sees only their memory.
        self.given: dict[str, Any] = {}
        # Each makes a stream wait for another library's work on one of the tensors.
        self.producers: list[Callable[[int], object]] = []

        if not isinstance(inputs, Mapping):
            if len(model.inputs) != 1:
                names = [spec.name for spec in model.inputs]
                raise InvalidRequest(
                    f"expected a dict with the inputs {names}, got {type(inputs).__name__}"
                )
            inputs = {model.inputs[0].name: inputs}
        dtypes = {spec.name: spec.dtype for spec in model.inputs}
        self._inputs: dict[str, object] = {
            name: self._about("input", name, self._input, value, dtypes.get(name))
            for name, value in inputs.items()
        }

        self._outputs: list[str] | None = None
        self._places: dict[str, object] = {}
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
            places = ((name, self._about("output", name, self._place, name)) for name in names)
            self._places = {name: place for name, place in places if place is not None}
            self._outputs = names

        if len(self._devices) > 1:
            raise InvalidRequest(f"expected tensors on one GPU, got {sorted(self._devices)}")

    def send(
        self,
        mode: _native.Mode,
        timeout: float | None,
        priority: int,
        latest_of: str | None,
        prefetch: int = 0,
    ) -> Any:
        after = (self._devices.pop(), self._stream or 0) if self._devices else None
        tensors = self._inputs, self._outputs, self._places
        if mode is not _native.Mode.Prepare:
            # They need to live only until the daemon is done with them.
            self._inputs, self.producers = {}, []
        return self._call(mode, *tensors, timeout, priority, latest_of, after, prefetch)

    def follow_producers(self) -> None:
        """For each further run."""
        for follow in self.producers:
            follow(self._stream or 0)

    def finish(self, result: Result) -> Result:
        result.update(self.given)
        stats = result._stats
        result._stats = (*stats[:2], stats[2] + self._copied, *stats[3:])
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
        given = self._wanted.get(name, self._default_device)
        if name not in self._wanted or isinstance(given, str):
            return self._anywhere_on(given)
        if not isinstance(given, np.ndarray):
            self.given[name] = given
        place = adopt(given, self._stream, is_written=True, is_dense=False)
        if isinstance(place, DeviceTensor):
            return self._on_device(place) if 0 not in place.shape else None
        if not isinstance(place, np.ndarray):
            raise InvalidRequest(
                f"expected an array or a DLPack tensor, got {type(place).__name__}"
            )
        if not place.flags.writeable:
            raise InvalidRequest("it is read-only")
        return place if self._may_copy else self._in_place(place, None)


def fill(name: str, place: NDArray[Any], output: NDArray[Any]) -> int:
    """Copies an output to a place of any strides and byte order, and gives its size."""
    if output.shape != place.shape or output.dtype != place.dtype.newbyteorder("="):
        raise InvalidRequest(
            f"output {name!r}: the model gives {output.dtype} {output.shape}, "
            f"but its place is {place.dtype} {place.shape}"
        )
    place[...] = output
    return output.nbytes
