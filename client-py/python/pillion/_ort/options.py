"""onnxruntime's options, and which of them a shared model cannot honour.

Its option objects do not show what their methods have added, so those calls are noted as they
are made.
"""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

_CHANGE_ANSWERS = (
    "add_active_adapter",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_initializer",
    "register_custom_ops_library",
)
_CHOOSE_PROVIDERS = ("add_provider", "add_provider_for_devices", "set_provider_selection_policy")

_providers: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_calls: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
_watched: set[type] = set()


class _Options:
    """For a Python without onnxruntime. It keeps any attribute, and none has an effect."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}
        _calls[self] = set()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in _CHANGE_ANSWERS:
            raise AttributeError(f"pillion's {type(self).__name__} has no {name!r}")
        return lambda *arguments, **keywords: _calls.setdefault(self, set()).add(name)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        return self._entries[key]


class SessionOptions(_Options):
    """Stands in for onnxruntime's, with its defaults."""

    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    execution_mode = execution_order = inter_op_num_threads = intra_op_num_threads = 0
    graph_optimization_level = 99
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry


class RunOptions(_Options):
    """Stands in for onnxruntime's, with its defaults."""

    only_execute_path_to_fetches = terminate = False
    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry


def default_options() -> Any:
    """onnxruntime's own if the program uses it, as it may pass them on to a real session."""
    return getattr(sys.modules.get("onnxruntime"), "SessionOptions", SessionOptions)()


def for_onnxruntime(options: Any) -> Any:
    """The same options, unless they are pillion's own, which a real session would refuse."""
    return None if isinstance(options, _Options) else options


def watch_onnxruntime() -> None:
    """Starts to note calls on onnxruntime's options, if it has been imported."""
    for class_name in ("SessionOptions", "RunOptions"):
        kind = getattr(sys.modules.get("onnxruntime"), class_name, None)
        if not isinstance(kind, type) or kind in _watched or issubclass(kind, _Options):
            continue
        _watched.add(kind)
        for name in ("__init__", *_CHANGE_ANSWERS, *_CHOOSE_PROVIDERS):
            if hasattr(kind, name):
                setattr(kind, name, _noting(name, getattr(kind, name)))


def warn_if_unwatched(options: Any) -> None:
    """For options that were made before their calls could be noted."""
    watch_onnxruntime()
    if type(options) in _watched and options not in _calls:
        warnings.warn(
            "pillion cannot see whether these SessionOptions add initializers or override "
            "dimensions, which it would ignore; import onnxruntime before pillion, and make them "
            "after both",
            RuntimeWarning,
            stacklevel=4,
        )


def obstacle(options: Any) -> str | None:
    """Why a shared model cannot do what these session or run options ask, if it cannot."""
    is_known = isinstance(options, (_Options, *_watched))
    asked = sorted(_calls.get(options, ())) if is_known else []
    if getattr(options, "optimized_model_filepath", ""):
        asked.append("optimized_model_filepath")
    return f"a shared model cannot honour {' or '.join(asked)}" if asked else None


def providers(options: Any) -> list[Any]:
    """Those that were added to session options, as the constructor's `providers` has them."""
    return _providers.get(options, []) if isinstance(options, tuple(_watched)) else []


def _chosen_providers(choice: Any, provider_options: Any = None) -> list[Any]:
    if isinstance(choice, str):
        return [(choice, provider_options)]
    if isinstance(choice, Sequence):
        return [(device.ep_name, provider_options) for device in choice[:1]]
    prefers_gpu = choice.name in ("PREFER_GPU", "MAX_PERFORMANCE")
    return list(sys.modules["onnxruntime"].get_available_providers()) if prefers_gpu else []


def _noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noted(options: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(options, *arguments, **keywords)
        if name in _CHOOSE_PROVIDERS:
            _providers.setdefault(options, []).extend(_chosen_providers(*arguments))
        else:
            _calls.setdefault(options, set()).update({name} - {"__init__"})
        return result

    return noted


watch_onnxruntime()
