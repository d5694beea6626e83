"""A named array on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import InvalidRequest, _dtypes, _native
from .._foreign import adopt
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
        self._array = np.asarray(array, array.dtype.newbyteorder("="), order="C")

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return self._number

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        try:
            array = adopt(source if hasattr(source, "__dlpack__") else _Capsule(source), None)
        except InvalidRequest as error:
            raise TritonModelException(f"tensor {name!r}: {error}") from None
        if not isinstance(array, np.ndarray):
            raise TritonModelException(
                f"tensor {name!r} lies on {array.device}, and pillion takes a model.py's tensors "
                "on the host; move it there first, as with .cpu()"
            )
        return Tensor(name, array)

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> Any:
        array = self._array
        if is_text(array.dtype):
            raise TritonModelException(f"tensor {self._name!r}: DLPack has no byte strings")
        # NumPy's own export lacks bfloat16.
        dtype = _dtypes.from_numpy(array.dtype)
        placed = _native.Placed(None, array.ctypes.data, dtype, array.shape, array)
        return placed.capsule(max_version is not None and max_version[0] >= 1)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST


class _Capsule:
    """Gives a bare capsule the methods of a tensor."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST


def tensor_list(role: str, tensors: Any) -> list[Tensor]:
    listed = list(tensors)
    for tensor in listed:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected each {role} to be a Tensor, got {type(tensor).__name__}")
    return listed
