"""Turns what people pass into arrays of a model's type, and never loses information silently."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _dtypes, _native
from ._errors import InvalidRequest


def to_array(value: Any, dtype: str | None) -> tuple[NDArray[Any], str]:
    """Gives an array whose values fit the type given with it, which is `dtype` if that is set."""
    is_typed = any(hasattr(value, name) for name in ("__array__", "__array_interface__"))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidRequest(f"expected an array, or lists of equal length: {error}") from None
    if dtype is None:
        return array, _dtypes.from_numpy(array.dtype)
    if array.dtype == np.dtype("V2") and dtype in ("float32", "float64"):
        # A bfloat16 is the upper half of a float32.
        array = (array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    # Python's own numbers have no width, but arrays in a list do.
    if is_typed or isinstance(value, memoryview) or _holds_arrays(value):
        _check_cast(array, dtype)
        return array, dtype
    return from_numbers(array, dtype), dtype


def is_text(value: Any) -> bool:
    first = _first(value)
    if isinstance(first, np.ndarray):
        return first.dtype.kind in "SUTO"
    return isinstance(first, (str, bytes))


def to_strings(value: Any) -> _native.Strings:
    # As objects, since NumPy's own strings drop NULs from the end.
    array = np.asarray(value, object)
    strings = []
    for element in array.flat:
        if not isinstance(element, (str, bytes)):
            raise InvalidRequest(f"expected str or bytes, got {type(element).__name__}")
        try:
            strings.append(element.encode() if isinstance(element, str) else bytes(element))
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"expected text that UTF-8 can hold: {error}") from None
    return _native.Strings(array.shape, strings)


def _first(value: Any) -> Any:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return value


def _holds_arrays(value: Any) -> bool:
    first = _first(value)
    return hasattr(first, "__array__") and np.ndim(first) > 0


def _check_cast(array: NDArray[Any], dtype: str) -> None:
    source, target = _dtypes.from_numpy(array.dtype), _dtypes.to_numpy(dtype)
    if source == dtype:
        return
    try:
        # NumPy calls it safe to make a float64 of any 64-bit integer.
        is_safe = np.can_cast(array.dtype, target) and not (
            array.dtype.kind in "iu" and array.dtype.itemsize == 8 and not _survives(array, target)
        )
    except TypeError:
        is_safe = False
    if not is_safe or target == np.dtype("V2"):
        raise InvalidRequest(
            f"expected {dtype}, got {source}, and converting could lose information; "
            f"if that is fine, use .astype({dtype!r})"
        )


def from_numbers(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    target = _dtypes.to_numpy(dtype)
    if array.dtype.kind not in "biuf":
        got = "text" if array.dtype.kind in "SU" else array.dtype
        raise InvalidRequest(f"expected numbers that fit {dtype}, got {got}")
    if target == np.dtype("V2"):
        raise InvalidRequest("expected bfloat16, which NumPy lacks; install ml_dtypes")
    with np.errstate(all="ignore"):
        converted: NDArray[Any] = array.astype(target)
    # A Python float stands for the nearest value of any width.
    if array.dtype.kind == "f" and target.kind not in "biu":
        fits = bool((np.isfinite(converted) == np.isfinite(array)).all())
    else:
        fits = _survives(array, target)
    if not fits:
        raise InvalidRequest(f"expected {dtype}, got {array.dtype} values that it cannot hold")
    return converted


def _survives(array: NDArray[Any], target: np.dtype[Any]) -> bool:
    with np.errstate(all="ignore"):
        converted = array.astype(target)
        keeps_sign = (converted < 0) == (array < 0)
        return bool(((converted.astype(array.dtype) == array) & keeps_sign).all())
