"""Tensors on a GPU, and host memory that is not NumPy's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _convert, _dtypes, _native
from ._errors import InvalidRequest

_Memory = (_native.DeviceMemory, _native.DeviceOutput, _native.BatchMemory)


class DeviceTensor:
    """A dense tensor on a GPU: an output, from `Client.empty` or `Client.register`, or of a batch.

    Other libraries take it with no copy, by DLPack or `__cuda_array_interface__`.
    """

    device: str
    """Such as "hip:0"."""
    dtype: str
    """Such as "float32"."""
    shape: tuple[int, ...]
    """The length of each axis."""
    address: int
    """On the device, for the program's own kernels."""

    # If it is another library's, this makes a stream wait for that library's work on it.
    _follow_producer: Callable[[int], object] | None = None

    def __init__(
        self, device: str, address: int, dtype: str, shape: Sequence[int], owner: object
    ) -> None:
        self.device, self.address, self.dtype, self.shape = device, address, dtype, tuple(shape)
        self._owner = owner
        self._placed = _native.Placed(device, address, dtype, shape, owner)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. For a tensor from `Client.empty`, it waits for no stream."""
        dtype = _dtypes.to_numpy(self.dtype)
        content = self._memory().read(math.prod(self.shape) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(self.shape).copy()

    def copy_from(self, values: ArrayLike) -> None:
        """Fills it with values of its shape. It waits as `numpy` does."""
        array, _ = _convert.to_array(values, self.dtype)
        if array.shape != self.shape:
            raise InvalidRequest(f"expected shape {self.shape}, got {array.shape}")
        self._memory().write(array.astype(_dtypes.to_numpy(self.dtype)).tobytes())

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # No stream has to wait: an answer is complete when it comes.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"this tensor is only given as it lies, on {self.device}")
        # 1 is CUDA's name for the default stream, and -1 says nothing of the consumer's.
        self._note_use_in(0 if stream in (None, 1) else None if stream == -1 else stream)
        return self._placed.capsule(max_version is not None and max_version[0] >= 1)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._placed.dlpack_device()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._note_use_in(None)
        return {
            "version": 3,
            "data": (0 if 0 in self.shape else self.address, False),
            "typestr": _dtypes.to_numpy(self.dtype).str,
            "shape": self.shape,
            "strides": None,
            "stream": None,
        }

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype} {self.shape} on {self.device})"

    def _note_use_in(self, stream: int | None) -> None:
        if isinstance(self._owner, _native.DeviceOutput):
            self._owner.note_use_in(stream)

    def _memory(self) -> _native.DeviceMemory | _native.DeviceOutput | _native.BatchMemory:
        if not isinstance(self._owner, _Memory):
            raise InvalidRequest("this memory is another library's; copy it with that library")
        return self._owner


class _Lent:
    """Shows NumPy host memory that `owner` keeps."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self._owner = interface, owner


def array_at(
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    is_read_only: bool,
    owner: object,
) -> NDArray[Any]:
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, is_read_only),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": strides and tuple(strides),
    }
    return np.asarray(_Lent(interface, owner)).view(dtype)
