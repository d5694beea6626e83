"""What a provider's function gives, where the compiled half does not take it as it is."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from . import _convert, _dtypes
from ._device import DeviceTensor
from ._errors import InvalidRequest, ModelError
from ._foreign import adopt


def by_name(result: object, names: list[str]) -> dict[str, object]:
    if isinstance(result, Mapping):
        return dict(result)
    if inspect.isgenerator(result):
        raise ModelError("it gave a generator; to stream, the function itself must `yield from` it")
    if result is None and not names:
        return {}
    if result is None or len(names) != 1:
        got = "None" if result is None else type(result).__name__
        raise ModelError(f"expected a dict with the outputs {names}, got {got}")
    return {names[0]: result}


def convert(name: str, value: Any, dtype: str) -> object:
    """Gives `Strings`, a `Placed` of that type, or an array whose values fit it."""
    try:
        value = adopt(value, None)
        if isinstance(value, DeviceTensor):
            if value.dtype != dtype:
                raise InvalidRequest(f"expected {dtype}, got {value.dtype} on {value.device}")
            return value._placed
        if dtype == "bytes":
            return _convert.to_strings(value)
        array, _ = _convert.to_array(value, dtype)
    except InvalidRequest as error:
        # It is not the caller's fault.
        raise ModelError(f"output {name!r}: {error}") from None
    is_raw = dtype == "bfloat16" and array.dtype.kind == "V"
    return array.view(_dtypes.to_numpy(dtype)) if is_raw else array
