"""The little that is done with a tensor's data, whether that lies on the host or on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Union

import numpy as np

from .. import DeviceTensor, _dtypes, _native
from .datatypes import Array

Data = Union[Array, DeviceTensor]


def on_host(data: Data) -> Array:
    if not isinstance(data, DeviceTensor):
        return data
    dtype = _dtypes.to_numpy(data.dtype)
    size = math.prod(data.shape) * dtype.itemsize
    content = _native.download(data.device, data.address, size) if size else b""
    return np.frombuffer(content, dtype).reshape(data.shape).copy()


def keepable(data: Data) -> Data:
    """What a model may keep or write to. The daemon never reuses a GPU's input that is kept."""
    return data if isinstance(data, DeviceTensor) else data.copy()


def reshaped(data: Data, shape: Sequence[int]) -> Data:
    return _view(data, 0, shape) if isinstance(data, DeviceTensor) else data.reshape(shape)


def rows_of(data: Data, start: int, count: int) -> Data:
    if not isinstance(data, DeviceTensor):
        return data[start : start + count]
    row = data.shape[1:]
    offset = start * math.prod(row) * _dtypes.to_numpy(data.dtype).itemsize
    return _view(data, offset, (count, *row))


def _view(whole: DeviceTensor, offset: int, shape: Sequence[int]) -> DeviceTensor:
    return DeviceTensor(whole.device, whole.address + offset, whole.dtype, shape, whole._owner)
