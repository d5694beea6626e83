"""A named array, on the host or on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import DeviceTensor, InvalidRequest, _dtypes, _native
from .._foreign import adopt
from .arrays import Data, on_host
from .datatypes import Array, is_text, numpy_to_triton_type, to_text
from .errors import TritonModelException

_DLPACK_HOST = (1, 0)


class Tensor:
    def __init__(self, name: str | bytes, array: Array) -> None:
        if not isinstance(name, (str, bytes)) or not name:
            raise TritonModelException(f"expected a tensor's name, got {name!r}")
        if not isinstance(array, (np.ndarray, np.generic)):
            raise TypeError(f"tensor {name!r}: expected a NumPy array, got {type(array).__name__}")
        number = numpy_to_triton_type(array.dtype)
        if number is None:
            raise TritonModelException(f"tensor {name!r}: Triton has no type for {array.dtype}")
        self._name, self._number = to_text(name), number
        self._data: Data = np.asarray(array, array.dtype.newbyteorder("="), order="C")

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        """Of a tensor on a GPU, a copy. Triton raises, but its inputs are less often there."""
        return on_host(self._data)

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def triton_dtype(self) -> int:
        return self._number

    def is_cpu(self) -> bool:
        return not isinstance(self._data, DeviceTensor)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        try:
            data = adopt(source if hasattr(source, "__dlpack__") else _Capsule(source), None)
        except InvalidRequest as error:
            raise TritonModelException(f"tensor {name!r}: {error}") from None
        if isinstance(data, DeviceTensor):
            # As in Triton, it is complete from here on, in whichever stream it is used.
            _native.synchronize(data.device)
            data._follow_producer = None
        return tensor_of(name, data)

    def __dlpack__(
        self, *, stream: Any = None, max_version: tuple[int, int] | None = None, **_: object
    ) -> Any:
        data = self._data
        if isinstance(data, DeviceTensor):
            return data.__dlpack__(stream=stream, max_version=max_version)
        if is_text(data.dtype):
            raise TritonModelException(f"tensor {self._name!r}: DLPack has no byte strings")
        # NumPy's own export lacks bfloat16.
        dtype = _dtypes.from_numpy(data.dtype)
        placed = _native.Placed(None, data.ctypes.data, dtype, data.shape, data)
        return placed.capsule(max_version is not None and max_version[0] >= 1)

    def __dlpack_device__(self) -> tuple[int, int]:
        data = self._data
        return data.__dlpack_device__() if isinstance(data, DeviceTensor) else _DLPACK_HOST


class _Capsule:
    """Gives a bare capsule the methods of a tensor. It is read for the device that it is on."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST


def tensor_of(name: str, data: Data) -> Tensor:
    if not isinstance(data, DeviceTensor):
        return Tensor(name, data)
    tensor = Tensor(name, np.empty(0, _dtypes.to_numpy(data.dtype)))
    tensor._data = data
    return tensor


def data_of(tensor: Tensor) -> Data:
    return tensor._data


def tensor_list(role: str, tensors: Any) -> list[Tensor]:
    listed = list(tensors)
    for tensor in listed:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected each {role} to be a Tensor, got {type(tensor).__name__}")
    return listed
