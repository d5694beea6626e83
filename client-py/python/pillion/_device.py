"""Tensors on a GPU, and other libraries' tensors by DLPack."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _convert, _dtypes, _native
from ._errors import InvalidRequest

# DLPack's number for the default stream, by its number for each kind of GPU.
_DEFAULT_STREAMS = {2: 1, 10: 0}


class DeviceTensor:
    """A dense tensor on a GPU, from `Client.empty` or `Client.register`, or of a provider's batch.

    `torch.from_dlpack` and `cupy.from_dlpack` take it with no copy.
    """

    device: str
    """Such as "hip:0"."""
    dtype: str
    shape: tuple[int, ...]
    address: int
    """On the device, for the program's own kernels."""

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
        return self._placed.capsule(max_version is not None and max_version[0] >= 1)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._placed.dlpack_device()

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype} {self.shape} on {self.device})"

    def _memory(self) -> _native.DeviceMemory | _native.BatchMemory:
        if not isinstance(self._owner, (_native.DeviceMemory, _native.BatchMemory)):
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


def adopt(value: Any, stream: int | None, is_written: bool = False) -> Any:
    """Another library's tensor as a NumPy array or a `DeviceTensor`. Anything else as it is.

    The library makes `stream`, or else the default one, wait for its own work on the tensor.
    """
    if isinstance(value, (np.ndarray, DeviceTensor)) or not hasattr(value, "__dlpack__"):
        return value
    # PyTorch exports no tensor that records gradients, and drops the sign of a negated view.
    if getattr(value, "requires_grad", False) and not is_written:
        value = value.detach()
    if hasattr(value, "is_neg") and value.is_neg():
        if is_written:
            raise InvalidRequest("it is a negated view of another tensor")
        value = value.resolve_neg()
    try:
        default = _DEFAULT_STREAMS.get(value.__dlpack_device__()[0])
        order = {} if default is None else {"stream": stream or default}
        try:
            capsule = value.__dlpack__(max_version=(1, 0), **order)
        except TypeError:
            capsule = value.__dlpack__(**order)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidRequest(f"its library does not export it: {error}") from None

    tensor = _native.Foreign(capsule)
    if tensor.device is None:
        dtype = _dtypes.to_numpy(tensor.dtype)
        strides = tensor.strides and [stride * dtype.itemsize for stride in tensor.strides]
        return array_at(tensor.address, dtype, tensor.shape, strides, tensor.is_read_only, tensor)
    if tensor.strides is not None:
        raise InvalidRequest(
            f"expected a contiguous tensor on {tensor.device}, got strides {tensor.strides}"
        )
    if is_written and tensor.is_read_only:
        raise InvalidRequest("it is read-only")
    return DeviceTensor(tensor.device, tensor.address, tensor.dtype, tensor.shape, tensor)
