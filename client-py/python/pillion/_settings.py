"""A model's settings as the TOML that the daemon reads."""

from __future__ import annotations

import datetime
import json
import math
import numbers
from collections.abc import Iterable, Mapping

import numpy as np

from ._errors import InvalidRequest

_TIMES = {"max_wait", "latency_target", "run_timeout"}


def encode(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    return [
        (_value(key), _time(value) if key in _TIMES else _value(value))
        for key, value in settings.items()
        if value is not None
    ]


def _time(value: object) -> str:
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if isinstance(seconds, (int, float)) and math.isfinite(seconds):
        return f'"{round(seconds * 1e9)}ns"'
    return _value(value)


def _value(value: object) -> str:
    if isinstance(value, (bool, np.bool_)):
        return "true" if value else "false"
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(f"{_value(str(key))} = {_value(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, Iterable):
        return "[" + ", ".join(map(_value, value)) + "]"
    raise InvalidRequest(f"a setting cannot be a {type(value).__name__}")
