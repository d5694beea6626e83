"""pillion's types as NumPy's, and the other way round."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._errors import InvalidRequest


def to_numpy(name: str) -> np.dtype[Any]:
    """bfloat16 is that of `ml_dtypes` where that is installed, and else two raw bytes."""
    if name != "bfloat16":
        return np.dtype(name)
    try:
        dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        dtype = np.dtype("V2")
    return dtype


def from_numpy(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "V" and dtype.itemsize == 2 and dtype.fields is None:
        return "bfloat16"
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise InvalidRequest(f"expected bool, integers or floats of 16 to 64 bits, got {dtype}")
    return str(dtype.name)


def name_of(dtype: DTypeLike) -> str:
    if isinstance(dtype, str) and dtype == "bfloat16":
        return dtype
    try:
        return from_numpy(np.dtype(dtype))
    except TypeError:
        raise InvalidRequest(f"expected a type such as 'float32', got {dtype!r}") from None


def declared(dtype: DTypeLike) -> str:
    """The type of a provider's or a pipeline's tensor, which may be byte strings."""
    if dtype is None:
        raise InvalidRequest("expected a type such as 'float32', got None")
    is_text = dtype is bytes or dtype is str or (isinstance(dtype, str) and dtype == "bytes")
    return "bytes" if is_text else name_of(dtype)


def declared_shape(shape: Sequence[int]) -> list[int]:
    try:
        lengths = [operator.index(length) for length in shape]
        if all(-1 <= length < 2**63 for length in lengths):
            return lengths
    except TypeError:
        pass
    raise InvalidRequest(f"expected a shape such as (-1, 3), where -1 is any length, got {shape!r}")


def strings_array(strings: list[bytes], shape: Sequence[int]) -> NDArray[Any]:
    array = np.empty(len(strings), object)
    array[:] = strings
    return array.reshape(shape)
