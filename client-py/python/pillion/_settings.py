"""Settings and pipelines as the TOML that the daemon reads."""

from __future__ import annotations

import datetime
import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping

import numpy as np

from ._errors import InvalidRequest

_TIMES = {"max_wait", "latency_target", "run_timeout", "sequence_timeout"}


def encode(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    return [
        (_string(name), _setting(name, value))
        for name, value in settings.items()
        if value is not None
    ]


def table(entries: Mapping[str, object]) -> str:
    """A line for each entry that is not `None`."""
    lines = ((name, value) for name, value in entries.items() if value is not None)
    return "".join(f"{key(name)} = {_setting(name, value)}\n" for name, value in lines)


def key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _string(name)


def _string(text: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):
        raise InvalidRequest(f"expected text that UTF-8 can hold, got {text!r}")
    # JSON's escapes are TOML's, but for this one.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _setting(name: str, value: object) -> str:
    return _time(value) if name in _TIMES else _value(value)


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
        return _string(value)
    if isinstance(value, Mapping):
        entries = ", ".join(f"{key(str(name))} = {_value(item)}" for name, item in value.items())
        return f"{{ {entries} }}" if entries else "{}"
    if isinstance(value, Iterable):
        return "[" + ", ".join(map(_value, value)) + "]"
    raise InvalidRequest(f"a setting cannot be a {type(value).__name__}")
