"""Other libraries' tensors, by DLPack or `__cuda_array_interface__`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _dtypes, _native
from ._device import DeviceTensor, array_at
from ._errors import InvalidRequest

# DLPack's number for the default stream, by its number for CUDA, ROCm and managed memory.
_DEFAULT_STREAMS = {2: 1, 10: 0, 13: 1}


def adopt(value: Any, stream: int | None, is_written: bool = False, is_dense: bool = True) -> Any:
    """Another library's tensor as a NumPy array or a `DeviceTensor`. Anything else as it is.

    Later work in `stream`, or else in the default one, waits for that library's work on it.
    Unless `is_dense`, a tensor on a GPU may have any strides, and is then fit for a request only.
    """
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, DeviceTensor):
        if value._follow_producer is not None:
            value._follow_producer(stream or 0)
        return value
    if hasattr(value, "__dlpack__"):
        return _by_dlpack(value, stream or 0, is_written, is_dense)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return value
    try:
        return _by_interface(value, interface, stream or 0, is_written, is_dense)
    except InvalidRequest:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InvalidRequest(f"its __cuda_array_interface__ is not valid: {error!r}") from None


def _by_dlpack(value: Any, stream: int, is_written: bool, is_dense: bool) -> Any:
    # PyTorch exports no tensor that records gradients, and drops the sign of a negated view.
    if getattr(value, "requires_grad", False) and not is_written:
        value = value.detach()
    if hasattr(value, "is_neg") and value.is_neg():
        if is_written:
            raise InvalidRequest("it is a negated view of another tensor")
        value = value.resolve_neg()
    tensor = _native.Foreign(_export(value, stream))
    dtype = _dtypes.to_numpy(tensor.dtype)
    strides = tensor.strides and [stride * dtype.itemsize for stride in tensor.strides]
    if tensor.device is None:
        return array_at(tensor.address, dtype, tensor.shape, strides, tensor.is_read_only, tensor)
    if is_written and tensor.is_read_only:
        raise InvalidRequest("it is read-only")
    adopted = DeviceTensor(tensor.device, tensor.address, tensor.dtype, tensor.shape, tensor)
    # DLPack orders a tensor after its library's stream only when it is exported.
    return _complete(adopted, strides, is_dense, functools.partial(_export, value))


def _export(value: Any, stream: int) -> object:
    try:
        default = _DEFAULT_STREAMS.get(value.__dlpack_device__()[0])
        order = {} if default is None else {"stream": stream or default}
        try:
            return value.__dlpack__(max_version=(1, 0), **order)
        except TypeError:
            return value.__dlpack__(**order)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidRequest(f"its library does not export it: {error}") from None


def _by_interface(
    value: Any, interface: Mapping[str, Any], stream: int, is_written: bool, is_dense: bool
) -> Any:
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    dtype, strides = np.dtype(interface["typestr"]), interface.get("strides")
    if interface.get("mask") is not None or not dtype.isnative:
        raise InvalidRequest("expected a tensor of native byte order, and with no mask")
    if is_written and is_read_only:
        raise InvalidRequest("it is read-only")
    if 0 in shape:
        return np.empty(shape, dtype)
    device = _native.device_at(address)
    adopted = DeviceTensor(device, address, _dtypes.from_numpy(dtype), shape, value)
    if strides is not None and _is_row_major(shape, strides, dtype.itemsize):
        strides = None
    _follow_stream_in(interface, device, stream)

    def follow(stream: int) -> None:
        _follow_stream_in(value.__cuda_array_interface__, device, stream)

    return _complete(adopted, strides, is_dense, follow)


def _follow_stream_in(interface: Mapping[str, Any], device: str, stream: int) -> None:
    # 1 is its name for the default stream.
    producer = 0 if interface.get("stream") == 1 else interface.get("stream")
    if producer is not None and producer != stream:
        _native.order_after(device, stream, producer)


def _is_row_major(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    return len(strides) == len(shape) and all(
        shape[axis] == 1 or stride == itemsize * math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(strides)
    )


def _complete(
    tensor: DeviceTensor,
    strides: Sequence[int] | None,
    is_dense: bool,
    follow: Callable[[int], object],
) -> DeviceTensor:
    if strides is not None:
        if is_dense:
            raise InvalidRequest(
                f"expected a contiguous tensor on {tensor.device}, got strides of {strides} bytes"
            )
        tensor._placed = _native.Placed(
            tensor.device, tensor.address, tensor.dtype, tensor.shape, tensor._owner, strides
        )
    tensor._follow_producer = follow
    return tensor
