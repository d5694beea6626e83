"""Triton's types as NumPy's, and its way with byte strings."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _dtypes

Array = NDArray[Any]

# In the order of Triton's numbers for them, which start at 1.
NAMES = {
    "TYPE_BOOL": "bool",
    "TYPE_UINT8": "uint8",
    "TYPE_UINT16": "uint16",
    "TYPE_UINT32": "uint32",
    "TYPE_UINT64": "uint64",
    "TYPE_INT8": "int8",
    "TYPE_INT16": "int16",
    "TYPE_INT32": "int32",
    "TYPE_INT64": "int64",
    "TYPE_FP16": "float16",
    "TYPE_FP32": "float32",
    "TYPE_FP64": "float64",
    "TYPE_STRING": "bytes",
    "TYPE_BF16": "bfloat16",
}
_NUMBERS = {name: number for number, name in enumerate(NAMES.values(), 1)}
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    triton: {"bool": bool, "bytes": np.object_}.get(name) or np.dtype(name).type
    for triton, name in NAMES.items()
    if name != "bfloat16"
}
_LENGTH = struct.Struct("<I")


def is_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "OSU"


def to_text(value: object) -> str:
    """Triton takes `bytes` for any name or message, such as one that came in a tensor."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    types = (np.dtype(kind).type for kind in TRITON_STRING_TO_NUMPY.values())
    return dict(enumerate(types, 1)).get(data_type)


def numpy_to_triton_type(data_type: DTypeLike) -> int | None:
    dtype = np.dtype(data_type)
    try:
        return _NUMBERS["bytes" if is_text(dtype) else _dtypes.from_numpy(dtype)]
    except ValueError:
        return None


def to_strings(array: Array) -> Array:
    """A new array of `bytes`. Any other element stands for its `str`."""
    strings = [
        bytes(item) if isinstance(item, bytes) else str(item).encode()
        for item in array.ravel().tolist()
    ]
    return _dtypes.strings_array(strings, array.shape)


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    if not is_text(input_tensor.dtype):
        return None
    return b"".join(_LENGTH.pack(len(item)) + item for item in to_strings(input_tensor).flat)


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    encoded, end = bytes(encoded_tensor), 0
    strings: list[bytes] = []
    while end < len(encoded):
        start = end + _LENGTH.size
        end = start + int.from_bytes(encoded[end:start], "little")
        if end > len(encoded):
            raise ValueError(f"string {len(strings)} runs past the end of the data")
        strings.append(encoded[start:end])
    return _dtypes.strings_array(strings, [len(strings)])
