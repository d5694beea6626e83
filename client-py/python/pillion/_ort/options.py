"""onnxruntime's classes of options, for a Python that lacks them."""

from __future__ import annotations

import sys
from typing import Any

from . import watch


class _Options:
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str, /) -> str:
        return self._entries[key]

    def _only_noted(self, *arguments: Any, **keywords: Any) -> None:
        """Only onnxruntime can do it, so the options are refused where they are used."""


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
    add_external_initializers = _Options._only_noted
    add_external_initializers_from_files_in_memory = _Options._only_noted
    add_free_dimension_override_by_denotation = _Options._only_noted
    add_free_dimension_override_by_name = _Options._only_noted
    add_initializer = register_custom_ops_library = _Options._only_noted


class RunOptions(_Options):
    """Stands in for onnxruntime's, with its defaults."""

    only_execute_path_to_fetches = terminate = False
    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry
    add_active_adapter = _Options._only_noted


def default_options() -> Any:
    """onnxruntime's own if the program uses it, as it may pass them on to a real session."""
    return getattr(sys.modules.get("onnxruntime"), "SessionOptions", SessionOptions)()


watch.watch_class(SessionOptions)
watch.watch_class(RunOptions)
