"""What options ask for beyond tuning: settings of the shared model, or what it cannot do."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from . import options, rules, watch

_FIX_AXIS = "add_free_dimension_override_by_name"
_UNSEEN = (
    "pillion cannot see what was added to options that were made before it was imported; "
    "import it first"
)


class SessionRequest:
    """A session's options as they were when it was made, since a program may use them again."""

    def __init__(self, given: Any, keywords: Mapping[str, Any]) -> None:
        watch.start()
        given = options.SessionOptions() if given is None else given
        notes = watch.notes(given)
        self._unseen = given if notes is None else None
        self._attributes = _changed_attributes(given, notes.kind) if notes else {}
        self._entries = dict(notes.entries) if notes else {}
        self._calls = list(notes.calls) if notes else []
        self._keywords = {name for name, value in keywords.items() if value}
        if os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
            self._keywords |= {"read_config_from_model"} - keywords.keys()
        self.providers = list(notes.providers) if notes else []

    def obstacle(self) -> str | None:
        """Why no shared model can do this, as far as that is known without asking the daemon."""
        if self._unseen is not None:
            return _UNSEEN
        used = {*self._attributes, *(name for name, *_ in self._calls)} - {_FIX_AXIS}
        keywords = self._keywords - rules.SESSION_KEYWORDS
        return cannot_honour((used - rules.SESSION_OPTIONS - rules.HEEDED) | keywords)

    def fixed_axes(self) -> dict[str, int]:
        """By name. A length changes no answer, so sessions of all lengths share one model."""
        return dict(arguments for name, arguments, _ in self._calls if name == _FIX_AXIS)

    def settings(self) -> dict[str, Any]:
        """For the load. The daemon refuses any config entry that it cannot honour."""
        level = self._attributes.get("graph_optimization_level")
        number = None if level is None else str(int(level))
        asked = {
            "optimization": number and rules.LEVELS.get(number, number),
            "deterministic": self._attributes.get("use_deterministic_compute"),
            "config": {
                key: value
                for key, value in self._entries.items()
                if key not in rules.SESSION_ENTRIES
                and value != rules.DEFAULT_SESSION_ENTRIES.get(key)
            },
        }
        threads = self._attributes.get("intra_op_num_threads", 0)
        settings = {
            "onnxruntime": {name: value for name, value in asked.items() if value} or None,
            "threads": min(threads, rules.MOST_THREADS) if threads > 0 else None,
            "keep_memory": self._attributes.get("enable_cpu_mem_arena"),
        }
        return {name: value for name, value in settings.items() if value is not None}

    def for_onnxruntime(self) -> Any:
        """The same options in its own class. It must have been imported."""
        if self._unseen is not None:
            return self._unseen
        made = options.default_options()
        for name, value in self._attributes.items():
            setattr(made, name, type(getattr(made, name))(value))
        for key, value in self._entries.items():
            made.add_session_config_entry(key, value)
        for name, arguments, keywords in self._calls:
            getattr(made, name)(*arguments, **keywords)
        return made


def run_obstacle(given: Any) -> str | None:
    """Why a shared model cannot run with these options, if it cannot."""
    notes = watch.notes(given)
    if notes is None:
        return _UNSEEN
    used = {*_changed_attributes(given, notes.kind), *(name for name, *_ in notes.calls)}
    return cannot_honour((used - rules.RUN_OPTIONS) | (notes.entries.keys() - rules.RUN_ENTRIES))


def cannot_honour(names: Iterable[str]) -> str | None:
    """`None` if there are none."""
    listed = " or ".join(sorted(names))
    return f"a shared model cannot honour {listed}" if listed else None


def _changed_attributes(given: Any, kind: type) -> dict[str, Any]:
    values = ((name, getattr(given, name), default) for name, default in _defaults(kind).items())
    return {name: value for name, value, default in values if value != default}


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    plain = kind()
    values = ((name, getattr(plain, name)) for name in dir(kind) if not name.startswith("_"))
    return {name: value for name, value in values if not callable(value)}
