"""What `import onnxruntime` gives under `pillion run` where it is not installed."""

from __future__ import annotations

import enum
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from .._errors import InvalidRequest, ModelError, NotFound
from .description import CPU_PROVIDER, ModelMetadata, NodeArg
from .options import RunOptions, SessionOptions
from .session import InferenceSession

# The oldest release that the daemon runs on.
_VERSION = "1.22.0"


class GraphOptimizationLevel(enum.IntEnum):
    """Becomes a setting of the shared model."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted, with no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted, with no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def install(package: ModuleType) -> None:
    """Fills an empty `onnxruntime` package."""
    classes = (
        *(InferenceSession, SessionOptions, RunOptions, NodeArg, ModelMetadata),
        *(GraphOptimizationLevel, ExecutionMode, ExecutionOrder),
    )
    without_effect = (
        *("set_default_logger_severity", "set_default_logger_verbosity"),
        *("disable_telemetry_events", "enable_telemetry_events", "preload_dlls"),
    )
    names: dict[str, Any] = {
        **{kind.__name__: kind for kind in classes},
        **dict.fromkeys(without_effect, lambda *arguments, **keywords: None),
        "get_available_providers": lambda: [CPU_PROVIDER],
        "get_all_providers": lambda: [CPU_PROVIDER],
        "get_device": lambda: "CPU",
        "get_version_string": lambda: _VERSION,
        "__version__": _VERSION,
        "__getattr__": _missing,
    }
    errors = {
        **dict.fromkeys(
            ("Fail", "InvalidGraph", "InvalidProtobuf", "RuntimeException"), ModelError
        ),
        "InvalidArgument": InvalidRequest,
        "NoSuchFile": NotFound,
    }
    vars(package).update(names)
    capi = _add_module(package, "capi", {"__path__": []})
    _add_module(capi, "onnxruntime_inference_collection", names)
    for name in ("onnxruntime_pybind11_state", "_pybind_state"):
        _add_module(capi, name, {**names, **errors})


def _add_module(parent: ModuleType, name: str, content: dict[str, Any]) -> ModuleType:
    module = module_from_spec(ModuleSpec(f"{parent.__name__}.{name}", None))
    vars(module).update(content)
    sys.modules[module.__name__] = module
    setattr(parent, name, module)
    return module


def _missing(name: str) -> Any:
    raise AttributeError(
        f"pillion's stand-in for onnxruntime has no {name!r}; run `pip install onnxruntime`"
    )
