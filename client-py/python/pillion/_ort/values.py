"""onnxruntime's `OrtValue`s, to and from arrays and tensors on a GPU."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _dtypes, _native
from .._device import DeviceTensor, array_at
from .._errors import InvalidRequest
from .description import onnx_type

# By their numbers in ONNX.
_DTYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"},
    **{8: "bytes", 9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64"},
    16: "bfloat16",
}
_NUMBERS = {name: number for number, name in _DTYPES.items()}


class OrtValue:
    """Stands in for onnxruntime's, for an output that the program's build may be unable to hold."""

    def __init__(self, tensor: DeviceTensor | NDArray[Any]) -> None:
        self._tensor = tensor
        if isinstance(tensor, DeviceTensor):
            self._dtype, self._address = tensor.dtype, tensor.address
        else:
            is_text = tensor.dtype.kind == "O"
            self._dtype = "bytes" if is_text else _dtypes.from_numpy(tensor.dtype)
            self._address = int(tensor.ctypes.data)

    def data_ptr(self) -> int:
        return self._address

    def device_name(self) -> str:
        """onnxruntime calls an AMD GPU "cuda" too."""
        return "cuda" if isinstance(self._tensor, DeviceTensor) else "cpu"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return onnx_type(self._dtype)

    def element_type(self) -> int:
        return _NUMBERS[self._dtype]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._tensor.shape) * _dtypes.to_numpy(self._dtype).itemsize

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def numpy(self) -> NDArray[Any]:
        return self._tensor.numpy() if isinstance(self._tensor, DeviceTensor) else self._tensor

    def update_inplace(self, values: NDArray[Any]) -> None:
        if isinstance(self._tensor, DeviceTensor):
            self._tensor.copy_from(values)
        else:
            self._tensor[...] = values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    # A session in process reads these.
    _session, _is_webgpu_buffer = None, False

    @functools.cached_property
    def _ortvalue(self) -> Any:
        return importlib.import_module("onnxruntime").OrtValue.from_dlpack(self)._ortvalue

    def _get_c_value(self) -> Any:
        return self._ortvalue


def wrap(output: Any) -> Any:
    """An `OrtValue`: onnxruntime's own for numbers on the host, if the program uses it."""
    if not isinstance(output, (np.ndarray, DeviceTensor)):
        return output
    real = getattr(sys.modules.get("onnxruntime"), "OrtValue", None)
    is_plain = isinstance(output, np.ndarray) and output.dtype.kind in "biuf"
    return real.ortvalue_from_numpy(output) if real and is_plain else OrtValue(output)


def unwrap(value: Any) -> Any:
    """The memory of an `OrtValue` of either kind. Anything else as it is."""
    if isinstance(value, OrtValue):
        return value._tensor
    if not hasattr(value, "_ortvalue"):
        return value
    if not value.is_tensor():
        raise InvalidRequest(f"a shared model takes only tensors, got {value.data_type()}")
    if _DTYPES.get(value.element_type()) == "bytes":
        return value.numpy()
    return at(value.device_name(), value.data_ptr(), value.element_type(), value.shape(), value)


def at(
    device_type: str, address: int, element_type: Any, shape: Sequence[int], owner: object = None
) -> Any:
    """The tensor at an address. Its type is NumPy's, or a number of ONNX's."""
    is_number = isinstance(element_type, int)
    dtype = _DTYPES.get(element_type) if is_number else _dtypes.name_of(element_type)
    if dtype is None or dtype == "bytes":
        raise InvalidRequest(f"expected bool, integers or floats, got ONNX's type {element_type}")
    if min(shape, default=0) < 0:
        raise InvalidRequest(f"expected lengths of 0 or more, got {list(shape)}")
    if not address and 0 not in shape:
        raise InvalidRequest("expected a tensor's address, got 0")
    if device_type.lower() == "cpu" or 0 in shape:
        return array_at(address, _dtypes.to_numpy(dtype), shape, None, False, owner)
    return DeviceTensor(_native.device_at(address), address, dtype, shape, owner)


def shape_of(value: Any) -> list[int]:
    """Of an array, an `OrtValue` or nested lists, and else none."""
    if isinstance(value, list):
        return [len(value), *(shape_of(value[0]) if value else ())]
    shape = getattr(value, "shape", ())
    return list(shape() if callable(shape) else shape)
